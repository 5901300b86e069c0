"""How stored rollouts are read: in shuffled minibatches, or in order."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento.interfaces import Tree
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay.ring import StepRing

# Bounds the frames that the host gathers at once, where they are not on the device.
_MAX_BLOCK_UPDATES = 8


class Minibatch(NamedTuple):
    """Arrays over steps. The old predictions are from before the phase that learns from them."""

    observation: Inputs
    value_target: Tree = None
    mask: Tree = None  # False for padding, and for final frames within sequences.
    old_log_probabilities: Tree = None  # [steps, actions]
    old_value: Tree = None
    action: Tree = None
    advantage: Tree = None
    old_log_probability: Tree = None  # Of the action.
    extras: Tree = None  # By name: the agent's stored outputs, from when it acted.
    next_observation: Tree = None  # Only for a loss term that asks for it. It has no memory.
    # One of each for the whole minibatch:
    entropy_weight: Tree = None
    seed: Tree = None

    @property
    def num_sequences(self) -> int:
        inputs = self.observation
        return len(inputs.frames if inputs.memory is None else inputs.memory)

    def mean(self, values: jax.Array) -> jax.Array:
        values = values.mean(axis=tuple(range(1, values.ndim))) if values.ndim > 1 else values
        return jnp.sum(values * self.mask) / jnp.maximum(jnp.sum(self.mask), 1)


class Rollout(NamedTuple):
    """What followed each of some steps: [time, lanes]."""

    action: np.ndarray
    reward: np.ndarray
    acted: np.ndarray
    terminated: np.ndarray

    @classmethod
    def read(cls, ring: StepRing, rows: range) -> "Rollout":
        ids = ring.ids(rows).reshape(len(rows), -1)
        fields = ("previous_action", "learning_reward", "is_terminal")
        action, reward, terminated = (ring.read(field, ids + ring.num_lanes) for field in fields)
        return cls(action, reward.astype(float), ring.has_action(ids), terminated)


def shuffled_blocks(
    ring: StepRing,
    rows: range,
    size: int,
    rng: np.random.Generator,
    memories: np.ndarray | None = None,
    noise: np.ndarray | None = None,
    with_next: bool = False,
    **columns: np.ndarray,
) -> Iterator[Minibatch]:
    """One epoch over the steps of `rows` that took an action, as stacks of minibatches.

    Columns are [time, lanes], and `noise` is [lanes]. With `memories`, [sequences, lanes, ...],
    each lane's rows are cut into that many sequences, which stay whole. Otherwise each step is a
    sequence of its own.
    """
    ids, lanes = ring.ids(rows), ring.num_lanes
    acted, length = ring.has_action(ids), 1 if memories is None else len(rows) // len(memories)
    sequences = np.arange(len(ids)).reshape(-1, length, lanes).swapaxes(1, 2).reshape(-1, length)
    usable, size = np.flatnonzero(acted[sequences].any(axis=1)), math.ceil(size / length)
    count = math.ceil(len(sequences) / size)
    # Filled column by column, so that the minibatches share the padding evenly.
    is_real = len(usable) > np.arange(count * size).reshape(size, count).T
    order = np.resize(rng.permutation(usable), (size, count)).T
    for start in range(0, count, _MAX_BLOCK_UPDATES):
        block = slice(start, start + _MAX_BLOCK_UPDATES)
        steps = sequences[order[block]].reshape(-1, size * length)
        time, lane = np.divmod(steps, lanes)
        inputs = ring.inputs(ids[steps])._replace(
            memory=None if memories is None else memories[np.divmod(order[block], lanes)],
            noise=None if noise is None else noise[lane],
        )
        yield Minibatch(
            inputs,
            mask=is_real[block].repeat(length, axis=1) & acted[steps],
            extras=ring.extras(ids[steps]),
            next_observation=ring.inputs(ids[steps] + lanes) if with_next else None,
            **{name: column[time, lane] for name, column in columns.items()},
        )


def predict_in_order(
    predict: Callable[[Inputs], Outputs],
    ring: StepRing,
    rows: range,
    size: int,
    memory: np.ndarray | None,
    memory_period: int,
) -> Outputs:
    """Outputs of [time, lanes], made in pieces of about `size` steps.

    Their memories are those before every `memory_period`-th row, from `memory` on.
    """
    lanes, parts = ring.num_lanes, []
    length = min(len(rows), math.ceil(size / lanes))
    for start in range(0, len(rows), length):
        piece = rows[start : start + length]
        ids = np.resize(ring.ids(piece), (length, lanes)).T.ravel()
        part = jax.tree.map(
            lambda x: x.reshape(lanes, length, *x.shape[1:]).swapaxes(0, 1),
            jax.device_get(predict(ring.inputs(ids)._replace(memory=memory))),
        )
        if memory is not None:
            before = np.concatenate([memory[None], part.memory])[: len(piece)]
            memory = part.memory[-1]
            part["memory"] = before[-start % memory_period :: memory_period].copy()
        parts.append(part)
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(rows)], *parts)
