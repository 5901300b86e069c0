"""The vector environment: lanes in worker processes, over shared memory."""

import contextlib
import mmap
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from dopamine_memento import machine
from dopamine_memento.envs import shipping
from dopamine_memento.envs.lane import LaneSettings, Starts
from dopamine_memento.envs.worker import LaneGroup, step_layout
from dopamine_memento.interfaces import Episode, Snapshot, State, Step
from dopamine_memento.machine import child_environment
from dopamine_memento.messages import UserError, say

REPLY_TIMEOUT_SECONDS = 600
_WORKER_ENVIRONMENT = {
    # Workers are the parallelism; their libraries need no threads of their own.
    "OPENCV_FOR_THREADS_NUM": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A user's environment module may import JAX, which must not claim the accelerator.
    "JAX_PLATFORMS": "cpu",
}


class _InProcess:
    """A lane group in this process, for `num_workers=0`."""

    def __init__(self, group: LaneGroup) -> None:
        self._group = group
        self._result: list[Any] = []

    def request(self, method: str, *arguments: Any) -> None:
        self._result = getattr(self._group, method)(*arguments)

    def result(self) -> list[Any]:
        return self._result


class _Worker:
    """A lane group in a new interpreter.

    Unlike `multiprocessing`, this neither forks JAX's threads nor imports the user's main module.
    """

    def __init__(self, memory_descriptor: int, timeout_seconds: float) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(timeout_seconds)
        self._replies = self._socket.makefile("rb")
        descriptors = (theirs.fileno(), memory_descriptor)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", LaneGroup.__module__, str(os.getpid())]
                + [str(descriptor) for descriptor in descriptors],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env=child_environment(**_WORKER_ENVIRONMENT),
                start_new_session=True,  # Ctrl-C is for the parent, which saves before it stops.
            )

    def send(self, message: Any) -> None:
        with self._watch():
            self._socket.sendall(pickle.dumps(message))

    def request(self, method: str, *arguments: Any) -> None:
        self.send((method, arguments))

    def result(self) -> list[Any]:
        with self._watch():
            reply = pickle.load(self._replies)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        self._socket.close()

    @contextlib.contextmanager
    def _watch(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError, TimeoutError, pickle.UnpicklingError) as error:
            silent = "gave no answer within Runner.worker_timeout_seconds"
            fate = silent if isinstance(error, TimeoutError) else "died"
            raise UserError(f"An environment worker {fate}. Run again to resume.") from error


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
    ) -> None:
        self.num_lanes = num_lanes
        self.starts: Starts | None = None  # If they have changed since the restart.
        if num_workers is None:
            num_workers = machine.workers_for(machine.usable_cores())
        num_workers = min(num_lanes, num_workers)
        layout = step_layout(settings, num_lanes)
        self._groups: list[_InProcess | _Worker] = []
        # The file has no name, so nothing is left behind however the processes end.
        with contextlib.ExitStack() as cleanup, tempfile.TemporaryFile() as file:
            file.truncate(layout.itemsize)
            memory = mmap.mmap(file.fileno(), 0)
            self._shared = np.ndarray((), layout, memory)
            if num_workers == 0:
                group = LaneGroup(settings, range(num_lanes), num_lanes, memory)
                self._groups.append(_InProcess(group))
            else:
                is_built_in = settings.game.spec.suite in ("atari", "minatar", "procgen")
                runs_users_code = bool(settings.context_fn) or not is_built_in
                packed = shipping.pack(settings, with_bindings=runs_users_code)
                for lanes in np.array_split(np.arange(num_lanes), num_workers):
                    worker = _Worker(file.fileno(), timeout_seconds)
                    cleanup.callback(worker.close)
                    worker.send((packed, lanes.tolist(), num_lanes))
                    self._groups.append(worker)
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
        self._request("step", actions.tolist())

    def receive(self) -> tuple[Step, list[Episode]]:
        episodes = self._results()
        return self.current_step(), episodes

    def current_step(self) -> Step:
        status = self._shared["status"]
        fields = (status[name].copy() for name in Step._fields[1:])
        return Step(self._shared["stacks"].copy(), *fields)

    def screenshot(self, lane: int) -> np.ndarray | None:
        return self._call("screenshot", lane)[0]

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
