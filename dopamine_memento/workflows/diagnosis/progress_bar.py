"""One bar for runs that train elsewhere. It follows their logs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from tqdm.auto import tqdm

from dopamine_memento.messages import UserError
from dopamine_memento.store.log_reading import read_metrics
from dopamine_memento.store.run_directory import RunDirectory

_REFRESH_SECONDS = 1


def _steps_of(run: RunDirectory) -> int:
    with contextlib.suppress(UserError, OSError, IndexError):
        return read_metrics(run)[-1]["agent_steps"]
    return 0


@contextlib.contextmanager
def following(runs: Callable[[], Sequence[RunDirectory]], total_steps: int) -> Iterator[tqdm]:
    def done() -> int:
        return min(sum(map(_steps_of, runs())), bar.total)

    def follow() -> None:
        while not (bar.disable or stop.wait(_REFRESH_SECONDS)):
            bar.update(done() - bar.n)

    stop = threading.Event()
    options = {"unit": " steps", "unit_scale": True, "smoothing": 0, "leave": False}
    begun = min(sum(map(_steps_of, runs())), total_steps)
    with tqdm(total=total_steps, initial=begun, disable=None, **options) as bar:
        (thread := threading.Thread(target=follow, daemon=True)).start()
        try:
            yield bar
        finally:
            stop.set()
            thread.join()
