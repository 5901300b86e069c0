"""Builds a sweep's configurations once before it starts, and estimates what each run needs.

That happens on the CPU, in a process of its own, so that the sweep never holds an accelerator.
"""

import dataclasses
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import zstandard

from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.setting_kinds import OF_ONE_RUN
from dopamine_memento.interfaces import Game
from dopamine_memento.interference.probes import Prober
from dopamine_memento.machine import child_environment
from dopamine_memento.memento.forks import Fork
from dopamine_memento.memento.inheritance import Memento
from dopamine_memento.messages import UserError, cause_in, exit_plainly
from dopamine_memento.training.runner import create_runner
from dopamine_memento.training.setup import Setup, create_game
from dopamine_memento.workflows.diagnosis.plan import plan_diagnosis
from dopamine_memento.workflows.experiment import plan_experiment
from dopamine_memento.workflows.sweep import memory
from dopamine_memento.workflows.sweep.grid import Point
from dopamine_memento.workflows.sweep.job import Memory

_SAMPLED_FRAMES = 200


class Needs(NamedTuple):
    memory: Memory
    weight_bytes: float  # On disk.
    replay_bytes: float  # On disk, at the run's end.


def measure(points: Sequence[Point]) -> list[Needs]:
    runs = [
        (name, sweep.command, config.to_text(), {str(k): o.name for k, o in config.origins.items()})
        for name, _, config, sweep in points
    ]
    child = subprocess.run(
        [sys.executable, "-P", "-m", __spec__.name],
        input=json.dumps(runs),
        capture_output=True,
        text=True,
        env=child_environment(JAX_PLATFORMS="cpu"),
    )
    if child.returncode:
        raise UserError(f"{cause_in(child.stderr)}\n{child.stderr}")
    needs = json.loads(child.stdout.splitlines()[-1])
    return [Needs(Memory(*sizes), *disk) for sizes, *disk in needs]


def variant_of(command: str, config: Config) -> str:
    """What is left of a run without its game and seed. A user's own `Maze.seed` stays."""
    # A user's environments are built one by one, since their spaces and checks may differ.
    ignored = set(OF_ONE_RUN) - {"create_gym_environment.environment_name"}
    kept = [item for item in config.bindings.items() if str(item[0]) not in ignored]
    return repr([command, *sorted(kept)])


def build(command: str, config: Config) -> tuple[Setup, list[Config]]:
    """The first stage's parts, and all stages. Raises `UserError` if the command would."""
    stages = plan_experiment(config).stages if command == "experiment" else [config]
    if command == "diagnose":
        plan = plan_diagnosis(config)
        forks = [trial.config for trial in plan.trials.values()] * plan.settings.replicates
        stages = [plan.parent, *forks]
    with stages[0].active():
        setup = Memento().create_setup() if stages[0].binds("Memento") else Setup()
        setup.for_training()
        if stages[0].binds("Fork"):
            Fork()
        if setup.probes:
            Prober(setup, setup.probes)
        stages[0].check_all_used()
        return setup, [stages[0].operative(), *stages[1:]]


def _size_up(command: str, config: Config, estimator: memory.Estimator) -> Needs:
    """With the replay's size before it is compressed."""
    setup, stages = build(command, config)
    # Each Memento stage has a continued parent.
    num_runs = 2 * len(stages) - 1 if command == "experiment" else len(stages)
    with stages[0].active():
        weights, replay = 2 * memory.weight_bytes(setup), memory.experience_bytes(setup)
        return Needs(estimator.estimate(setup, stages[0]), num_runs * weights, num_runs * replay)


def compressed_share(game: Game) -> float:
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


def _estimate(runs: Sequence[tuple[str, str, str, dict[str, str]]]) -> Iterator[Needs]:
    variants: dict[str, Needs] = {}
    shares: dict[str, float] = {}
    estimator = memory.Estimator()
    for name, command, text, origins in runs:
        try:
            config = Config().extend(bindings=[text])
            stated = {key: gin_files.Origin[origins[str(key)]] for key in config.bindings}
            config = dataclasses.replace(config, origins=stated)
            if (variant := variant_of(command, config)) not in variants:
                variants[variant] = _size_up(command, config, estimator)
            if (game := memory.environment_of(config)) not in shares:
                with config.active():
                    shares[game] = compressed_share(create_game(create_runner()))
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        sizes, weights, replay = variants[variant]
        yield Needs(sizes, weights, replay * shares[game])


if __name__ == "__main__":
    with exit_plainly():
        print("\n" + json.dumps(list(_estimate(json.load(sys.stdin)))))
