"""The circular store of steps, with each frame held once."""

import collections
import contextlib
import dataclasses
import hashlib
import math
import weakref
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from dopamine_memento import machine
from dopamine_memento.interfaces import STEP_DTYPE, EnvSpec, State, Step, Tree
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.replay.frames import FrameStore

_rings: weakref.WeakSet["StepRing"] = weakref.WeakSet()


@contextlib.contextmanager
def rings_released() -> Iterator[None]:
    """Empties the rings made meanwhile, which a notebook's traceback would keep in memory."""
    earlier = set(_rings)
    try:
        yield
    finally:
        for ring in set(_rings) - earlier:
            # Its other holders may be in that traceback too.
            vars(ring.frames).clear()
            vars(ring).clear()
            _rings.remove(ring)


@dataclasses.dataclass(frozen=True)
class StepLayout:
    """What is kept of each step. Checkpoints hold records of this layout as raw bytes."""

    spec: EnvSpec
    stack_size: int
    has_context: bool = False  # Without one of its own, a step's context is its score.
    # One step of each of the agent's extras, by name.
    extras: Mapping[str, jax.ShapeDtypeStruct] = dataclasses.field(default_factory=dict)

    @property
    def step_fields(self) -> list[str]:
        names = ["reward", "score", "score_events", "previous_action"]
        return [*names, "is_first", "is_last", "is_terminal", *["context"] * self.has_context]

    @property
    def record(self) -> np.dtype:
        fields: list[Tree] = [("stack", "<i4", (self.stack_size,)), ("learning_reward", "<f4")]
        fields += [(name, STEP_DTYPE[name]) for name in self.step_fields]
        fields += [(f"extra_{name}", x.dtype, x.shape) for name, x in self.extras.items()]
        return np.dtype(fields, align=True)

    @property
    def step_bytes(self) -> int:
        frame_bytes = math.prod(self.spec.frame_shape) * np.dtype(self.spec.frame_dtype).itemsize
        return frame_bytes + self.record.itemsize


class Transitions(NamedTuple):
    """A batch of n-step transitions."""

    observation: Inputs
    action: Tree
    reward: Tree  # The discounted sum.
    discount: Tree  # Of the value of `next_observation`; 0 after termination.
    next_observation: Inputs
    extras: Tree = None  # By name: the agent's stored outputs, from when it took `action`.
    importance: Tree = 1.0  # The weight of each loss.
    seed: Tree = None  # [3], for the noise of the online, target and choosing passes.
    target: Tree = None  # The Bellman targets, if they have been computed ahead.

    def mean(self, values: jax.Array) -> jax.Array:
        return values.mean()


class StepRing:
    """The newest `num_rows` rounds of all lanes. A row never changes once it is written.

    The step of lane `l` in round `r` has the id `r * num_lanes + l`, and lies in the slot
    `id % num_slots`. Each step lists the slots of its frame stack. The frames that come before an
    episode's first (zeros, or a snapshot's) are its prefix; each distinct prefix is kept once, in
    slots past the ring's own.
    """

    def __init__(
        self,
        layout: StepLayout,
        num_lanes: int,
        num_rows: int,
        on_device: bool | None = None,
        sized_by: str = "its size",
    ) -> None:
        self.layout = layout
        self.num_lanes = num_lanes
        self.num_slots = num_rows * num_lanes
        machine.check_memory("The stored experience", self.num_slots * layout.step_bytes, sized_by)
        self._num_rows = num_rows
        self._prefix_length = layout.stack_size - 1
        # Room for the game's start and a Memento run's start states; it grows if need be.
        self.frames = FrameStore(layout.spec, self.num_slots + 128 * self._prefix_length, on_device)
        self._records = np.zeros(self.num_slots, layout.record)
        self._step_fields = layout.step_fields
        self._context_field = "context" if layout.has_context else "score"
        # By digest: each prefix's first slot and the last row that began with it, oldest first.
        self._prefixes: collections.OrderedDict[bytes, tuple[int, int]] = collections.OrderedDict()
        self._rows_added = self._first_needed = 0
        _rings.add(self)

    @property
    def rows(self) -> range:
        return range(max(self._first_needed, self._rows_added - self._num_rows), self._rows_added)

    def forget_before(self, row: int) -> None:
        """Spares checkpoints the rows that no stack from `row` on reaches."""
        self._first_needed = max(0, row - self._prefix_length)

    def ids(self, rows: range) -> np.ndarray:
        return np.arange(rows.start * self.num_lanes, rows.stop * self.num_lanes)

    def read(self, field: str, ids: np.ndarray) -> np.ndarray:
        """A field of `Step`, or `learning_reward`. Slots will do as ids."""
        field = self._context_field if field == "context" else field
        return self._records[field][ids % self.num_slots]

    def inputs(self, ids: np.ndarray) -> Inputs:
        return self._inputs(self._take(ids))

    def newest_inputs(self) -> Inputs:
        return self.inputs(self.ids(self.rows[-1:]))

    def extras(self, ids: np.ndarray) -> State:
        """What the agent stored when it acted at these steps. Like the action, it is a row on."""
        return {x: self.read(f"extra_{x}", ids + self.num_lanes) for x in self.layout.extras}

    def has_action(self, ids: np.ndarray) -> np.ndarray:
        """Whether an action was taken at these steps, which must not be in the newest row."""
        return ~self.read("is_first", ids + self.num_lanes)

    def transition_ids(self, rows: range) -> np.ndarray:
        ids = self.ids(rows)
        return ids[self.has_action(ids)]

    def add(self, step: Step, learning_rewards: np.ndarray, extras: State | None = None) -> None:
        """The rewards and extras are those of the actions that led to `step`."""
        previous = self._records[self._slots(self._rows_added - 1)]["stack"][:, 1:].copy()
        slots = self._slots(self._rows_added)
        row = self._records[slots]
        row["stack"][:, :-1] = previous
        row["stack"][:, -1] = np.arange(slots.start, slots.stop)
        for lane in np.flatnonzero(step.is_first) if self._prefix_length else ():
            row["stack"][lane, :-1] = self._keep_prefix(step.observation[lane, :-1])
        row["learning_reward"] = learning_rewards
        for field in self._step_fields:
            row[field] = getattr(step, field)
        for name, values in (extras or {}).items():
            row[f"extra_{name}"] = values
        if slots.start == 0:
            self.frames.settle()
        self.frames.write(slots.start, step.observation[:, -1])
        self._rows_added += 1

    def transitions(self, ids: np.ndarray, horizon: int, gamma: float) -> Transitions:
        """Sums rewards over `horizon` steps, or to the episode's end if that comes first."""
        # NumPy is slow along a short last axis, so time comes first.
        times = np.arange(horizon + 1).reshape(-1, *[1] * ids.ndim)
        steps = self._take(ids + self.num_lanes * times)
        in_episode = ~np.logical_or.accumulate(steps["is_first"][1:])
        discounts = gamma**times
        rewards = np.where(in_episode, steps["learning_reward"][1:], 0) * discounts[:-1]
        length = in_episode.sum(axis=0)
        last = self._take(ids + self.num_lanes * length)
        return Transitions(
            observation=self._inputs(steps[0]),
            action=steps["previous_action"][1],
            reward=rewards.sum(axis=0).astype(np.float32),
            discount=(discounts.take(length) * ~last["is_terminal"]).astype(np.float32),
            next_observation=self._inputs(last),
            extras=self.extras(ids),
            importance=np.ones(ids.shape, np.float32),
        )

    def read_again(self) -> Iterator[tuple[Any, np.ndarray, State]]:
        """The arguments of `add` for each row whose stacks are whole. The first begins episodes."""
        rows = self.rows[self._prefix_length * bool(self.rows.start) :]
        for number in rows:
            row = self._records[self._slots(number)]
            step = SimpleNamespace(**{field: row[field] for field in self._step_fields})
            step.observation = self.frames.host[row["stack"]]
            step.is_first = step.is_first | (number == rows.start)
            yield step, row["learning_reward"], {x: row[f"extra_{x}"] for x in self.layout.extras}

    def row_buffers(self, rows: range) -> list[np.ndarray]:
        """All their records, then all their frames. `stored_steps.py` reads the same order."""
        start = self._slots(rows.start).start
        stop = start + len(rows) * self.num_lanes
        spans = [slice(start, min(stop, self.num_slots)), slice(0, max(0, stop - self.num_slots))]
        return [array[span] for array in (self._records, self.frames.host) for span in spans]

    def get_state(self) -> State:
        """All but the rows, which a checkpoint takes from `row_buffers`."""
        end = self.num_slots + len(self._prefixes) * self._prefix_length
        return {
            "rows": (self.rows.start, self.rows.stop),
            "openings": self.frames.host[self.num_slots : end].copy(),
            "last_begun": [row for _, row in sorted(self._prefixes.values())],
        }

    def set_state(self, state: State) -> None:
        self._first_needed, self._rows_added = state["rows"]
        self._prefixes.clear()
        length = max(self._prefix_length, 1)
        for start in range(0, len(state["openings"]), length):
            self._keep_prefix(state["openings"][start : start + length])
        for (digest, (slot, _)), row in sorted(
            zip(self._prefixes.items(), state.get("last_begun", ()), strict=False),
            key=lambda pair: -pair[1],
        ):
            self._prefixes[digest] = (slot, row)
            self._prefixes.move_to_end(digest, last=False)
        self.frames.upload_all()

    def _slots(self, row: int) -> slice:
        start = row % self._num_rows * self.num_lanes
        return slice(start, start + self.num_lanes)

    def _take(self, ids: np.ndarray) -> np.ndarray:
        return self._records.take(ids % self.num_slots)

    def _inputs(self, records: np.ndarray) -> Inputs:
        return Inputs(
            self.frames.take(records["stack"]),
            records[self._context_field],
            records["previous_action"],
            records["is_first"],
            carry=records["extra_carry"] if "carry" in self.layout.extras else None,
        )

    def _keep_prefix(self, frames: np.ndarray) -> np.ndarray:
        digest, prefixes = hashlib.sha1(frames.tobytes()).digest(), self._prefixes
        if digest in prefixes:
            slot, _ = prefixes.pop(digest)
        else:
            slot, last_begun = next(iter(prefixes.values()), (0, self._rows_added))
            if last_begun + len(frames) < self.rows.start:  # No stack that is held reaches it.
                prefixes.popitem(last=False)
            else:
                slot = self.num_slots + len(prefixes) * len(frames)
            if slot == len(self.frames.host):
                self.frames.grow(2 * slot - self.num_slots)
            self.frames.settle()
            self.frames.write(slot, frames)
        prefixes[digest] = (slot, self._rows_added)
        return slot + np.arange(len(frames))
