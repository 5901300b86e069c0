"""The controls that tell a gain from Memento apart from more training or a lucky start."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dopamine_memento.interfaces import Policy, Step
from dopamine_memento.training.evaluation import PolicyFactory
from dopamine_memento.training.run_directory import RunDirectory


def fork(parent: Path, destination: Path) -> None:
    """Copies a run, replay and all, so that the copy can be trained on."""
    partial = destination.with_name(destination.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    # The parent's reports and measurements would not describe the copy for long.
    shutil.copytree(
        parent, partial, ignore=shutil.ignore_patterns("report*", "interference.*", "rlds*")
    )
    copy = RunDirectory(partial)
    copy.write_manifest(copy.read_manifest(), finished=False)
    partial.rename(destination)


def relay(stages: Sequence[PolicyFactory], handover_scores: Sequence[float]) -> PolicyFactory:
    """Plays each stage until the score reaches the next one's start score, and never hands back."""

    def create_policy(seed: Sequence[int]) -> Policy:
        policies = [create([*seed, number]) for number, create in enumerate(stages, 1)]
        in_charge = np.zeros(1, int)

        def act(step: Step) -> np.ndarray:
            nonlocal in_charge
            before, in_charge = in_charge, np.where(step.episode_step == 0, 0, in_charge)
            for number, score in enumerate(handover_scores):
                in_charge += (in_charge == number) & (step.score >= score)
            # A recurrent stage takes over as it was launched: remembering nothing.
            step = step._replace(is_first=step.is_first | (in_charge != before))
            actions = np.zeros(len(in_charge), int)
            for number in np.unique(in_charge):
                actions = np.where(in_charge == number, policies[number](step), actions)
            return actions

        return act

    return create_policy
