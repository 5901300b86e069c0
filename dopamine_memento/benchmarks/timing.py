"""What every measurement shares."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    """`limit` is in the same unit: the best that could be hoped for, or the stated target."""

    name: str
    value: float
    unit: str
    limit: float | None = None
    limited_by: str = ""


def rate(work: Callable[[], float], seconds: float) -> float:
    """Calls `work`, which returns how much it did, once to warm up and then for `seconds`."""
    work()
    done, began = 0.0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        done += work()
    return done / elapsed


def duration(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
