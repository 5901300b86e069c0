"""What every measurement shares. Run as a module, it takes one from a pickled call."""

import json
import pickle
import sys
import time
from collections.abc import Callable, Iterator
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


def timed[T](work: Callable[..., T], *arguments: object, **options: object) -> tuple[T, float]:
    """What the call returns, and how many seconds it takes."""
    began = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - began


def game_binding(game: str) -> str:
    return f"create_atari_environment.game_name = {game!r}"


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as call, open(sys.argv[2], "a", buffering=1) as rows:
        try:
            for row in pickle.load(call)():
                print(json.dumps(row), file=rows)
        except Exception as error:
            sys.exit(f"{type(error).__name__}: {error}".splitlines()[0])
