"""A group of lanes, and the process that serves such groups. Run as a module by `hosts.py`."""

import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from io import BufferedIOBase
from typing import Any

import numpy as np

from dopamine_memento.envs import shipping
from dopamine_memento.envs.lane import Lane, LaneSettings, Starts
from dopamine_memento.interfaces import IDLE, STEP_DTYPE, Episode, Snapshot, State
from dopamine_memento.messages import UserError


def step_layout(settings: LaneSettings, num_lanes: int) -> np.dtype:
    """How one step of all lanes lies in shared memory."""
    spec = settings.game.spec
    stacks_shape = (num_lanes, settings.stack_size, *spec.frame_shape)
    fields = [("stacks", spec.frame_dtype, stacks_shape), ("status", STEP_DTYPE, (num_lanes,))]
    return np.dtype(fields, align=True)


class LaneGroup:
    """Some lanes of a vector. Each method returns a list, which the pool joins in lane order."""

    def __init__(
        self, settings: LaneSettings, indices: Sequence[int], num_lanes: int, memory: mmap.mmap
    ) -> None:
        shared = np.ndarray((), step_layout(settings, num_lanes), memory)
        self._batch = settings.open_batch(indices)
        self._lanes = [
            Lane(i, settings, shared["stacks"][i], shared["status"][i : i + 1], self._batch)
            for i in indices
        ]

    def restart(self, seed: Sequence[int], start_states: Sequence[Snapshot]) -> list[None]:
        for lane in self._lanes:
            lane.restart(seed, start_states)
        return []

    def set_starts(self, starts: Starts) -> list[None]:
        for lane in self._lanes:
            lane.set_starts(starts)
        return []

    def keep_late_states(self, period: int) -> list[None]:
        for lane in self._lanes:
            lane.late_period = period
        return []

    def step(self, actions: Sequence[int]) -> list[Episode]:
        moving = [lane for lane in self._lanes if actions[lane.index] != IDLE]
        if self._batch:
            self._batch.advance({x.index: actions[x.index] for x in moving if x.takes_action})
        return [episode for lane in moving if (episode := lane.step(actions[lane.index]))]

    def screenshot(self, index: int) -> list[np.ndarray | None]:
        return [lane.screenshot() for lane in self._lanes if lane.index == index]

    def snapshot(self, index: int) -> list[Snapshot]:
        return [lane.snapshot(with_picture=False) for lane in self._lanes if lane.index == index]

    def get_state(self) -> list[State]:
        return [lane.get_state() for lane in self._lanes]

    def set_state(self, states: Sequence[State], fresh_noise: bool) -> list[bool]:
        return [lane.set_state(states[lane.index], fresh_noise) for lane in self._lanes]


def _exit_with_parent(parent_pid: int) -> None:
    # An idle worker notices its parent's end on the socket; this covers a busy or stuck one.
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)


def _reply(channel: BufferedIOBase, message: Any) -> None:
    pickle.dump(message, channel)
    channel.flush()


def _serve(channel: BufferedIOBase, memory_descriptor: int) -> None:
    groups: dict[int, LaneGroup] = {}
    while True:
        offset, method, arguments = pickle.load(channel)
        if method == "open":
            packed, indices, num_lanes = arguments
            memory = mmap.mmap(memory_descriptor, 0, offset=offset)
            groups[offset] = LaneGroup(shipping.unpack(packed), indices, num_lanes, memory)
            _reply(channel, [])
        else:
            _reply(channel, getattr(groups[offset], method)(*arguments))


def main() -> None:
    parent_pid, socket_descriptor, memory_descriptor = map(int, sys.argv[1:])
    # Schedulers signal every process of a job, and the parent needs its lanes in order to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    channel = socket.socket(fileno=socket_descriptor).makefile("rwb")
    try:
        _serve(channel, memory_descriptor)
    except (EOFError, ConnectionError):
        os._exit(0)
    except UserError as error:
        _reply(channel, UserError(str(error)))
    except Exception:
        _reply(channel, RuntimeError(f"An environment failed:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    main()
