"""Trains on one context at a time, and watches the loss on all of them."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from tqdm.auto import tqdm

from dopamine_memento import devices
from dopamine_memento.agents.agent import Agent
from dopamine_memento.interfaces import State, Tree
from dopamine_memento.interference.partition import Context, Partition
from dopamine_memento.interference.sources import Experience
from dopamine_memento.replay.compiling import compile_block, compile_on_batch
from dopamine_memento.training.measuring import MatrixSettings

_CHUNK = 256
# Where the host gathers the frames, small blocks keep them in its cache.
_HOST_BLOCK_BYTES = 5_000_000
_BLOCK_UPDATES = 200


def chunks(positions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pieces of one size, so that nothing recompiles, each with a mask that hides its padding."""
    for start in range(0, len(positions), _CHUNK):
        piece = positions[start : start + _CHUNK]
        yield np.resize(piece, _CHUNK), np.arange(_CHUNK) < len(piece)


class FrozenLoss:
    """An agent's loss against fixed targets, compiled once for any number of measurements."""

    def __init__(self, agent: Agent) -> None:
        def total(params: Tree, batch: Tree, mask: jax.Array) -> jax.Array:
            return jnp.sum(agent.losses(params, batch) * mask)

        def update(weights: Tree, batch: Tree, _: None) -> tuple[Tree, None]:
            gradients = jax.grad(lambda params: agent.losses(params, batch).mean())(weights.params)
            return agent.apply_gradients(weights, gradients), None

        self.agent = agent
        self.update_block = compile_block(update)
        self.total = compile_on_batch(total)
        self.gradient = compile_on_batch(lambda *given: ravel_pytree(jax.grad(total)(*given))[0])


class Examples:
    """An experience's transitions by position. Each target is computed once, when first needed."""

    def __init__(self, agent: Agent, experience: Experience) -> None:
        self.ring, self.ids = experience.ring, experience.ids
        self._compute = agent.frozen_examples(self.ring)
        self._is_known = np.zeros(len(self.ids), bool)
        self._labels: Tree = None  # All but the frames.

    def prepare(self, positions: np.ndarray) -> None:
        """Targets are quickest to compute many at a time."""
        for piece, _ in chunks(np.unique(positions[~self._is_known[positions]])):
            labels = jax.device_get(_with_frames(self._compute(self.ids[piece]), None))
            self._labels = self._labels or jax.tree.map(
                lambda x: np.zeros((len(self.ids), *x.shape[1:]), x.dtype), labels
            )
            for column, values in zip(*map(jax.tree.leaves, (self._labels, labels)), strict=True):
                column[piece] = values
            self._is_known[piece] = True

    def __getitem__(self, positions: np.ndarray) -> Tree:
        self.prepare(positions)
        labels = jax.tree.map(itemgetter(positions), self._labels)
        return _with_frames(labels, self.ring.inputs(self.ids[positions]).frames)


def _with_frames(batch: Tree, frames: Tree) -> Tree:
    return batch._replace(observation=batch.observation._replace(frames=frames))


class Row(NamedTuple):
    """What training on some transitions led to."""

    params: Tree
    trace: np.ndarray  # [trace points, contexts]: mean losses on held-out transitions.


class Rows:
    """Every row starts from the agent's parameters and optimiser state, which never change."""

    def __init__(
        self,
        loss: FrozenLoss,
        examples: Examples,
        contexts: Sequence[Context],
        settings: MatrixSettings,
        trace_updates: Sequence[int],
        rng: np.random.Generator,
    ) -> None:
        self._loss, self._examples, self._trace_updates = loss, examples, trace_updates
        self._batch_size = settings.batch_size
        self._held_out = [rng.permutation(c.held_out)[: settings.num_probes] for c in contexts]
        self._training = [rng.permutation(c.training)[: settings.num_probes] for c in contexts]
        self._weights = weights = loss.agent.weights._replace(target=None)
        self.before = Row(weights.params, self._mean_losses(weights.params, self._held_out))

    def train_on(self, positions: np.ndarray, rng: np.random.Generator) -> Row:
        """Samples uniformly from `positions`."""
        state, trace, ring = devices.copy(self._weights), [self.before.trace], self._examples.ring
        batch_bytes = self._batch_size * ring.layout.stack_size * ring.frames.host[0].nbytes
        fitting = max(1, _HOST_BLOCK_BYTES // batch_bytes)
        size = min(_BLOCK_UPDATES, fitting) if ring.frames.mirror is None else _BLOCK_UPDATES
        for updates in np.diff(self._trace_updates):
            self._examples.prepare(batches := rng.choice(positions, (updates, self._batch_size)))
            for start in range(0, updates, size):
                block = self._examples[batches[start : start + size]]
                # Waiting keeps gathered frames from piling up in the queue.
                jax.block_until_ready(state)
                state, _ = self._loss.update_block(state, block, None)
            trace.append(self._mean_losses(state.params, self._held_out))
        return Row(state.params, np.array(trace))

    def training_losses(self, row: Row) -> np.ndarray:
        return self._mean_losses(row.params, self._training)

    def gradient_cosines(self) -> np.ndarray:
        """Between the contexts' mean gradients before any training; NaN for a zero gradient."""
        params, gradient = self._weights.params, self._loss.gradient
        gradients = np.array([self._sum(gradient, params, x) for x in self._training])
        with np.errstate(invalid="ignore"):
            directions = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
        return np.clip(directions @ directions.T, -1, 1)

    def _sum(self, total: Tree, params: Tree, positions: np.ndarray) -> np.ndarray:
        parts = [total(params, self._examples[piece], mask) for piece, mask in chunks(positions)]
        return np.sum(jax.device_get(parts), axis=0, dtype=np.float64)

    def _mean_losses(self, params: Tree, probes: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([self._sum(self._loss.total, params, p) / len(p) for p in probes])


def measure_matrix(
    loss: FrozenLoss,
    examples: Examples,
    split: Partition,
    settings: MatrixSettings,
    seed: Sequence[int],
    trace_points: int = 0,
    on_trained: Callable[[int, Tree], None] = lambda row, params: None,
) -> State:
    """Without `trace_points`, it leaves out the traces and the losses on training data.

    `on_trained` gets the parameters of each row's first repeat. The last row is the control.
    """
    count, repeats = len(split.contexts), settings.num_repeats
    columns = np.flatnonzero([context.measurable for context in split.contexts])
    points = np.linspace(0, settings.num_updates, max(1, trace_points) + 1)
    trace_updates = np.unique(points.round()).astype(int).tolist()

    # Relative changes, with NaN for gaps.
    traces = np.full((repeats, count + 1, len(trace_updates), count), np.nan)
    on_training = np.full((repeats, count + 1, count), np.nan)
    cosines, losses_before = np.full((count, count), np.nan), np.full(count, np.nan)
    if len(columns):
        contexts, rng = [split.contexts[k] for k in columns], np.random.default_rng([*seed, 0, 1])
        rows = Rows(loss, examples, contexts, settings, trace_updates, rng)
        members = {int(k): split.contexts[k].training for k in columns}
        members[count] = np.concatenate(list(members.values()))
        training_before = rows.training_losses(rows.before) if trace_points else None
        jobs = [(repeat, k) for repeat in range(repeats) for k in members]
        for repeat, k in tqdm(jobs, unit=" rows", leave=False, disable=None, delay=2):
            # Each row has its own stream, so it does not depend on which others are measured.
            row = rows.train_on(members[k], np.random.default_rng([*seed, 1 + repeat, 1 + k]))
            traces[repeat, k][:, columns] = _change(row.trace, rows.before.trace)
            if training_before is not None:
                on_training[repeat, k, columns] = _change(
                    rows.training_losses(row), training_before
                )
            if not repeat:
                on_trained(k, row.params)
        cosines[np.ix_(columns, columns)] = rows.gradient_cosines()
        losses_before[columns] = rows.before.trace

    changes = traces[:, :, -1]
    arrays = {
        "relative_change": changes[:, :-1].mean(axis=0),
        "control": changes[:, -1].mean(axis=0),
        "gradient_cosines": cosines,
        "loss_before": losses_before,
    }
    record: State = {
        "contexts": [context.label for context in split.contexts],
        "training_transitions": [len(context.training) for context in split.contexts],
        "held_out_transitions": [len(context.held_out) for context in split.contexts],
        "transfer": _transfer(changes[:, :-1]),
    }
    if trace_points:
        arrays |= {
            "relative_change_on_training_data": on_training[:, :-1].mean(axis=0),
            "relative_to_control": (changes[:, :-1] - changes[:, -1:]).mean(axis=0),
            "repeats": changes[:, :-1],
            "control_repeats": changes[:, -1],
            "traces": traces[:, :-1].mean(axis=0).swapaxes(1, 2),
        }
        record |= {
            "merged": split.merged,
            "values_left_out": split.values_left_out,
            "trace_updates": trace_updates,
            "transfer_relative_to_control": _transfer(changes[:, :-1] - changes[:, -1:]),
        }
    return record | {name: with_nulls(array) for name, array in arrays.items()}


def _change(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """(after − before) / before, which a loss of zero leaves undefined."""
    return (after - before) / np.where(before > 0, before, np.nan)


def _transfer(matrices: np.ndarray) -> State:
    """For each repeat, the mean of each region of its [trained, measured] matrix."""
    trained, measured = np.indices(matrices.shape[1:])
    known = np.isfinite(matrices).all(axis=0)
    regions = {
        "diagonal": trained == measured,
        "off_diagonal": trained != measured,
        "backward": trained > measured,
        "forward": trained < measured,
    }
    return {
        name: matrices[:, region & known].mean(axis=1).tolist() if (region & known).any() else None
        for name, region in regions.items()
    }


def with_nulls(array: np.ndarray) -> Any:
    return np.where(np.isfinite(array), array, np.array(None)).tolist()
