"""The parts of training, each timed alone."""

import importlib
import itertools
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from ale_py.vector_env import AtariVectorEnv

from dopamine_memento import machine
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.config.configuration import Config
from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.envs.procgen import create_procgen_environment
from dopamine_memento.interfaces import Step
from dopamine_memento.store.checkpoints import Checkpoints
from dopamine_memento.training.loop import train_rounds
from dopamine_memento.training.setup import Setup
from dopamine_memento.workflows.benchmark.timing import Row, game_binding, rate, timed

# Of the Nature network at batch 32: two passes forward and one back.
_FLOPS_PER_UPDATE = 3.9e9
_STEPS_PER_UPDATE = 4
_STEPS_PER_ITERATION = 250_000


def _setup(gin_file: str, game: str, *bindings: str) -> Setup:
    with Config().extend([f"atari/{gin_file}"], [game_binding(game), *bindings]).active():
        return Setup()


def _value_agent(setup: Setup) -> ReplayAgent:
    assert isinstance(setup.agent, ReplayAgent)
    setup.agent.allocate()
    return setup.agent


def random_play(setup: Setup, envs: EnvPool, borrow: bool = False) -> Iterator[Step]:
    rng = np.random.default_rng(0)
    yield envs.restart([0])
    while True:
        envs.send(rng.integers(setup.game.spec.num_actions, size=envs.num_lanes))
        yield envs.receive(borrow)[0]


def _recording(setup: Setup, rounds: int) -> list[Step]:
    """Real play, with single frames in place of stacks so that it takes little memory."""
    with setup.open_training_envs() as envs:
        steps = itertools.islice(random_play(setup, envs), rounds)
        return [step._replace(observation=step.observation[:, -1:].copy()) for step in steps]


def _fill(agent: ReplayAgent, recording: list[Step], steps: int) -> None:
    lanes, _, *frame_shape = recording[0].observation.shape
    stacks = np.zeros((lanes, agent.stack_size, *frame_shape), np.uint8)
    for step in itertools.islice(itertools.cycle(recording), steps // lanes):
        stacks[:, -1:] = step.observation
        agent.replay.add(step._replace(observation=stacks), np.sign(step.reward))


def emulator(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    setup, rng = _setup("rainbow.gin", game), np.random.default_rng(0)
    lanes, actions = setup.runner.num_envs, setup.game.spec.num_actions
    with setup.open_training_envs() as envs:
        play = random_play(setup, envs)
        ours = rate(lambda: float(np.sum(~next(play).is_first)), seconds)
    rom = create_atari_environment(game).rom.stem
    peer = AtariVectorEnv(
        rom, lanes, repeat_action_probability=0.25, noop_max=0, use_fire_reset=False
    )
    peer.reset(seed=0)
    theirs = rate(lambda: len(peer.step(rng.integers(actions, size=lanes))[1]), seconds)
    yield Row(f"Emulator alone, {game}", ours, "steps/s", theirs, "AtariVectorEnv")


def procgen_lanes(game: str, seconds: float, scratch: Path, name: str) -> Iterator[Row]:
    """The PPG recipe's lanes and workers, in turns with one pool that has as many threads."""
    binding = f"create_procgen_environment.game_name = {name!r}"
    with Config().extend(["procgen/ppg.gin"], [binding]).active():
        setup, task = Setup(), create_procgen_environment().task
    lanes, rng = setup.runner.num_envs, np.random.default_rng(0)
    threads = machine.workers_for(machine.usable_cores())
    peer = importlib.import_module("envpool").make_gymnasium(
        task, num_envs=lanes, num_threads=threads, channel_first=False
    )
    peer.reset()
    with setup.open_training_envs() as envs:
        play = random_play(setup, envs, borrow=not setup.rewards.reads_frames)  # As training does.
        turns = (
            lambda: len(next(play).reward),
            lambda: len(peer.step(rng.integers(15, size=lanes))[1]),
        )
        rates = [[rate(turn, seconds / 4) for turn in turns] for _ in range(4)]
    ours, theirs = 1e6 / np.mean(rates, axis=0)
    yield Row(f"A step of {lanes} lanes, {name}", ours, "µs", theirs, "batched envpool")


def learner(game: str, seconds: float, scratch: Path, name: str) -> Iterator[Row]:
    square, multiply = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
    flops = rate(lambda: 2.0 * 2048 * multiply(square, square).block_until_ready().size, 1)
    setup = _setup(f"{name}.gin", game)
    agent = _value_agent(setup)
    _fill(agent, _recording(setup, 50), 1600)
    ids, _ = agent.replay.sample(8)
    batches = agent.experience.transitions(ids, agent.update_horizon, agent.gamma)

    def block() -> int:
        agent.weights, _ = jax.block_until_ready(agent.update_block(agent.weights, batches, []))
        return len(ids)

    speed = _STEPS_PER_UPDATE * rate(block, seconds)
    limit = _STEPS_PER_UPDATE * flops / _FLOPS_PER_UPDATE
    yield Row(f"Learner alone, {name}", speed, "steps/s", limit, "arithmetic")


def cts(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    setup = _setup("rainbow_cts.gin", game)
    rounds = itertools.cycle(itertools.pairwise(_recording(setup, 300)))
    frames = rate(lambda: len(setup.rewards(*next(rounds))), seconds)
    yield Row(f"CTS on one core, {game}", frames, "frames/s", 2000, "target, at least")


def replay(game: str, seconds: float, scratch: Path, size: str) -> Iterator[Row]:
    capacity = int(size)
    setup = _setup("rainbow.gin", game, f"replay_capacity = {capacity}")
    agent = _value_agent(setup)
    _fill(agent, _recording(setup, 300), capacity + 1000)
    buffer, rng = agent.replay, np.random.default_rng(0)

    def block() -> int:
        ids, _ = buffer.sample(8)
        buffer.ring.transitions(ids, agent.update_horizon, agent.gamma)
        buffer.report_losses(ids, rng.random(ids.shape))
        return len(ids)

    frames = np.ones((8, 2 * buffer.batch_size * agent.stack_size, 84, 84), np.uint8)
    ours, copying = rate(block, seconds / 2), rate(lambda: len(frames.copy()), seconds / 2)
    yield Row(f"Replay of {capacity:,}", ours, "batches/s", copying, "copying the frames")


def full_buffer(game: str, seconds: float, scratch: Path) -> Iterator[Row]:
    """Rainbow from an empty 1M buffer to a full one, saved after each iteration's worth."""
    setup = _setup("rainbow.gin", game, "min_replay_history = 500", "epsilon_decay_period = 1")
    agent, checkpoints = _value_agent(setup), Checkpoints(scratch)
    recording = _recording(setup, 100)
    with setup.open_training_envs() as envs:
        agent.observe(envs.restart([0]), np.zeros(envs.num_lanes))
        rounds = train_rounds(envs, agent, setup.rewards)
        while not agent.updates:
            next(rounds)
        empty = rate(lambda: next(rounds)[0], seconds)

        def save() -> None:
            states = {"agent": agent.get_state(), "envs": envs.get_state()}
            checkpoints.save(0, agent.experience.rows.stop, setup.weights, states, agent.experience)

        for _ in range(4):
            _fill(agent, recording, _STEPS_PER_ITERATION)
            _, saving = timed(save)
        full = rate(lambda: next(rounds)[0], seconds)
        workers = sum(child.memory_full_info().uss for child in psutil.Process().children())
    _, loading = timed(checkpoints.read_newest, lambda saved: saved.fill(agent.experience))
    # Linux reports kilobytes, and macOS bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    yield Row("Training with a full buffer", full, "steps/s", empty, "an empty buffer")
    allowed = 0.05 * _STEPS_PER_ITERATION / full
    yield Row("Checkpoint of an iteration", saving, "s", allowed, "5% of its training")
    yield Row("Loading a full buffer", loading, "s")
    yield Row("Peak memory with workers", (peak + workers) / 1e9, "GB", 8, "target, at most")
