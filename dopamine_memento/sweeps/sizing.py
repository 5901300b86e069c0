"""Builds a sweep's configurations once before it starts, and estimates what each run needs.

That happens in a process of its own, so that the sweep itself never holds an accelerator.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import zstandard

from dopamine_memento import devices
from dopamine_memento.experiment import plan_experiment
from dopamine_memento.interfaces import Game
from dopamine_memento.memento.inheritance import Memento
from dopamine_memento.messages import UserError, cause_in, exit_plainly
from dopamine_memento.replay.ring import step_bytes
from dopamine_memento.sweeps.grid import Point
from dopamine_memento.training import gin_files
from dopamine_memento.training.config import Config
from dopamine_memento.training.setup import Setup, create_game, create_runner
from dopamine_memento.user_code import child_environment

# JAX, its compiled code, the emulators and a worker.
_BASE_MEMORY_BYTES = 1.1e9
# The weights themselves, and the copies that saving them makes.
_WEIGHT_COPIES = 3
_SAMPLED_FRAMES = 200
_OF_ONE_RUN = ("game_name", "seed", "parent_dir")


class Needs(NamedTuple):
    memory_bytes: float
    disk_bytes: float  # At its end, with its replay.
    replay_disk_bytes: float


class _Built(NamedTuple):
    num_runs: int
    weight_bytes: int
    experience_bytes: int


def measure(points: Sequence[Point]) -> tuple[list[Needs], int]:
    """Each run's needs, and the number of GPUs that JAX finds here."""
    runs = [(point.name, point.sweep.command, point.config.to_text()) for point in points]
    child = subprocess.run(
        [sys.executable, "-P", "-m", __spec__.name],
        input=json.dumps(runs),
        capture_output=True,
        text=True,
        env=child_environment(XLA_PYTHON_CLIENT_PREALLOCATE="false"),
    )
    if child.returncode:
        raise UserError(f"{cause_in(child.stderr)}\n{child.stderr}")
    needs, num_gpus = json.loads(child.stdout.splitlines()[-1])
    return [Needs(*numbers) for numbers in needs], num_gpus


def variant_of(command: str, config: Config) -> str:
    """What is left of a run without its game and seed."""
    kept = [item for item in config.bindings.items() if item[0].parameter not in _OF_ONE_RUN]
    return repr([command, *sorted(kept)])


def build(command: str, config: Config) -> _Built:
    """Raises `UserError` if the command would refuse this configuration."""
    stages = plan_experiment(config).stages if command == "experiment" else [config]
    with stages[0].active():
        setup = Memento().create_setup() if stages[0].binds("Memento") else Setup()
        stages[0].check_all_used()
    steps = min(setup.agent.experience_steps, setup.settings.total_steps)
    return _Built(
        num_runs=2 * len(stages) - 1,  # Each Memento stage has a continued parent.
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(setup.weights)),
        experience_bytes=steps * step_bytes(setup.game.spec, setup.agent.stack_size),
    )


def _compressed_share(game: Game) -> float:
    """Of random play's frames, shuffled, since neighbours in replay come from other lanes."""
    rng = np.random.default_rng(0)
    emulator = game.open(rng)
    frames = [emulator.reset(power_on=True)]
    while len(frames) < _SAMPLED_FRAMES:
        outcome = emulator.step(int(rng.integers(game.spec.num_actions)))
        ended = outcome.terminated or outcome.truncated
        frames.append(emulator.reset(power_on=False) if ended else outcome.frame)
    raw = rng.permutation(frames).tobytes()
    return len(zstandard.compress(raw, level=1)) / len(raw)


def _estimate(runs: Sequence[tuple[str, str, str]]) -> Iterator[Needs]:
    variants: dict[str, _Built] = {}
    shares: dict[str, float] = {}
    for name, command, text in runs:
        try:
            config = Config().extend(bindings=[text])
            if (variant := variant_of(command, config)) not in variants:
                variants[variant] = build(command, config)
            if (game := _environment_of(config)) not in shares:
                with config.active():
                    shares[game] = _compressed_share(create_game(create_runner()))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        num_runs, weights, experience = variants[variant]
        replay = num_runs * experience * shares[game]
        memory = _BASE_MEMORY_BYTES + _WEIGHT_COPIES * weights + experience
        yield Needs(memory, replay + num_runs * 2 * weights, replay)


def _environment_of(config: Config) -> str:
    return repr(
        [
            (key, value)
            for key, value in config.bindings.items()
            if gin_files.may_shape_the_environment(key)
        ]
    )


if __name__ == "__main__":
    with exit_plainly():
        estimates = list(_estimate(json.load(sys.stdin)))
        gpus = jax.local_device_count() if devices.on_accelerator() else 0
        print("\n" + json.dumps([estimates, gpus]))
