"""How PPO and PPG read their stored rollouts: in shuffled minibatches, or in order."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento.interfaces import Tree
from dopamine_memento.networks.heads import NOTHING_CARRIED, Carried
from dopamine_memento.replay.frames import Stacks
from dopamine_memento.replay.ring import StepRing

# Bounds the frames that the host gathers at once, where they are not on the device.
_MAX_BLOCK_UPDATES = 8


class Minibatch(NamedTuple):
    """Arrays over steps. The old predictions are from before the phase that learns from them."""

    observation: Stacks
    previous_action: Tree
    value_target: Tree = None
    mask: Tree = None  # False for padding, and for final frames within sequences.
    old_log_probabilities: Tree = None  # [steps, actions]
    old_value: Tree = None
    action: Tree = None
    advantage: Tree = None
    old_log_probability: Tree = None  # Of the action.
    carried: Carried = NOTHING_CARRIED
    seed: Tree = None  # One for the whole minibatch, of its augmentation, mixing or dropout.

    @property
    def num_sequences(self) -> int:
        return len(self.previous_action if self.carried.memory is None else self.carried.memory)

    def mean(self, values: jax.Array) -> jax.Array:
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
        return cls(action, reward.astype(float), ring.leads_on(ids), terminated)


def select(
    ring: StepRing, ids: np.ndarray, memory: Tree = None, noise: Tree = None, **columns: Tree
) -> Minibatch:
    carried = Carried(noise, memory, None if memory is None else ring.read("is_first", ids))
    return Minibatch(
        ring.stacks(ids), ring.read("previous_action", ids), carried=carried, **columns
    )


def shuffled_blocks(
    ring: StepRing,
    rows: range,
    size: int,
    rng: np.random.Generator,
    memories: np.ndarray | None,
    **columns: Tree,
) -> Iterator[Minibatch]:
    """One epoch over the steps of `rows` that took an action, as stacks of minibatches.

    Columns are [time, lanes]. With `memories`, [sequences, lanes, ...], each lane's rows are cut
    into that many sequences, which stay whole. Otherwise each step is a sequence of its own.
    """
    ids, lanes = ring.ids(rows), ring.num_lanes
    acted, length = ring.leads_on(ids), 1 if memories is None else len(rows) // len(memories)
    sequences = np.arange(len(ids)).reshape(-1, length, lanes).swapaxes(1, 2).reshape(-1, length)
    usable, size = np.flatnonzero(acted[sequences].any(axis=1)), math.ceil(size / length)
    count = math.ceil(len(sequences) / size)
    # Filled column by column, so that the minibatches share the padding evenly.
    is_real = len(usable) > np.arange(count * size).reshape(size, count).T
    order = np.resize(rng.permutation(usable), (size, count)).T
    for start in range(0, count, _MAX_BLOCK_UPDATES):
        block = slice(start, start + _MAX_BLOCK_UPDATES)
        steps = sequences[order[block]].reshape(-1, size * length)
        where = np.divmod(steps, lanes)
        yield select(
            ring,
            ids[steps],
            memory=None if memories is None else memories[np.divmod(order[block], lanes)],
            mask=is_real[block].repeat(length, axis=1) & acted[steps],
            **{name: column[where] for name, column in columns.items() if column is not None},
        )


def predict_in_order(
    predict: Callable[[Minibatch], Tree],
    ring: StepRing,
    rows: range,
    size: int,
    memory: np.ndarray | None,
    memory_period: int,
) -> Tree:
    """A `Prediction` of [time, lanes], made in pieces of about `size` steps.

    Its memories are those before every `memory_period`-th row, from `memory` on.
    """
    lanes, parts = ring.num_lanes, []
    length = min(len(rows), math.ceil(size / lanes))
    for start in range(0, len(rows), length):
        piece = rows[start : start + length]
        ids = np.resize(ring.ids(piece), (length, lanes)).T.ravel()
        part = jax.tree.map(
            lambda x: x.reshape(lanes, length, *x.shape[1:]).swapaxes(0, 1),
            jax.device_get(predict(select(ring, ids, memory))),
        )
        if memory is not None:
            before = np.concatenate([memory[None], part.memory])[: len(piece)]
            memory = part.memory[-1]
            part = part._replace(memory=before[-start % memory_period :: memory_period].copy())
        parts.append(part)
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(rows)], *parts)
