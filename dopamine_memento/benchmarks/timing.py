"""What every measurement shares. Run as a module, it takes one group of them."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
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


def _main(module: str, name: str, game: str, seconds: str, scratch: str) -> None:
    measure = getattr(importlib.import_module(module), name)
    print(json.dumps(list(measure(game, float(seconds), Path(scratch)))))


if __name__ == "__main__":
    _main(*sys.argv[1:])
