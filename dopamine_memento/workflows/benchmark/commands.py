"""Whole commands, timed through the functions that users call."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento import devices
from dopamine_memento.interference.measure import measure_interference
from dopamine_memento.messages import UserError, cause_in
from dopamine_memento.reports.page import write_report
from dopamine_memento.store import storage
from dopamine_memento.workflows.benchmark.timing import Part, Row, game_binding, timed
from dopamine_memento.workflows.evaluate import evaluate
from dopamine_memento.workflows.train import train

# The first iteration warms up, and the second is timed.
_TWO_ITERATIONS = "Runner.num_iterations = 2"
_RATE = "train_average_steps_per_second"
STARPILOT = (
    _TWO_ITERATIONS,
    "create_procgen_environment.game_name = 'starpilot'",
    "create_runner.schedule = 'continuous_train'",
)
PPG_TARGET = (8e6 / 600, "8M steps in 10 minutes")


def train_on_atari(path: Path, files: Sequence[str], game: str, *bindings: str) -> pd.DataFrame:
    return train(path, [f"atari/{name}.gin" for name in files], [game_binding(game), *bindings])


def rainbow_command(path: Path, game: str, *bindings: str) -> list[str]:
    """Python's arguments for training Rainbow from the command line."""
    flags = [f"--base_dir={path}", "--gin_files=atari/rainbow.gin"]
    flags += [f"--gin_bindings={binding}" for binding in (game_binding(game), *bindings)]
    return ["-m", "dopamine_memento", "train", *flags]


def _second_iteration(
    path: Path, files: Sequence[str], game: str, cpu_steps: int, *bindings: str
) -> pd.Series:
    steps = f"Runner.training_steps = {250_000 if devices.has_accelerator() else cpu_steps}"
    # An untrained agent can sit still for a whole episode.
    limit = "Runner.max_steps_per_episode = 1000"
    return train_on_atari(path, files, game, _TWO_ITERATIONS, steps, limit, *bindings).iloc[-1]


def _train_value_agent(
    path: Path, files: Sequence[str], game: str, cpu_steps: int, *bindings: str
) -> pd.Series:
    as_later_on = [f"min_replay_history = {cpu_steps * 3 // 4}", "epsilon_decay_period = 1"]
    return _second_iteration(path, files, game, cpu_steps, *as_later_on, *bindings)


def peer_row(phase: str, agent: str, game: str) -> str:
    return f"{phase}, Dopamine's {agent}, {game}"


def dopamine(game: str, seconds: float, scratch: Path, agent: str) -> Iterator[Row]:
    script = [sys.executable, "-P", str(Path(__file__).with_name("peer.py"))]
    peer = subprocess.run([*script, agent, game, str(seconds)], capture_output=True, text=True)
    if peer.returncode:
        raise UserError(f"Dopamine's own agent failed: {cause_in(peer.stderr)}")
    for phase, speed in zip(("Training", "Evaluation"), peer.stdout.split()[-2:], strict=True):
        yield Row(peer_row(phase, agent, game), float(speed), "steps/s")


def published(game: str, seconds: float, scratch: Path, agent: str) -> Iterator[Row]:
    evaluated = [
        "create_runner.schedule = 'continuous_train_and_eval'",
        f"Runner.evaluation_steps = {125_000 if devices.has_accelerator() else 5000}",
    ]
    last = _train_value_agent(scratch, [agent], game, int(200 * seconds), *evaluated)
    for phase, key in (("Training", _RATE), ("Evaluation", "eval_average_steps_per_second")):
        name, peer = f"{phase}, {agent}, {game}", peer_row(phase, agent, game)
        yield Row(name, last[key], "steps/s", limited_by="Dopamine", beside=peer)


def atari(game: str, seconds: float, scratch: Path, *files: str) -> Iterator[Row]:
    if "ppo" in files:
        last = _second_iteration(scratch, files, game, 2048)
    else:
        steps = int(seconds * (700 if "small" in files else 200))
        last = _train_value_agent(scratch, files, game, steps)
    yield Row(f"Training, {' + '.join(files)}, {game}", last[_RATE], "steps/s")


def procgen(game: str, seconds: float, scratch: Path, name: str, base: str = "") -> Iterator[Row]:
    """For PPG, each iteration is one whole cycle of rollouts and an auxiliary phase."""
    full, is_on_policy = devices.has_accelerator(), name.startswith("pp")
    full_steps = 16_384 if name == "ppo_monet" else 448_000  # Its minibatches are of 16.
    bindings = [
        *STARPILOT,
        f"Runner.training_steps = {full_steps if full else 2048 if is_on_policy else 512}",
        *([] if is_on_policy else ["min_replay_history = 256"]),
        *(["auxiliary_period = 4"] if name.startswith("ppg") and not full else []),
    ]
    files = [f"procgen/{name}.gin", *([] if full else ["procgen/small.gin"])]
    speed = train(scratch, files, bindings)[_RATE].iloc[-1]
    title = "Training, {}, StarPilot" if full else "Training, {} + small, StarPilot"
    row = Row(title.format(name), speed, "steps/s", *(PPG_TARGET if full and name == "ppg" else ()))
    yield row._replace(limited_by=base, beside=title.format(base)) if base else row


def minatar(game: str, seconds: float, scratch: Path, name: str) -> Iterator[Row]:
    """The shipped DQN, greedy from its first update on, as it is for most of a run."""
    bindings = [
        _TWO_ITERATIONS,
        f"create_minatar_environment.game_name = {name!r}",
        f"Runner.training_steps = {int(15_000 * seconds)}",
        "JaxDQNAgent.epsilon_decay_period = 1",
    ]
    speed = train(scratch, ["minatar/dqn.gin"], bindings)[_RATE].iloc[-1]
    yield Row(f"Training, dqn, MinAtar {name}", speed, "steps/s")
    episodes, taken = timed(evaluate, scratch, num_episodes=200)
    yield Row(f"evaluate, 200 episodes, MinAtar {name}", sum(episodes["length"]) / taken, "steps/s")


def experience(game: str, seconds: float, scratch: Path, use: str) -> Iterator[Row]:
    """What reads a finished run: 20,000 steps of random play, with the small network."""
    _second_iteration(scratch, ["rainbow", "small"], game, 10_000, "min_replay_history = 1e9")
    short = ["JaxRainbowAgent.epsilon_eval = 0.1"]
    if use == "evaluate":
        episodes, taken = timed(evaluate, scratch, short, num_episodes=100)
        yield Row(f"evaluate, 100 episodes, {game}", sum(episodes["length"]) / taken, "steps/s")
    elif use == "video":
        episodes, taken = timed(
            evaluate, scratch, short, num_episodes=1, video=scratch / "video.mp4"
        )
        speed = sum(episodes["length"]) / taken
        yield Row("evaluate, 1 episode with video", speed, "steps/s", 15, "real time")
    else:
        # TFDS is slow to import, and no other part should fail with it.
        from dopamine_memento.datasets.export import export_dataset
        from dopamine_memento.datasets.reading import METADATA

        folder, taken = timed(export_dataset, scratch)
        yield Row("export", storage.read_json(folder / METADATA)["transitions"] / taken, "steps/s")


def analysis(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """Interference at its defaults, on 50,000 steps of random play with the small network."""
    _second_iteration(scratch, ["rainbow", "small"], game, 25_000, "min_replay_history = 1e9")
    measured, taken = timed(measure_interference, scratch)
    yield Row(f"Interference, {len(measured['contexts'])} contexts, {game}", taken, "s")
    yield Row("Report on that run", timed(write_report, scratch)[1], "s")


def probes(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """MinAtar trains fastest, so its probes weigh most. Their time includes their compiling."""
    metrics = train(scratch, ["minatar/dqn.gin", "probes.gin"])
    taken, training = metrics["probe_seconds"].sum(), metrics["training_seconds"].iloc[-1]
    yield Row("Probes of minatar/dqn.gin", taken, "s", training, "its training")


def start_up(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    def run(*arguments: str) -> float:
        return timed(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)[
            1
        ]

    yield Row("Help", run("-m", "dopamine_memento", "--help"), "s", run("-c", "pass"), "Python")
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 256", "min_replay_history = 192"]
    imports = run("-c", "import flax.linen, optax")
    taken = run(*rainbow_command(scratch, game, *short))
    yield Row("Start, first updates and a checkpoint", taken, "s", imports, "importing JAX")


PUBLISHED = [
    part
    for agent in ("dqn", "rainbow")
    for part in (Part(dopamine, (agent,), needs="dopamine"), Part(published, (agent,)))
]
OTHER_AGENTS = [
    Part(atari, tuple(files.split()))
    for files in ("c51", "rainbow_cts", "rainbow fast", "rainbow small", "ppo")
]
# Each is set beside the agent that it builds on.
ALTERNATIVES = [
    Part(procgen, arguments, needs="envpool")
    for base, *names in (
        (
            "ppo",
            "ppo_noisy",
            "ppo_drac",
            "ppo_ucb_drac",
            "ppo_mixreg",
            "ppo_recurrent",
            "ppo_cswm",
            "ppo_monet",
        ),
        ("ppg", "ppg_recurrent", "ppg_options"),
        ("rainbow", "rainbow_noisy", "sac"),
    )
    for arguments in [(base,), *((name, base) for name in names)]
]
