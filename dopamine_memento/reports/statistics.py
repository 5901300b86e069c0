"""Estimates, with intervals only where those hold. docs/reports.md has their measured errors."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # It loads its parts on first use, which spares training most of a second.

from dopamine_memento.reports.cells import Shown

CONFIDENCE = 0.95
TAIL = (1 - CONFIDENCE) / 2
# Fewer values than these show too little of a skewed or two-peaked distribution.
_MIN_VALUES_FOR_A_MEAN = 20
_MIN_SEEDS = 3
# The lowest and highest of fewer values miss their median more often than 5% of the time.
_MIN_VALUES_FOR_A_MEDIAN = 6
# A curve is flat if its last third cannot be moving by more than this share of its scale,
_FLAT_SHARE = 0.1
# unless it is surely rising by more than this share of its range.
_RISING_SHARE = 0.02
_MIN_POINTS_IN_TAIL = 4
# Between neighbouring iterations. Those whose log-likelihood is this near the best are plausible.
_CORRELATIONS = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99])
_PLAUSIBLE_LOG_LIKELIHOOD = 1.3

Values = Sequence[float] | np.ndarray


class Estimate(NamedTuple):
    """A value with its 95% interval, whose ends are NaN where the data give none."""

    value: float
    low: float = math.nan
    high: float = math.nan

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of 0, and otherwise 0."""
        return int(self.low > 0) - int(self.high < 0)

    def show(self, signed: bool = False, unit: str = "") -> Shown:
        value, low, high = (format_number(x, signed) + unit for x in self)
        text = f"{value} [{low}, {high}]" if self.has_interval else value
        text = "n/a" if math.isnan(self.value) else text
        return Shown(text, self.value, low=self.low, high=self.high)


def format_number(value: float | np.floating | None, signed: bool = False) -> Shown:
    if value is None or math.isnan(value):
        return Shown("n/a")
    value = float(value)
    decimals = 0 if abs(value) >= 1000 else 1 if abs(value) >= 100 else 2
    text = f"{value:{'+' if signed else ''}z,.{decimals}f}"
    return Shown(text.replace("inf", "∞"), value)


def _estimate(value: float, low: float, high: float) -> Estimate:
    """Values that happen to be equal do not make a result certain, so they give no interval."""
    if not low < high or math.isclose(low, high):
        return Estimate(float(value))
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))


def _margin(values: Values, extremes: Values) -> float:
    """How far towards `extremes` the true mean may lie from that of `values`.

    A sample understates a rare outcome's weight, so the t-interval is of the sample with those.
    """
    padded = np.append(values, extremes)
    error = padded.std(ddof=1) / math.sqrt(len(padded))
    return abs(padded.mean() - np.mean(values)) + error * scipy.stats.t.isf(TAIL, len(values) - 1)


def mean(values: Values) -> Estimate:
    value = float(np.mean(values))
    if len(values) < _MIN_VALUES_FOR_A_MEAN:
        return Estimate(value)
    below, above = (_margin(values, [extreme] * 2) for extreme in (min(values), max(values)))
    return _estimate(value, value - below, value + above)


def difference(these: Values, those: Values) -> Estimate:
    """Of two means. Their margins add in squares, and either may reach the other's extremes."""
    value = float(np.mean(these) - np.mean(those))
    if min(len(these), len(those)) < _MIN_VALUES_FOR_A_MEAN or np.ptp(these) == np.ptp(those) == 0:
        return Estimate(value)
    lowest, highest = [min(*these, *those)], [max(*these, *those)]
    below = math.hypot(_margin(these, lowest), _margin(those, highest))
    above = math.hypot(_margin(these, highest), _margin(those, lowest))
    return _estimate(value, value - below, value + above)


def median(values: Values, tail: float = TAIL) -> Estimate:
    """The interval is the sign test's: two of the values themselves, which may be infinite."""
    ordered = np.sort(values)
    with np.errstate(invalid="ignore"):
        value = float(np.median(ordered))
    if not (rank := int(scipy.stats.binom.ppf(tail, len(values), 0.5))):
        return Estimate(value)
    return _estimate(value, ordered[rank - 1], ordered[-rank])


def interquartile_mean(values: Values) -> Estimate:
    """Each end of the interval moves the middle half by the Dvoretzky-Kiefer-Wolfowitz bound."""
    ordered, cut = np.sort(values), len(values) // 4
    shift = math.ceil(math.sqrt(len(values) * -math.log(TAIL) / 2))

    def middle(offset: int) -> float:
        with np.errstate(invalid="ignore"):
            return float(ordered[cut + offset : len(values) - cut + offset].mean())

    if shift > cut:
        return Estimate(middle(0))
    return _estimate(middle(0), middle(-shift), middle(shift))


def percent_positive(values: np.ndarray) -> Estimate:
    """With Clopper and Pearson's exact interval."""
    test = scipy.stats.binomtest(int(np.sum(values > 0)), len(values))
    if len(values) < _MIN_VALUES_FOR_A_MEDIAN:
        return Estimate(100 * test.statistic)
    return _estimate(*100 * np.array([test.statistic, *test.proportion_ci(CONFIDENCE)]))


def improvement(score: np.ndarray | float, baseline: np.ndarray | float) -> np.ndarray:
    """100 (M − B) / |B|. Over a zero baseline it is 0 for a tie, and otherwise signed infinity."""
    gain = np.asarray(score, float) - baseline
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(gain == 0, 0.0, 100 * gain / np.abs(baseline))


def improvements(scores: Sequence[Values], baselines: Sequence[Values]) -> np.ndarray:
    """One for each game, which has a score and a baseline for each of its seeds."""
    ours, theirs = (np.array([np.mean(seeds) for seeds in side]) for side in (scores, baselines))
    return improvement(ours, theirs)


def over_games(
    summarise: Callable[[np.ndarray], Estimate],
    scores: Sequence[Values],
    baselines: Sequence[Values],
) -> Estimate:
    """A summary of the games' improvements, with an interval from as many seeds on each side.

    Of skewed scores, the mean of fewer seeds is usually the lower, which would pass for a loss.
    """
    games = list(zip(scores, baselines, strict=True))
    balanced = improvements([m[: len(b)] for m, b in games], [b[: len(m)] for m, b in games])
    return _estimate(summarise(improvements(scores, baselines)).value, *summarise(balanced)[1:])


def median_improvement(
    scores: Sequence[Values], baselines: Sequence[Values], paired: bool, tail: float = TAIL
) -> Estimate:
    """Of many games, the interval comes from their spread; of few, from each one's seeds."""
    estimate = over_games(functools.partial(median, tail=tail), scores, baselines)
    has_many_games = 0.5 ** len(scores) < tail  # Enough for the sign test.
    if has_many_games or min(map(len, [*scores, *baselines])) < _MIN_SEEDS:
        return estimate
    # If every game is within its own bounds, their median is within the medians of the bounds.
    games, tail = zip(scores, baselines, strict=True), tail / len(scores)
    lows, highs = zip(*(_fieller(m, b, paired, tail) for m, b in games), strict=True)
    return _estimate(estimate.value, median(lows).value, median(highs).value)


def _fieller(scores: Values, baselines: Values, paired: bool, tail: float) -> tuple[float, float]:
    """Fieller's bounds on one game's improvement: the ratios that a t-test does not reject."""
    counts = np.array([len(scores), len(baselines)])
    if paired:
        covariance = np.cov(scores, baselines) / counts[0]
    else:
        variances = np.array([np.var(scores, ddof=1), np.var(baselines, ddof=1)])
        # The side with fewer seeds may have missed outcomes that the other has seen.
        covariance = np.diag(np.where(counts < counts.max(), variances.max(), variances) / counts)
    to_gain = np.array([[1, -1], [0, 1]])
    gain, baseline = means = to_gain @ [np.mean(scores), np.mean(baselines)]
    noise = scipy.stats.t.isf(tail, counts.min() - 1) ** 2 * to_gain @ covariance @ to_gain.T
    if math.sqrt(abs(noise[0, 0])) <= 1e-6 * np.abs(means).max():
        return math.nan, math.nan
    # A ratio r of gain to baseline stands if a r² − 2 b r + c ≤ 0.
    (c, b), (_, a) = np.outer(means, means) - noise
    roots = 100 * np.roots([a, -2 * b, c]).real
    if a > 0:
        low, high = sorted(np.sign(baseline) * roots)
        return low, high
    # The baseline may be 0, so the improvement has a bound only if the gain is sure.
    if c <= 0:
        return -math.inf, math.inf
    least = np.abs(roots).min(initial=math.inf)
    return (least, math.inf) if gain > 0 else (-math.inf, -least)


class Trend(enum.Enum):
    STALLED = "had stalled"
    IMPROVING = "was still improving"
    DECLINING = "was getting worse"
    UNCLEAR = "may still have been improving (its curve is too short or too noisy to tell)"


def _rise(positions: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Bounds on a line's slope for each plausible correlation of AR(1) noise, likeliest first."""
    columns = np.column_stack([np.ones(len(values)), positions, values - values.mean()])
    rho, freedom = _CORRELATIONS[:, None, None], len(values) - 2
    # Prais and Winsten's transformation makes the noise independent.
    whitened = np.hstack([np.sqrt(1 - rho**2) * columns[:1], columns[1:] - rho * columns[:-1]])
    r = np.asarray(np.linalg.qr(whitened, mode="r"))
    slopes, residuals = r[:, 1, 2] / r[:, 1, 1], np.abs(r[:, 2, 2]) + np.finfo(float).tiny
    margins = scipy.stats.t.isf(TAIL, freedom) * residuals / math.sqrt(freedom) / np.abs(r[:, 1, 1])
    # The restricted likelihood, which allows for the line's having been fitted.
    likelihood = np.log(np.sqrt(1 - _CORRELATIONS**2) / np.abs(r[:, 0, 0] * r[:, 1, 1]))
    likelihood -= freedom * np.log(residuals)
    count = np.sum(likelihood >= likelihood.max() - _PLAUSIBLE_LOG_LIKELIHOOD)
    return np.column_stack([slopes - margins, slopes + margins])[np.argsort(-likelihood)[:count]]


def trend(returns: Values) -> Trend:
    """Judges the end of a learning curve by a line through its last third. NaNs are gaps."""
    curve = np.asarray(returns, float)
    tail = curve[len(curve) - max(len(curve) // 3, _MIN_POINTS_IN_TAIL) :]
    positions = np.flatnonzero(np.isfinite(tail))
    if len(curve) < 2 * _MIN_POINTS_IN_TAIL or len(positions) < _MIN_POINTS_IN_TAIL:
        return Trend.UNCLEAR
    values = tail[positions]
    if np.ptp(values) == 0:
        return Trend.STALLED
    bounds = _rise(positions / (len(tail) - 1), values)
    span = np.nanmax(curve) - np.nanmin(curve)
    if bounds.min() > _RISING_SHARE * span:
        return Trend.IMPROVING
    # What the agent has gained, or a positive level that it holds; never the depth of a negative.
    tolerance = _FLAT_SHARE * max(span, values.mean())
    low, high = bounds[0]
    if -tolerance <= low <= _RISING_SHARE * span and high <= tolerance:
        return Trend.STALLED
    return Trend.DECLINING if bounds.max() < 0 else Trend.UNCLEAR
