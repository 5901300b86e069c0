"""Whole commands, timed through the functions that users call."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento import devices
from dopamine_memento.benchmarks.timing import Row, duration
from dopamine_memento.interference.measure import measure_interference
from dopamine_memento.messages import UserError
from dopamine_memento.reports.page import write_report
from dopamine_memento.runs import train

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
        raise UserError(f"Dopamine's own agent failed: {peer.stderr.strip().splitlines()[-1]}")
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


def procgen(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """Each iteration is one whole cycle of rollouts and an auxiliary phase."""
    if importlib.util.find_spec("envpool") is None:
        return
    full = devices.on_accelerator()
    bindings = [
        _TWO_ITERATIONS,
        "create_procgen_environment.game_name = 'starpilot'",
        "create_runner.schedule = 'continuous_train'",
        f"Runner.training_steps = {448_000 if full else 2048}",
    ]
    for agent in ("ppo", "ppg"):
        files = [f"procgen/{agent}.gin", *([] if full else ["procgen/small.gin"])]
        shorter = ["auxiliary_period = 4"] if agent == "ppg" and not full else []
        speed = train(scratch / agent, files, bindings + shorter)["train_average_steps_per_second"]
        name = f"Training, {agent}{'' if full else ' + small'}, StarPilot"
        target = (8e6 / 600, "8M steps in 10 minutes") if full and agent == "ppg" else ()
        yield Row(name, speed.iloc[-1], "steps/s", *target)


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
