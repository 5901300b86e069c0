"""What every measurement shares. Run as a module, it takes one of them."""

import importlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    """`limit` is in the same unit: the best that could be hoped for, or the stated target."""

    name: str
    value: float
    unit: str
    limit: float | None = None
    limited_by: str = ""
    error: str = ""  # Why there is no value.
    beside: str = ""  # The name of another part's row, whose value is the limit.

    @classmethod
    def failure(cls, name: str, cause: str) -> "Row":
        return cls(name, math.nan, "", error=cause)


class Part(NamedTuple):
    """Its process calls `measure(game, seconds, scratch, *arguments)`."""

    measure: Callable[..., Iterator[Row]]
    arguments: tuple[str, ...] = ()
    needs: str | None = None  # An optional package.
    allowance_seconds: float | None = None

    @property
    def name(self) -> str:
        return " ".join([self.measure.__name__, *self.arguments])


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


def _main(
    output: str, module: str, name: str, game: str, seconds: str, scratch: str, *arguments: str
) -> None:
    with open(output, "a", buffering=1) as rows:
        try:
            measure = getattr(importlib.import_module(module), name)
            for row in measure(game, float(seconds), Path(scratch), *arguments):
                print(json.dumps(row), file=rows)
        except Exception as error:
            sys.exit(f"{type(error).__name__}: {error}".splitlines()[0])


if __name__ == "__main__":
    _main(*sys.argv[1:])
