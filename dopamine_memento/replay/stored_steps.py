"""Reads a saved ring round by round, without holding its frames."""

from collections.abc import Iterator

import numpy as np

from dopamine_memento.interfaces import EnvSpec, ReadInto, State, Step
from dopamine_memento.replay.ring import STEP_FIELDS, record_layout


class StoredSteps:
    """Only an episode's first step has its whole stack; the others have their newest frame."""

    def __init__(
        self, spec: EnvSpec, stack_size: int, num_lanes: int, num_slots: int, ring_state: State
    ) -> None:
        self._held = range(*ring_state["rows"])
        self._openings = ring_state["openings"]
        self._num_slots = num_slots
        self._stacks = np.zeros((num_lanes, stack_size, *spec.frame_shape), spec.frame_dtype)

    def read(self, rows: range, read_into: ReadInto) -> Iterator[Step]:
        """Those of a segment's `rows` that the ring still held. They share one array of stacks."""
        stacks = self._stacks
        records = np.zeros((len(rows), len(stacks)), record_layout(stacks.shape[1]))
        frames = stacks[:, -1].copy()
        read_into(records)
        for number, row in zip(rows, records, strict=True):
            read_into(frames)
            if number in self._held:
                first = row["is_first"]
                stacks[first, :-1] = self._openings[row["stack"][first, :-1] - self._num_slots]
                stacks[:, -1] = frames
                unstored = np.zeros(len(row), int)
                fields = {name: row[name] for name in STEP_FIELDS}
                yield Step(stacks, episode_step=unstored, frame_digest=unstored, **fields)
