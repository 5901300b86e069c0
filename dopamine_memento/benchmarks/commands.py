"""Whole commands, timed through the functions that users call."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dopamine_memento import devices, storage
from dopamine_memento.benchmarks.timing import Row, duration
from dopamine_memento.datasets.export import export_dataset
from dopamine_memento.datasets.reading import METADATA
from dopamine_memento.interference.measure import measure_interference
from dopamine_memento.messages import UserError, cause_in
from dopamine_memento.reports.page import write_report
from dopamine_memento.runs import train
from dopamine_memento.scoring import evaluate

# The first iteration warms up, and the second is timed.
_TWO_ITERATIONS = "Runner.num_iterations = 2"


def _train_on_atari(
    path: Path, files: Sequence[str], game: str, cpu_steps: int, *bindings: str
) -> pd.Series:
    steps = 250_000 if devices.on_accelerator() else cpu_steps
    common = [
        _TWO_ITERATIONS,
        f"create_atari_environment.game_name = {game!r}",
        f"Runner.training_steps = {steps}",
        # An untrained agent can sit still for a whole episode.
        "Runner.max_steps_per_episode = 1000",
    ]
    return train(path, [f"atari/{name}.gin" for name in files], [*common, *bindings]).iloc[-1]


def _train_value_agent(
    path: Path, files: Sequence[str], game: str, cpu_steps: int, *bindings: str
) -> pd.Series:
    as_later_on = [f"min_replay_history = {cpu_steps * 3 // 4}", "epsilon_decay_period = 1"]
    return _train_on_atari(path, files, game, cpu_steps, *as_later_on, *bindings)


def _time_dopamine(agent: str, game: str, seconds: float) -> Sequence[float | None]:
    if importlib.util.find_spec("dopamine") is None:
        return None, None
    script = [sys.executable, "-P", str(Path(__file__).with_name("peer.py"))]
    peer = subprocess.run([*script, agent, game, str(seconds)], capture_output=True, text=True)
    if peer.returncode:
        raise UserError(f"Dopamine's own agent failed: {cause_in(peer.stderr)}")
    return [float(line) for line in peer.stdout.split()[-2:]]


def published(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """The published schedule, beside Dopamine where that is installed."""
    for agent in ("dqn", "rainbow"):
        training, evaluation = _time_dopamine(agent, game, seconds)
        evaluated = ["create_runner.schedule = 'continuous_train_and_eval'"]
        evaluated.append(
            f"Runner.evaluation_steps = {125_000 if devices.on_accelerator() else 5000}"
        )
        last = _train_value_agent(scratch / agent, [agent], game, int(200 * seconds), *evaluated)
        for phase, title, peer in (
            ("train", "Training", training),
            ("eval", "Evaluation", evaluation),
        ):
            speed = last[f"{phase}_average_steps_per_second"]
            yield Row(
                f"{title}, {agent}, {game}", speed, "steps/s", peer, "Dopamine" if peer else ""
            )


def other_agents(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    key = "train_average_steps_per_second"
    for files, steps_a_second in (
        (["c51"], 200),
        (["rainbow_cts"], 200),
        (["rainbow", "fast"], 200),
        (["rainbow", "small"], 700),
    ):
        name = " + ".join(files)
        last = _train_value_agent(scratch / name, files, game, int(steps_a_second * seconds))
        yield Row(f"Training, {name}, {game}", last[key], "steps/s")
    last = _train_on_atari(scratch / "ppo", ["ppo"], game, 2048)
    yield Row(f"Training, ppo, {game}", last[key], "steps/s")


def _train_on_procgen(name: str, scratch: Path) -> Iterator[Row]:
    """For PPG, each iteration is one whole cycle of rollouts and an auxiliary phase."""
    if importlib.util.find_spec("envpool") is None:
        return
    full, is_on_policy = devices.on_accelerator(), name.startswith("pp")
    bindings = [
        _TWO_ITERATIONS,
        "create_procgen_environment.game_name = 'starpilot'",
        "create_runner.schedule = 'continuous_train'",
        f"Runner.training_steps = {448_000 if full else 2048 if is_on_policy else 512}",
        *([] if is_on_policy else ["min_replay_history = 256"]),
        *(["auxiliary_period = 4"] if name.startswith("ppg") and not full else []),
    ]
    files = [f"procgen/{name}.gin", *([] if full else ["procgen/small.gin"])]
    speed = train(scratch / name, files, bindings)["train_average_steps_per_second"].iloc[-1]
    target = (8e6 / 600, "8M steps in 10 minutes") if full and name == "ppg" else ()
    yield Row(f"Training, {name}{'' if full else ' + small'}, StarPilot", speed, "steps/s", *target)


def procgen(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    for name in ("ppo", "ppg"):
        yield from _train_on_procgen(name, scratch)


def alternatives(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """Each beside the agent that it builds on."""
    for base, *names in (
        ("ppo", "ppo_noisy", "ppo_drac", "ppo_ucb_drac", "ppo_mixreg", "ppo_recurrent"),
        ("ppg", "ppg_recurrent"),
        ("rainbow", "rainbow_noisy", "sac"),
    ):
        for plain in _train_on_procgen(base, scratch):
            for name in names:
                (row,) = _train_on_procgen(name, scratch)
                yield row._replace(limit=plain.value, limited_by=base)


def experience(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """What reads a finished run: 20,000 steps of random play, with the small network."""
    _train_on_atari(scratch, ["rainbow", "small"], game, 10_000, "min_replay_history = 1e9")

    def evaluation_rate(**options: Any) -> float:
        lengths: list[int] = []
        taken = duration(lambda: lengths.extend(evaluate(scratch, short, **options)["length"]))
        return sum(lengths) / taken

    short = ["JaxRainbowAgent.epsilon_eval = 0.1"]
    yield Row(f"evaluate, 100 episodes, {game}", evaluation_rate(num_episodes=100), "steps/s")
    filmed = evaluation_rate(num_episodes=1, video=scratch / "video.mp4")
    yield Row("evaluate, 1 episode with video", filmed, "steps/s", 15, "real time")
    taken = duration(lambda: export_dataset(scratch))
    exported = storage.read_json(scratch / "rlds" / METADATA)["transitions"]
    yield Row("export", exported / taken, "steps/s")


def analysis(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """Interference at its defaults, on 50,000 steps of random play with the small network."""
    _train_on_atari(scratch, ["rainbow", "small"], game, 25_000, "min_replay_history = 1e9")
    measured = {}
    taken = duration(lambda: measured.update(measure_interference(scratch)))
    yield Row(f"Interference, {len(measured['contexts'])} contexts, {game}", taken, "s")
    yield Row("Report on that run", duration(lambda: write_report(scratch)), "s")


def start_up(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    def run(*arguments: str) -> float:
        command = [sys.executable, *arguments]
        return duration(lambda: subprocess.run(command, check=True, capture_output=True))

    yield Row("Help", run("-m", "dopamine_memento", "--help"), "s", run("-c", "pass"), "Python")
    bindings = [
        f"create_atari_environment.game_name = {game!r}",
        "Runner.num_iterations = 1",
        "Runner.training_steps = 256",
        "min_replay_history = 192",
    ]
    flags = [f"--base_dir={scratch}", "--gin_files=atari/rainbow.gin"]
    flags += [f"--gin_bindings={binding}" for binding in bindings]
    imports = run("-c", "import flax.linen, optax, orbax.checkpoint")
    name = "Start, first updates and a checkpoint"
    yield Row(name, run("-m", "dopamine_memento", "train", *flags), "s", imports, "importing JAX")
