"""A first look at a machine with an accelerator, in under eight minutes.

Without one, the CPU takes the accelerator's path at small sizes, and each row's name says so.
"""

import contextlib
import functools
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import psutil

from dopamine_memento import devices, machine
from dopamine_memento.machine import child_environment
from dopamine_memento.messages import UserError, cause_in
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.stored_run import StoredRun
from dopamine_memento.workflows.benchmark import commands
from dopamine_memento.workflows.benchmark.timing import Part, Row, game_binding, timed
from dopamine_memento.workflows.experiment import run_experiment
from dopamine_memento.workflows.train import train

Measure = Callable[..., Iterator[Row]]

_SAMPLING_SECONDS = 0.5
# Training stops there, so that a slow machine still gives a figure within its allowance.
_ATARI_BUDGET_SECONDS = 25
_PPG_BUDGET_SECONDS = 115
_SMALL_ATARI = [
    "replay_capacity = 10_000",
    "Runner.num_envs = 4",
    "Runner.num_workers = 0",
    "ReplayBuffer.batch_size = 8",
    "create_torso.width = 0.25",
]


def _labelled(title: str) -> str:
    return title if devices.has_accelerator() else f"{title} (CPU, scaled down)"


def _host_bytes() -> int:
    us = psutil.Process()
    total = us.memory_info().rss
    for worker in us.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += machine.private_bytes(worker)
    return total


def _with_peak_memory(measure: Measure) -> Measure:
    @functools.wraps(measure)
    def measure_both(game: str, seconds: float, scratch: Path, *names: str) -> Iterator[Row]:
        samples, finished = [_host_bytes()], threading.Event()

        def sample() -> None:
            while not finished.wait(_SAMPLING_SECONDS):
                samples.append(_host_bytes())

        threading.Thread(target=sample, daemon=True).start()
        yield from measure(game, seconds, scratch, *names)
        finished.set()
        name = " + ".join(names) or measure.__name__
        yield Row(_labelled(f"Peak host memory, {name}"), max(samples) / 1e9, "GB")
        if stats := jax.local_devices()[0].memory_stats():
            peak, limit = stats["peak_bytes_in_use"] / 1e9, stats["bytes_limit"] / 1e9
            yield Row(f"Peak device memory, {name}", peak, "GB", limit, "JAX's share")

    return measure_both


def _rate_after_warm_up(metrics: pd.DataFrame) -> float:
    if len(metrics) < 2:
        raise UserError(f"Compiling and warming up took {metrics['training_seconds'][0]:.0f} s.")
    steps, seconds = (np.ptp(metrics[key]) for key in ("agent_steps", "training_seconds"))
    return float(steps / seconds)


@_with_peak_memory
def training(game: str, seconds: float, scratch: Path, *files: str) -> Iterator[Row]:
    # CTS's model makes each iteration's checkpoint large.
    full, is_slow = devices.has_accelerator(), "rainbow_cts" in files
    if files == ("rainbow",):
        machine_name = f"{devices.describe_device()}, jax {jax.__version__}"
        yield Row(f"Host of {machine_name}", machine.usable_cores(), "cores")
    bindings = [
        f"Runner.num_iterations = {10 if full and not is_slow else 3}",
        f"Runner.training_steps = {(16_000 if 'fast' in files else 8000) if full else 64}",
        f"min_replay_history = {2000 if full else 24}",
        "epsilon_decay_period = 1",
        *([f"Runner.time_budget_seconds = {_ATARI_BUDGET_SECONDS}"] if full else _SMALL_ATARI),
    ]
    metrics = commands.train_on_atari(scratch, files, game, *bindings)
    name = f"Training, {' + '.join(files)}, {game}"
    row = Row(_labelled(name), _rate_after_warm_up(metrics), "steps/s")
    # At small sizes, a ratio to Dopamine would compare unlike work.
    if full and files == ("rainbow",):
        row = row._replace(
            beside=commands.peer_row("Training", *files, game), limited_by="Dopamine"
        )
    yield row


def dopamine(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    rows = list(commands.dopamine(game, min(seconds, 8), scratch, "rainbow"))
    # Only now may this process claim the device.
    for row in rows:
        yield row if devices.has_accelerator() else row._replace(name=f"{row.name} (CPU)")


def _learned(path: Path) -> tuple[np.ndarray, list[np.ndarray]]:
    """A run's loss on each example of its last block, and how far each of its arrays has moved."""
    with StoredRun(path).restored() as (setup, checkpoint):
        losses = checkpoint.state("agent")["unreported"][-1]
        before, after = (jax.tree.leaves(parts.weights) for parts in (Setup(), setup))
    return losses, [
        np.asarray(new) - np.asarray(old) for old, new in zip(before, after, strict=True)
    ]


def agreement(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """One block of Rainbow's updates, from the same weights and play, here and on the CPU."""
    bindings = [
        "Runner.num_iterations = 1",
        "Runner.training_steps = 384",
        "min_replay_history = 320",
        "replay_capacity = 10_000",
        "JaxRainbowAgent.epsilon_train = 1.0",
    ]
    plain = child_environment(JAX_PLATFORMS="cpu", **{devices.FORCE_VARIABLE: "0"})
    command = [sys.executable, "-P", *commands.rainbow_command(scratch / "cpu", game, *bindings)]
    with subprocess.Popen(command, env=plain, stderr=subprocess.PIPE, text=True) as on_cpu:
        metrics = commands.train_on_atari(scratch / "here", ["rainbow"], game, *bindings)
        _, errors = on_cpu.communicate()
    if on_cpu.returncode:
        raise UserError(f"The run on the CPU failed: {cause_in(errors)}")
    (losses, moves), (cpu_losses, cpu_moves) = _learned(scratch / "here"), _learned(scratch / "cpu")
    # Weights hardly move in a block, so even a wrong update would leave them nearly equal.
    weights = [
        np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        for ours, theirs in zip(moves, cpu_moves, strict=True)
        if theirs.any()
    ]
    title = (
        f"Largest relative difference from the CPU's path in {metrics['updates'].item()} updates"
    )
    where = "" if devices.has_accelerator() else " (CPU)"
    yield Row(f"{title}, losses{where}", float(np.abs(losses / cpu_losses - 1).max()), "")
    yield Row(f"{title}, weights{where}", float(np.max(weights)), "")


@_with_peak_memory
def experiment(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    full = devices.has_accelerator()
    bindings = [
        game_binding(game),
        "Runner.num_iterations = 1",
        f"Runner.training_steps = {16_000 if full else 1200}",
        f"Runner.max_steps_per_episode = {400 if full else 100}",
        f"Runner.num_eval_envs = {8 if full else 2}",
        f"min_replay_history = {4000 if full else 1150}",
        "replay_capacity = 50_000",
        "Experiment.memento_iterations = 1",
        f"Experiment.num_episodes = {8 if full else 2}",
        "Interference.max_contexts = 3",
        "Interference.num_repeats = 2",
        "Interference.trace_points = 1",
        f"Interference.num_updates = {200 if full else 2}",
    ]
    if not full:
        bindings += _SMALL_ATARI
        bindings += ["Interference.min_transitions = 8", "Interference.min_probes = 4"]
    _, taken = timed(run_experiment, scratch, ["atari/rainbow.gin"], bindings)
    yield Row(_labelled(f"A short experiment, rainbow, {game}"), taken, "s")


@_with_peak_memory
def ppg(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """Each iteration is one whole cycle of rollouts and an auxiliary phase."""
    full = devices.has_accelerator()
    lanes, rollouts = (875, 32) if full else (4, 2)
    cycle_steps = lanes * rollouts * 16
    bindings = [
        *commands.STARPILOT,
        f"Runner.num_envs = {lanes}",
        f"auxiliary_period = {rollouts}",
        f"Runner.training_steps = {cycle_steps}",
        f"Runner.time_budget_seconds = {_PPG_BUDGET_SECONDS}",
        *([] if full else ["minibatch_size = 32", "ImpalaTorso.filters = (4, 4)"]),
    ]
    metrics = train(scratch, ["procgen/ppg.gin"], bindings)
    name, first = f"Training, ppg, StarPilot, {lanes} lanes", metrics.iloc[0]
    if metrics["agent_steps"].iloc[-1] >= 2 * cycle_steps:
        speed = _rate_after_warm_up(metrics)
    else:  # Part of a cycle lacks the auxiliary phase, and so would flatter.
        extent = "first cycle" if first["agent_steps"] >= cycle_steps else "no auxiliary phase"
        name += f", {extent}, compiling included"
        speed = first["train_average_steps_per_second"]
    yield Row(_labelled(name), speed, "steps/s", *(commands.PPG_TARGET if full else ()))


# The allowances add up to 465 s.
PARTS: Sequence[Part] = (
    Part(training, ("rainbow",), allowance_seconds=65),
    Part(dopamine, needs="dopamine", allowance_seconds=50),
    Part(agreement, allowance_seconds=40),
    Part(training, ("rainbow", "fast"), allowance_seconds=45),
    Part(training, ("rainbow_cts",), allowance_seconds=45),
    Part(experiment, allowance_seconds=80),
    Part(ppg, needs="envpool", allowance_seconds=140),
)
