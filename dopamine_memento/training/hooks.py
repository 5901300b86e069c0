"""Code that follows a run as it trains, and may change it."""

from collections.abc import Sequence
from typing import Any

from dopamine_memento.interfaces import Episode, State


def part_of(number: int) -> str:
    """The part of a checkpoint that holds the state of one of `Runner.hooks`."""
    return f"hook_{number}"


class Hook:
    """Subclass it, and list the class in `Runner.hooks`. Each method gets the run's `Training`.

    Checkpoints save `state`: numbers, strings, arrays and snapshots, in dicts and lists.
    """

    state: Any = None

    def start(self, run: Any) -> None:
        """Before the first round, and again after each resume, with `state` restored."""

    def after_round(self, run: Any, episodes: Sequence[Episode]) -> None:
        """After each step of all lanes, with the episodes that it finished."""

    def after_iteration(self, run: Any, metrics: State) -> None:
        """Before the row of metrics is logged, so that the hook can add to it."""

    def close(self) -> None:
        """When training stops, for whatever reason."""
