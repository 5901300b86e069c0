"""Turns Ctrl-C and SIGTERM into a request, so that a run can save before it stops."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a test for whether a signal has come. Ctrl-C after that interrupts at once.

    SIGTERM never does, since schedulers often send it both to a process and to its group.
    """
    # Not an `Event`: a second signal can enter the handler while the first holds the event's lock.
    requested = False

    def handle(number: int, frame: object) -> None:
        nonlocal requested
        if requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested = True

    # Python lets only the main thread handle signals.
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield lambda: requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
