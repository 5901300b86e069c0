"""From a diagnosis's returns to its causes. docs/reports.md has the method and its error rates."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError
from dopamine_memento.reports.statistics import TAIL

CONTROL = "continued"
PARENT = "parent"
# The cause that each of the library's forks tests. A user's fork is its own cause.
CAUSES = {
    CONTROL: "still_learning",
    "calm": "update_noise",
    "explore": "exploration",
    "refresh": "plasticity",
    "practice": "practice",
    "split": "interference",
}

# Borrowed variance makes the tests approximate. At this level, simulations stay within 5%.
_LEVEL = 0.02
# The parent is a single draw, whose tails no averaging thins. So the comparison with it has at
# most this many times the degrees of freedom of the fork's own replicates.
_PARENT_FREEDOM_RATIO = 2
# In the shared variance, no fork's counts for more than this many times the second largest.
_MAX_VARIANCE_RATIO = 2
# Differences below this share of the scores are rounding errors.
_ROUNDING = 1e-9
# A percentage misleads if the gain is more than this many times its baseline.
_MAX_RATIO = 20
_POWER = 0.8
_MAX_REPLICATES = 50


class _Noise(NamedTuple):
    """A variance in two parts: one that all the forks vouch for, and others that few values do."""

    shared: float
    shared_freedom: float
    own: tuple[tuple[float, float], ...] = ()  # Variances, with their degrees of freedom.
    max_freedom: float = math.inf

    def with_own(self, *parts: tuple[float, float]) -> "_Noise":
        return self._replace(own=self.own + parts)

    def times(self, factor: float) -> "_Noise":
        own = tuple((factor * variance, freedom) for variance, freedom in self.own)
        return _Noise(factor * self.shared, self.shared_freedom, own)

    def plus(self, other: "_Noise") -> "_Noise":
        return _Noise(self.shared + other.shared, self.shared_freedom, self.own + other.own)

    @property
    def error(self) -> float:
        return math.sqrt(self.shared + sum(variance for variance, _ in self.own))

    @property
    def freedom(self) -> float:
        """Satterthwaite's degrees of freedom."""
        parts = [(self.shared, self.shared_freedom), *self.own]
        most = min(self.shared_freedom, self.max_freedom)
        if not (total := self.error**2):
            return most
        return min(most, 1 / sum((v / total) ** 2 / df for v, df in parts))

    def margin(self, tail: float) -> float:
        return self.error * float(scipy.special.stdtrit(self.freedom, 1 - tail))


class _Scores(NamedTuple):
    """One fork's mean return in each replicate, and the variance of one of those."""

    returns: list[float]
    noise: _Noise

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def noise_of_mean(self) -> _Noise:
        return self.noise.times(1 / len(self.returns))


class _Gain(NamedTuple):
    score: float
    baseline: float
    noise: _Noise
    baseline_error: float
    # The part of its variance that more replicates would leave as it is.
    fixed_variance: float = 0

    @property
    def value(self) -> float:
        is_tie = math.isclose(self.score, self.baseline, rel_tol=_ROUNDING, abs_tol=_ROUNDING**2)
        return 0.0 if is_tie else self.score - self.baseline

    @property
    def is_exact(self) -> bool:
        """Whether no return differed from another, so that the data say nothing of the noise."""
        return self.noise.error <= _ROUNDING * max(abs(self.score), abs(self.baseline))

    def is_clear(self, tail: float) -> bool:
        return self.value > self.noise.margin(tail)

    def matters(self, min_gain: float) -> bool:
        return self.value > 0 and self.value >= min_gain * abs(self.baseline) * (1 - _ROUNDING)

    def as_record(self, tail: float) -> State:
        margin = 0.0 if self.is_exact else self.noise.margin(tail)
        has_percent = self.baseline > max(2 * self.baseline_error, abs(self.value) / _MAX_RATIO)
        return {
            "baseline": self.baseline,
            "gain": self.value,
            "gain_low": self.value - margin,
            "gain_high": self.value + margin,
            "gain_percent": 100 * self.value / self.baseline if has_percent else None,
        }


def judge(measured: State) -> State:
    """The content of `diagnosis.json`: what was measured, with the gains and causes added."""
    _check(measured)
    forks, min_gain = measured["forks"], measured["min_gain"]
    late = _scores({name: [r["late"] for r in fork["replicates"]] for name, fork in forks.items()})
    plain, averaged = (
        _scores({name: [[r[weights]] for r in f["replicates"]] for name, f in forks.items()})
        for weights in ("plain", "averaged")
    )
    # What the user already has is no gain.
    has_average = measured["parent"].get("averages", False)
    gains = {
        name: _over_parent(late[name], measured["parent"]["episodes"], late[CONTROL], forks)
        if fork["compared_with"] == PARENT
        else _over_fork(late[name], late[fork["compared_with"]])
        for name, fork in forks.items()
    }
    tail = _last_step(list(gains.values()))
    judged = {
        name: fork
        | {
            "returns": late[name].returns,
            "plain_returns": plain[name].returns,
            "averaged_returns": averaged[name].returns,
        }
        | _judge_fork(gains[name], len(fork["replicates"]), tail, min_gain)
        for name, fork in forks.items()
    }
    named = [fork for fork in judged.values() if fork["verdict"] == "named"]
    causes = [fork["cause"] for fork in sorted(named, key=lambda fork: -fork["gain"])]
    return measured | {
        "forks": judged,
        "causes": list(dict.fromkeys(causes)),
        "confidence": 1 - 2 * tail,
        "averaging": _judge_averaging(list(judged.values()), math.inf if has_average else min_gain),
        "best": _judge_best(measured["best"], (averaged if has_average else plain)[CONTROL]),
    }


def _check(measured: State) -> None:
    forks = measured["forks"]
    if CONTROL not in forks:
        raise UserError(f"A diagnosis needs the fork '{CONTROL}'.")
    played = {"the parent": [measured["parent"]["episodes"]]}
    played["the best agent"] = [measured["best"]["episodes"]]
    for name, fork in forks.items():
        if fork["compared_with"] not in {PARENT, *forks} - {name}:
            raise UserError(f"The fork {name} has no {fork['compared_with']} to be compared with.")
        if len(fork["replicates"]) < 2:
            raise UserError(f"The fork {name} needs at least 2 replicates.")
        played[f"the fork {name}"] = [
            episodes
            for replicate in fork["replicates"]
            for episodes in (
                *(replicate["late"] or [[]]),
                replicate["plain"],
                replicate["averaged"],
            )
        ]
    for whose, sets in played.items():
        if not all(len(episodes) and math.isfinite(sum(episodes)) for episodes in sets):
            raise UserError(f"There is no verdict: returns of {whose} are missing or not finite.")


def _variance(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    mean = math.fsum(values) / len(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def _episode_noise(episodes: Sequence[float]) -> float:
    """The variance that the choice of episodes gives their mean."""
    return _variance(episodes) / len(episodes)


def _scores(played: Mapping[str, list[list[list[float]]]]) -> dict[str, _Scores]:
    """From returns by fork, replicate, checkpoint and episode.

    A few replicates often agree by chance, so no fork is taken to be quieter than forks are on the
    whole, nor than its episodes allow. What it has beyond that rests on its own replicates alone.
    """
    returns = {
        name: [_mean([_mean(episodes) for episodes in sets]) for sets in replicates]
        for name, replicates in played.items()
    }
    variances = {name: _variance(values) for name, values in returns.items()}
    freedoms = {name: len(values) - 1 for name, values in returns.items()}
    cap = _MAX_VARIANCE_RATIO * sorted(variances.values())[-2:][0]
    freedom = sum(freedoms.values())
    pooled = sum(min(variances[name], cap) * freedoms[name] for name in played) / freedom
    scores = {}
    for name, replicates in played.items():
        floor = _mean([sum(map(_episode_noise, sets)) / len(sets) ** 2 for sets in replicates])
        shared = max(pooled, floor)
        excess = max(0, variances[name] - shared), freedoms[name]
        scores[name] = _Scores(returns[name], _Noise(shared, freedom, (excess,)))
    return scores


def _over_fork(ours: _Scores, theirs: _Scores) -> _Gain:
    noise = ours.noise_of_mean.plus(theirs.noise_of_mean)
    return _Gain(ours.mean, theirs.mean, noise, theirs.noise_of_mean.error)


def _over_parent(ours: _Scores, episodes: list[float], control: _Scores, forks: State) -> _Gain:
    """The parent is one checkpoint, and so as far from its level as one of the control's is.

    That is a replicate's noise, which holds any slow drift, and the wobble within a replicate.
    """
    late = [replicate["late"] for replicate in forks[CONTROL]["replicates"]]
    of_parent = [(_episode_noise(episodes), max(1, len(episodes) - 1)), _wobble(late)]
    slow, count = control.noise, len(ours.returns)
    # The control's variance appears twice, but is one estimate with one count of freedoms.
    noise = slow.times(1 + 1 / count) if ours is control else slow.plus(ours.noise_of_mean)
    noise = noise.with_own(*of_parent)._replace(max_freedom=_PARENT_FREEDOM_RATIO * (count - 1))
    fixed = slow.error**2 + sum(variance for variance, _ in of_parent)
    return _Gain(ours.mean, _mean(episodes), noise, math.sqrt(fixed), fixed)


def _wobble(late: list[list[list[float]]]) -> tuple[float, float]:
    """The variance of a checkpoint's true score about its replicate's mean, with its freedoms."""
    count = min(map(len, late))
    if count < 2:
        return 0.0, 1
    means = np.array([[_mean(episodes) for episodes in sets[-count:]] for sets in late])
    # A rise that all replicates share is learning, and no wobble.
    residuals = means - means.mean(axis=0) - means.mean(axis=1, keepdims=True) + means.mean()
    freedom = (len(late) - 1) * (count - 1)
    seen = float(np.sum(residuals**2)) / freedom
    true = seen - _mean([_episode_noise(episodes) for sets in late for episodes in sets[-count:]])
    if true <= 0:
        return 0.0, 1
    return true * (1 - 1 / count), freedom * (true / seen) ** 2


def _last_step(gains: Sequence[_Gain]) -> float:
    """The tail probability at which Holm's steps stop.

    Exactly the gains that passed are clear at it, so intervals of that width match the verdict.
    """
    left = len(gains)
    while True:
        tail = _LEVEL / max(1, left)
        unclear = sum(not gain.is_clear(tail) for gain in gains)
        if unclear == left:
            return tail
        left = unclear


def _judge_fork(gain: _Gain, replicates: int, tail: float, min_gain: float) -> State:
    row, least = gain.as_record(tail), min_gain * abs(gain.baseline)
    if gain.is_clear(tail):
        verdict = "named" if gain.matters(min_gain) else "too_small"
    elif row["gain_high"] < 0:
        verdict = "worse"
    else:
        verdict = "open" if gain.is_exact or row["gain_high"] > least else "ruled_out"
    is_promising = verdict == "open" and gain.matters(min_gain)
    return row | {
        "verdict": verdict,
        "least_gain": least,
        "largest_gain_allowed": None if verdict == "named" or gain.is_exact else row["gain_high"],
        "replicates_needed": _replicates_needed(gain, replicates, tail) if is_promising else None,
    }


def _replicates_needed(gain: _Gain, replicates: int, tail: float) -> int | None:
    """To name a gain of the size seen four times in five, if the noise is as it seems."""
    for count in range(replicates + 1, _MAX_REPLICATES + 1):
        shrinking = max(0, gain.noise.error**2 - gain.fixed_variance) * replicates / count
        freedom = gain.noise.freedom * (count - 1) / (replicates - 1)
        errors = scipy.special.stdtrit(freedom, 1 - tail) + scipy.special.stdtrit(freedom, _POWER)
        if gain.value >= errors * math.sqrt(gain.fixed_variance + shrinking):
            return count
    return None


def _judge_averaging(forks: Sequence[State], min_gain: float) -> State:
    """Each replicate of each fork has both kinds of weights, so the test is a paired one."""
    plain = [value for fork in forks for value in fork["plain_returns"]]
    averaged = [value for fork in forks for value in fork["averaged_returns"]]
    changes = [after - before for before, after in zip(plain, averaged, strict=True)]
    noise = _Noise(_episode_noise(changes), len(changes) - 1)
    gain = _Gain(_mean(averaged), _mean(plain), noise, math.sqrt(_episode_noise(plain)))
    helped = gain.is_clear(TAIL) and gain.matters(min_gain)
    return gain.as_record(TAIL) | {"helped": helped}


def _judge_best(best: State, control: _Scores) -> State:
    """Its episodes are fresh ones, as those by which it was chosen flatter it."""
    episodes, noise = best["episodes"], control.noise_of_mean
    fresh = _episode_noise(episodes), max(1, len(episodes) - 1)
    # Other forks cannot vouch for the control's spread, so the interval is at least Welch's.
    own = _episode_noise(control.returns), len(control.returns) - 1
    choices = noise.with_own(fresh), _Noise(0, noise.shared_freedom, (own, fresh))
    widest = max(choices, key=lambda choice: choice.margin(TAIL))
    gain = _Gain(_mean(episodes), control.mean, widest, noise.error)
    return best | {"mean": gain.score} | gain.as_record(TAIL)
