"""The circular store of steps, with each frame held once."""

import contextlib
import math
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dopamine_memento import machine
from dopamine_memento.interfaces import EnvSpec, State, Step
from dopamine_memento.replay.frames import FrameStore, Stacks

# The fields of a `Step` that are stored. Checkpoints hold records of this layout as raw bytes.
STEP_FIELDS = {
    "reward": "<f8",
    "score": "<f8",
    "score_events": "<i4",
    "previous_action": "<i4",
    "is_first": "?",
    "is_last": "?",
    "is_terminal": "?",
}


def record_layout(stack_size: int) -> np.dtype:
    fields = [("stack", "<i4", (stack_size,)), ("learning_reward", "<f4"), *STEP_FIELDS.items()]
    return np.dtype(fields, align=True)


def step_bytes(spec: EnvSpec, stack_size: int) -> int:
    frame_bytes = math.prod(spec.frame_shape) * np.dtype(spec.frame_dtype).itemsize
    return frame_bytes + record_layout(stack_size).itemsize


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


class NStep(NamedTuple):
    """The part of an n-step transition that follows its first state."""

    action: np.ndarray
    reward: np.ndarray  # The discounted sum.
    discount: np.ndarray  # Of the value at `next_id`; 0 after termination.
    next_id: np.ndarray


class Transitions(NamedTuple):
    observation: Stacks
    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    next_observation: Stacks


class StepRing:
    """The newest `num_rows` rounds of all lanes. A row never changes once it is written.

    The step of lane `l` in round `r` has the id `r * num_lanes + l`, and lies in the slot
    `id % num_slots`. Each step lists the slots of its frame stack. The frames that come before an
    episode's first (zeros, or a snapshot's) are its opening; each distinct opening is kept once,
    in slots past the ring's own.
    """

    def __init__(
        self,
        spec: EnvSpec,
        stack_size: int,
        num_lanes: int,
        num_rows: int,
        num_start_states: int = 0,
        on_device: bool | None = None,
        sized_by: str = "its size",
    ) -> None:
        self.num_lanes = num_lanes
        self.num_slots = num_rows * num_lanes
        self._num_rows = num_rows
        self._stack_size = stack_size
        machine.check_memory(
            "The stored experience", self.num_slots * step_bytes(spec, stack_size), sized_by
        )
        opening_slots = (1 + num_start_states) * (stack_size - 1)
        self.frames = FrameStore(spec, self.num_slots + opening_slots, on_device)
        self._records = np.zeros(self.num_slots, record_layout(stack_size))
        self._opening_slots: dict[bytes, int] = {}
        self._rows_added = 0
        self._first_needed = 0
        _rings.add(self)

    @property
    def rows(self) -> range:
        return range(max(self._first_needed, self._rows_added - self._num_rows), self._rows_added)

    def forget_before(self, row: int) -> None:
        """Spares checkpoints the rows that no stack from `row` on reaches."""
        self._first_needed = max(0, row - self._stack_size + 1)

    def ids(self, rows: range) -> np.ndarray:
        return np.arange(rows.start * self.num_lanes, rows.stop * self.num_lanes)

    def read(self, field: str, ids: np.ndarray) -> np.ndarray:
        return self._records[field][ids % self.num_slots]

    def stacks(self, ids: np.ndarray) -> Stacks:
        return self.frames.stacks(self.read("stack", ids))

    def leads_on(self, ids: np.ndarray) -> np.ndarray:
        """Whether an action was taken at these steps, which must not be in the newest row."""
        return ~self.read("is_first", ids + self.num_lanes)

    def transition_ids(self, rows: range) -> np.ndarray:
        ids = self.ids(rows)
        return ids[self.leads_on(ids)]

    def add(self, step: Step, learning_rewards: np.ndarray) -> None:
        previous = self._records[self._slots(self._rows_added - 1)]["stack"][:, 1:].copy()
        slots = self._slots(self._rows_added)
        row = self._records[slots]
        row["stack"][:, :-1] = previous
        row["stack"][:, -1] = np.arange(slots.start, slots.stop)
        for lane in np.flatnonzero(step.is_first):
            row["stack"][lane, :-1] = self._keep_opening(step.observation[lane, :-1])
        row["learning_reward"] = learning_rewards
        for field in STEP_FIELDS:
            row[field] = getattr(step, field)
        self.frames.write(slots.start, step.observation[:, -1])
        self._rows_added += 1

    def n_step(self, ids: np.ndarray, horizon: int, gamma: float) -> NStep:
        """Sums rewards over `horizon` steps, or to the episode's end if that comes first."""
        ahead = ids[..., None] + self.num_lanes * np.arange(1, horizon + 1)
        in_episode = ~np.logical_or.accumulate(self.read("is_first", ahead), axis=-1)
        rewards = np.where(in_episode, self.read("learning_reward", ahead), 0)
        length = in_episode.sum(axis=-1)
        next_id = ids + self.num_lanes * length
        return NStep(
            action=self.read("previous_action", ids + self.num_lanes),
            reward=(rewards * gamma ** np.arange(horizon)).sum(axis=-1).astype(np.float32),
            discount=(gamma**length * ~self.read("is_terminal", next_id)).astype(np.float32),
            next_id=next_id,
        )

    def transitions(self, ids: np.ndarray, horizon: int, gamma: float) -> Transitions:
        action, reward, discount, next_ids = self.n_step(ids, horizon, gamma)
        return Transitions(self.stacks(ids), action, reward, discount, self.stacks(next_ids))

    def row_buffers(self, rows: range) -> list[np.ndarray]:
        """All their records, then all their frames. `stored_steps.py` reads the same order."""
        start = self._slots(rows.start).start
        stop = start + len(rows) * self.num_lanes
        spans = [slice(start, min(stop, self.num_slots)), slice(0, max(0, stop - self.num_slots))]
        return [array[span] for array in (self._records, self.frames.host) for span in spans]

    def get_state(self) -> State:
        """All but the rows, which a checkpoint takes from `row_buffers`."""
        used = len(self._opening_slots) * (self._stack_size - 1)
        openings = self.frames.host[self.num_slots : self.num_slots + used]
        return {"rows": (self.rows.start, self.rows.stop), "openings": openings.copy()}

    def set_state(self, state: State) -> None:
        self._first_needed, self._rows_added = state["rows"]
        self._opening_slots = {}
        length = self._stack_size - 1
        for start in range(0, len(state["openings"]), max(length, 1)):
            self._keep_opening(state["openings"][start : start + length])
        self.frames.upload_all()

    def _slots(self, row: int) -> slice:
        start = row % self._num_rows * self.num_lanes
        return slice(start, start + self.num_lanes)

    def _keep_opening(self, frames: np.ndarray) -> np.ndarray:
        key = frames.tobytes()
        if key not in self._opening_slots:
            self._opening_slots[key] = self.num_slots + len(self._opening_slots) * len(frames)
            self.frames.write(self._opening_slots[key], frames)
        return self._opening_slots[key] + np.arange(len(frames))
