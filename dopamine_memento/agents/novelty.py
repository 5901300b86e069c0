"""How much an agent's frames repeat, which steers the entropy bonus."""

import numpy as np

from dopamine_memento.agents.averages import Averages
from dopamine_memento.interfaces import State, Step


class FrameNovelty:
    def __init__(self, num_lanes: int) -> None:
        self._seen: list[set[int]] = [set() for _ in range(num_lanes)]
        self._previous = np.zeros(num_lanes, np.uint32)
        self._averages = Averages()

    def observe(self, step: Step) -> None:
        for lane in np.flatnonzero(step.episode_step == 0):
            self._seen[lane].clear()
        for seen, digest in zip(self._seen, step.frame_digest.tolist(), strict=True):
            seen.add(digest)
        shares = np.array([len(seen) for seen in self._seen]) / (step.episode_step + 1)
        unchanged, self._previous = step.frame_digest == self._previous, step.frame_digest
        if (acted := ~step.is_first).any():
            self._averages.add({"distinct_frames": shares[acted], "no_op_rate": unchanged[acted]})

    def pop(self) -> dict[str, float]:
        """Means over the steps since the last call.

        `distinct_frames` is the share of an episode's frames so far that were new to it.
        """
        return self._averages.pop()

    def get_state(self) -> State:
        return {
            "digests": np.array([digest for seen in self._seen for digest in seen], np.uint32),
            "counts": [len(seen) for seen in self._seen],
            "previous": self._previous,
            "averages": self._averages.get_state(),
        }

    def set_state(self, state: State) -> None:
        by_lane = np.split(state["digests"], np.cumsum(state["counts"])[:-1])
        self._seen = [set(digests.tolist()) for digests in by_lane]
        self._previous = state["previous"]
        self._averages.set_state(state["averages"])
