"""The check that snapshots suit a game."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dopamine_memento.interfaces import Game, Snapshot
from dopamine_memento.messages import UserError


def verify_snapshots(snapshots: Sequence[Snapshot], game: Game, stack_size: int) -> list[Snapshot]:
    """Restores each snapshot once, and returns it as the installed emulator would have saved it."""
    if not snapshots:
        return []
    spec = game.spec
    emulator = game.open(np.random.default_rng(0))
    verified = []
    for snapshot in snapshots:
        if snapshot.suite != spec.suite or not spec.is_called(snapshot.game):
            raise UserError(f"The snapshot is of {snapshot.game}, but this run plays {spec.game}.")
        if snapshot.frames.shape != (stack_size, *spec.frame_shape):
            raise UserError(
                f"The snapshot holds frames of shape {snapshot.frames.shape}, but this run's "
                f"stack_size and screen give {(stack_size, *spec.frame_shape)}."
            )
        emulator.load(snapshot.emulator_state, fresh_noise=False)
        renamed = dataclasses.replace(snapshot, game=spec.game, emulator=spec.emulator)
        verified.append(dataclasses.replace(renamed, emulator_state=emulator.save()))
    return verified
