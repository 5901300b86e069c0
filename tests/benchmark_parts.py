"""Stand-ins for a benchmark's parts, in a module that their processes import quickly."""

import os
import signal
import threading

from dopamine_memento.workflows.benchmark.timing import Row


def half_done(game, seconds, scratch, ending):
    yield Row(f"Before {ending}", 6.0, "steps/s", limited_by="the peer", beside="Peer")
    if ending == "error":
        raise RuntimeError("RESOURCE_EXHAUSTED: no room\nand more")
    if ending == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    yield Row("Peer", 2.0, "steps/s")


def stuck(game, seconds, scratch):
    yield threading.Event().wait()
