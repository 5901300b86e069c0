"""Chooses between two ways to the same result by timing them."""

import statistics

_STRETCH = 8  # Rounds of one way. The first is typical of neither, so most must not be first.
_TRIAL = 12 * _STRETCH
_PERIOD = 100 * _TRIAL


class Race:
    """The ways, False and True, take turns in a trial. The quicker goes on until the next one."""

    def __init__(self) -> None:
        self._round, self._way, self._began = 0, False, 0.0
        self._seconds: dict[bool, list[float]] = {False: [], True: []}

    def next_way(self, now: float) -> bool:
        """Call it once a round, with the time."""
        if 0 < self._round <= _TRIAL:
            self._seconds[self._way].append(now - self._began)
        if self._round < _TRIAL:
            self._way = bool(self._round // _STRETCH % 2)
        elif self._round == _TRIAL:
            # A median ignores the rounds that compile, save or evaluate.
            self._way = min(self._seconds, key=lambda way: statistics.median(self._seconds[way]))
            self._seconds = {False: [], True: []}
        self._round, self._began = (self._round + 1) % _PERIOD, now
        return self._way
