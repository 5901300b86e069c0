"""The vector environment."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from dopamine_memento import machine
from dopamine_memento.envs.hosts import Hosts
from dopamine_memento.envs.lane import LaneSettings, Starts
from dopamine_memento.interfaces import Episode, Snapshot, State, Step
from dopamine_memento.messages import say

REPLY_TIMEOUT_SECONDS = 600


class EnvPool:
    """Many lanes of one game. Each has its own random stream, so `num_workers` changes no result.

    Sending and receiving are apart, so that learning can overlap emulation.
    """

    def __init__(
        self,
        settings: LaneSettings,
        num_lanes: int,
        num_workers: int | None,
        timeout_seconds: float = REPLY_TIMEOUT_SECONDS,
        beside: "EnvPool | None" = None,
    ) -> None:
        """A pool `beside` another borrows its workers, and moves only while that one rests."""
        self.num_lanes = num_lanes
        self.starts: Starts | None = None  # If they have changed since the restart.
        self._sent = 0
        if num_workers is None:
            num_workers = machine.workers_for(machine.usable_cores())
        self._hosts: Hosts = beside._hosts if beside else Hosts(num_workers, timeout_seconds)
        with contextlib.ExitStack() as cleanup:
            if not beside:
                cleanup.callback(self._hosts.close)
            self._shared, self._groups = self._hosts.open(settings, num_lanes)
            self._results()
            self._cleanup = cleanup.pop_all()

    def restart(self, seed: Sequence[int], start_states: Sequence[Snapshot] = ()) -> Step:
        """Begins anew. Each episode starts at a uniform draw from `start_states`, if any."""
        self.starts = None
        self._call("restart", seed, start_states)
        return self.current_step()

    def set_starts(self, starts: Starts) -> None:
        self.starts = starts
        self._call("set_starts", starts)

    def keep_late_states(self, period: int) -> None:
        """Has whole episodes report a state from between one and two periods before their end."""
        self._call("keep_late_states", period)

    def send(self, actions: np.ndarray) -> None:
        """It may be called again for lanes that were `IDLE`, before `receive`."""
        self._request("step", actions.tolist())
        self._sent += 1

    def receive(self, borrow: bool = False) -> tuple[Step, list[Episode]]:
        sent, self._sent = self._sent, 0
        episodes = [episode for _ in range(sent) for episode in self._results()]
        return self.current_step(borrow), sorted(episodes, key=lambda episode: episode.lane)

    def current_step(self, borrow: bool = False) -> Step:
        """A borrowed observation is not copied, so it changes when the lanes next move."""
        stacks, status = self._shared["stacks"], self._shared["status"]
        fields = (status[name].copy() for name in Step._fields[1:])
        return Step(stacks if borrow else stacks.copy(), *fields)

    def screenshot(self, lane: int) -> np.ndarray | None:
        return self._call("screenshot", lane)[0]

    def snapshot(self, lane: int) -> Snapshot:
        return self._call("snapshot", lane)[0]

    def get_state(self) -> State:
        return {"lanes": self._call("get_state"), "starts": self.starts}

    def set_state(self, state: State, fresh_noise: bool = False) -> None:
        """With `fresh_noise`, the episodes go on with the random streams of the last restart."""
        if state.get("starts"):
            self.set_starts(Starts(*state["starts"]))
        if lost := self._call("set_state", state["lanes"], fresh_noise).count(False):
            say(f"The emulator could not restore {lost} lanes; they begin new episodes.")

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, method: str, *arguments: Any) -> None:
        for group in self._groups:
            group.request(method, *arguments)

    def _results(self) -> list[Any]:
        return [item for group in self._groups for item in group.result()]

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        self._request(method, *arguments)
        return self._results()
