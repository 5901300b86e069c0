"""Reads a saved ring round by round, without holding its frames."""

from collections.abc import Iterator

import numpy as np

from dopamine_memento.interfaces import ReadInto, State, Step
from dopamine_memento.replay.ring import StepLayout


class StoredSteps:
    """Only an episode's first step has its whole stack; the others have their newest frame."""

    def __init__(
        self, layout: StepLayout, num_lanes: int, num_slots: int, ring_state: State
    ) -> None:
        spec, stack_size, self._layout = layout.spec, layout.stack_size, layout
        self._held = range(*ring_state["rows"])
        self._prefixes = ring_state["openings"]
        self._num_slots = num_slots
        self._stacks = np.zeros((num_lanes, stack_size, *spec.frame_shape), spec.frame_dtype)

    def read(self, rows: range, read_into: ReadInto) -> Iterator[Step]:
        """Those of a segment's `rows` that the ring still held. They share one array of stacks."""
        stacks = self._stacks
        records = np.zeros((len(rows), len(stacks)), self._layout.record)
        frames = stacks[:, -1].copy()
        read_into(records)
        for number, row in zip(rows, records, strict=True):
            read_into(frames)
            if number in self._held:
                first = row["is_first"]
                stacks[first, :-1] = self._prefixes[row["stack"][first, :-1] - self._num_slots]
                stacks[:, -1] = frames
                unstored = np.zeros(len(row), int)
                fields = {"context": row["score"]} | {x: row[x] for x in self._layout.step_fields}
                yield Step(stacks, episode_step=unstored, frame_digest=unstored, **fields)
