import math

import numpy as np
import pytest
from scipy import stats

from dopamine_memento.reports import statistics
from dopamine_memento.reports.statistics import Trend


def test_few_or_equal_episodes_give_no_interval():
    assert statistics.mean([1, 2, 3]).show() == "2.00"
    assert statistics.mean([0.1] * 100).show() == "0.10"
    assert statistics.difference([8] * 50, [4] * 50).show() == "4.00"
    assert statistics.difference([1, 5, 9, 2], [0, 1, 2]).show() == "3.25"


def test_intervals_approach_the_textbooks():
    these, those = np.random.default_rng(0).normal([[3], [1]], [[1], [2]], (2, 20_000))
    student = stats.ttest_1samp(these, 0).confidence_interval()
    welch = stats.ttest_ind(these, those, equal_var=False).confidence_interval()
    assert statistics.mean(these)[1:] == pytest.approx(tuple(student), abs=1e-3)
    assert statistics.difference(these, those)[1:] == pytest.approx(tuple(welch), abs=1e-3)
    exact = stats.quantile_test(these[:17]).confidence_interval()
    assert statistics.median(these[:17])[1:] == tuple(exact)


def test_each_end_of_one_games_interval_is_where_a_paired_t_test_rejects():
    scores, baselines = np.array([-8, -11, -7, -12.0]), np.array([-20, -19, -17, -21.0])
    value, *ends = statistics.median_improvement([scores], [baselines], paired=True)
    assert ends[0] < value < ends[1]
    for percent in ends:
        claimed = baselines + percent / 100 * abs(baselines)
        assert stats.ttest_rel(scores, claimed).pvalue == pytest.approx(0.05)


def test_a_baseline_that_may_be_zero_leaves_the_improvement_unbounded():
    baseline = [[0.1, -0.2, 0.3, 0]]
    sure = statistics.median_improvement([[9, 10, 11, 10]], baseline, paired=False)
    unsure = statistics.median_improvement([[1, -1, 2, 0]], baseline, paired=False)
    assert 1000 < sure.low < sure.value < sure.high == math.inf
    assert unsure[1:] == (-math.inf, math.inf)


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
