"""Estimates with their uncertainty."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
_BOOTSTRAP_DRAWS = 2000
# A curve is flat if its last third cannot be moving by more than this share of its scale,
_FLAT_SHARE = 0.1
# unless it is surely rising by more than this share of its range.
_RISING_SHARE = 0.02
_MIN_POINTS_IN_TAIL = 4


class Estimate(NamedTuple):
    """A value with its 95% interval, whose ends are NaN where the data give none."""

    value: float
    low: float
    high: float

    def show(self, signed: bool = False, unit: str = "") -> str:
        value, low, high = (format_number(x, signed) + unit for x in self)
        if math.isnan(self.value):
            return "n/a"
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


def format_number(value: float | None, signed: bool = False) -> str:
    if value is None or math.isnan(value):
        return "n/a"
    decimals = 0 if abs(value) >= 1000 else 1 if abs(value) >= 100 else 2
    return f"{value:{'+' if signed else ''}z,.{decimals}f}".replace("inf", "∞")


def _t_interval(value: float, error: float, freedom: float) -> Estimate:
    margin = error * stats.t.ppf((1 + CONFIDENCE) / 2, freedom) if error else 0.0
    return Estimate(value, value - margin, value + margin)


def mean(values: Sequence[float] | np.ndarray) -> Estimate:
    if len(values) < 2:
        return Estimate(float(np.mean(values)), math.nan, math.nan)
    error = math.sqrt(np.var(values, ddof=1) / len(values))
    return _t_interval(float(np.mean(values)), error, len(values) - 1)


def difference(these: Sequence[float], those: Sequence[float]) -> Estimate:
    """Of two means, with Welch's interval."""
    value = float(np.mean(these) - np.mean(those))
    counts = np.array([len(these), len(those)])
    if counts.min() < 2:
        return Estimate(value, math.nan, math.nan)
    variances = np.array([np.var(these, ddof=1), np.var(those, ddof=1)]) / counts
    total = float(variances.sum())
    freedom = total**2 / np.sum(variances**2 / (counts - 1)) if total else 1
    return _t_interval(value, math.sqrt(total), freedom)


def improvement(score: np.ndarray | float, baseline: np.ndarray | float) -> np.ndarray:
    """100 (M − B) / |B|. Over a zero baseline it is 0 for a tie, and otherwise signed infinity."""
    gain = np.asarray(score, float) - baseline
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(gain == 0, 0.0, 100 * gain / np.abs(baseline))


def interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return stats.trim_mean(values, 0.25, axis=axis)


def resample_seeds(count: int, rng: np.random.Generator) -> np.ndarray:
    """[1 + draws, count]: the seeds of one game as they are, then the bootstrap's draws of them."""
    return np.vstack([np.arange(count), rng.integers(count, size=(_BOOTSTRAP_DRAWS, count))])


def bootstrap_estimate(statistic: np.ndarray, has_interval: bool) -> Estimate:
    """From a statistic of each row of `resample_seeds`. Infinite values keep their rank."""
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    low, high = (
        np.quantile(statistic[1:], tails, method="nearest") if has_interval else (np.nan,) * 2
    )
    return Estimate(float(statistic[0]), float(low), float(high))


class Trend(enum.Enum):
    STALLED = "had stalled"
    IMPROVING = "was still improving"
    DECLINING = "was getting worse"
    UNCLEAR = "may still have been improving (its curve is too short or too noisy to tell)"


def trend(returns: Sequence[float] | np.ndarray) -> Trend:
    """Judges the end of a learning curve by a line through its last third. NaNs are gaps."""
    curve = np.asarray(returns, float)
    tail = curve[len(curve) - max(len(curve) // 3, _MIN_POINTS_IN_TAIL) :]
    positions = np.flatnonzero(np.isfinite(tail))
    if len(curve) < 2 * _MIN_POINTS_IN_TAIL or len(positions) < _MIN_POINTS_IN_TAIL:
        return Trend.UNCLEAR
    values = tail[positions]
    if np.ptp(values) == 0:
        return Trend.STALLED
    line = stats.linregress(positions / (len(tail) - 1), values)
    rise = _t_interval(line.slope, line.stderr, len(values) - 2)
    span = np.nanmax(curve) - np.nanmin(curve)
    if rise.low > _RISING_SHARE * span:
        return Trend.IMPROVING
    # What the agent has gained, or a positive level that it holds; never the depth of a negative.
    tolerance = _FLAT_SHARE * max(span, values.mean())
    if -tolerance <= rise.low and rise.high <= tolerance:
        return Trend.STALLED
    return Trend.DECLINING if rise.high < 0 else Trend.UNCLEAR
