import math

import numpy as np
import pytest
from scipy import stats

from dopamine_memento.reports import statistics
from dopamine_memento.reports.statistics import Trend


def test_intervals():
    assert statistics.mean([1, 2, 3]) == pytest.approx((2, 2 - 2.4841, 2 + 2.4841), abs=1e-4)
    assert statistics.mean([5]).show() == "5.00"
    these, those = [1, 5, 9, 2], [0, 1, 1]
    welch = stats.ttest_ind(these, those, equal_var=False).confidence_interval()
    assert statistics.difference(these, those)[1:] == pytest.approx(tuple(welch))
    assert statistics.difference([8, 8], [4, 4]) == (4, 4, 4)


def test_improvement_over_negative_and_zero_baselines():
    scores, baselines = np.array([15, -10, 0, 3, -3]), np.array([10, -20, 0, 0, 0])
    assert statistics.improvement(scores, baselines).tolist() == [50, 50, 0, math.inf, -math.inf]


NOISE = np.random.default_rng(0).normal(size=60)
RISE = np.arange(60.0)


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (np.minimum(RISE, 30) + NOISE, Trend.STALLED),
        (np.zeros(20), Trend.STALLED),
        (RISE + NOISE, Trend.IMPROVING),
        (RISE + 6_600, Trend.IMPROVING),
        ([0, 2, 5, 8, 10, 10, 10, 10, 10, 9, 4, 3.5], Trend.UNCLEAR),
        (RISE - 20_000, Trend.IMPROVING),
        (np.where(RISE % 2, RISE, np.nan), Trend.IMPROVING),
        (30 - abs(RISE - 30), Trend.DECLINING),
        ([1, 1, 1], Trend.UNCLEAR),
        ([0, 1, 2, 3, 9, 2, 8, 4], Trend.UNCLEAR),
        (np.full(30, np.nan), Trend.UNCLEAR),
    ],
)
def test_a_run_has_stalled_only_when_its_end_is_flat(curve, expected):
    assert statistics.trend(curve) is expected
