"""Simulates each interval of the reports where the truth is known, and counts its misses.

`python -m tests.false_claims` prints the rates that docs/reports.md gives.
"""

import functools
import itertools
import math

import numpy as np
from scipy import signal, stats

from dopamine_memento.reports import statistics
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.statistics import Trend

# Each draws scores, and has the mean that follows it.
SCORES = {
    "normal": (lambda rng, n: rng.normal(100, 20, n), 100),
    "skewed": (lambda rng, n: rng.lognormal(0, 1, n), math.exp(0.5)),
    "two peaks": (lambda rng, n: rng.normal(20, 2, n) + 80 * (rng.random(n) < 0.5), 60),
    "near zero": (lambda rng, n: rng.normal(0.2, 1, n), 0.2),
    "negative": (lambda rng, n: rng.normal(-18, 2, n), -18),
    "rare": (lambda rng, n: 100.0 * (rng.random(n) < 0.05), 5),
}


def miss_rate(estimate, truth, trials):
    """The share of trials that give an interval without `truth` in it."""
    rng = np.random.default_rng(0)
    estimates = [estimate(rng) for _ in range(trials)]
    return np.mean([e.low > truth or e.high < truth for e in estimates])


def variants(summary, shape, games, seeds, paired, trials, factor=1):
    """One variant's scores are distributed as the other's, times `factor`."""
    draw, mean = SCORES[shape]

    def estimate(rng):
        ours, theirs = ({g: draw(rng, count) for g in range(games)} for count in seeds)
        ours = {game: factor * scores for game, scores in ours.items()}
        return getattr(Comparison("", ours, theirs, paired), summary)()

    truth = 100 * (factor - 1) * np.sign(mean)
    if summary == "share_improved":
        ties = np.sum(stats.binom.pmf(range(seeds[0] + 1), seeds[0], 0.05) ** 2)
        truth = 50 * (1 - ties * (shape == "rare"))
    return miss_rate(estimate, truth, trials)


def summary_of_scores(summary, shape, count, trials):
    """Of episodes' returns, or of normalised scores."""
    draw, mean = SCORES[shape]
    summarise = getattr(statistics, summary)
    population = draw(np.random.default_rng(1), 400_000)
    truth = mean if summary == "mean" else summarise(population).value
    return miss_rate(lambda rng: summarise(draw(rng, count)), truth, trials)


def difference(shape, count, trials):
    draw, _ = SCORES[shape]
    return miss_rate(
        lambda rng: statistics.difference(draw(rng, count), draw(rng, count)), 0, trials
    )


def trends(length, correlation, trials, rise=0.0):
    """The share of each verdict on a level of 100 with noise of 5, whose last third rises so."""
    noise = np.random.default_rng(0).normal(0, 5, (trials, 500 + length))
    noise = signal.lfilter([math.sqrt(1 - correlation**2)], [1, -correlation], noise)[:, 500:]
    line = 100 + rise * np.arange(1 - length, 1) / (max(length // 3, 4) - 1)
    verdicts = [statistics.trend(line + curve) for curve in noise]
    return {trend: verdicts.count(trend) / trials for trend in Trend}


def false_trend(length, correlation, trials):
    shares = trends(length, correlation, trials)
    return shares[Trend.IMPROVING] + shares[Trend.DECLINING]


def false_stall(length, correlation, trials):
    """The curve rises by a little more than the tenth of its level that counts as flat."""
    return trends(length, correlation, trials, rise=12)[Trend.STALLED]


def main(trials=1000):
    def worst(title, rate, *axes):
        rates = {case: rate(*case, trials) for case in itertools.product(*axes)}
        case = max(rates, key=rates.get)
        print(f"{title}: mean {np.mean([*rates.values()]):.1%}, worst {rates[case]:.1%} {case}")

    even, both = [(2, 2), (3, 3), (5, 5)], [False, True]
    worst("One game", variants, ["median"], SCORES, [1], [*even, (10, 10)], both)
    worst("Unequal seeds", variants, ["median"], SCORES, [1, 20], [(3, 10), (10, 3)], [False])
    gain = functools.partial(variants, factor=1.5)
    worst("A true gain", gain, ["median"], SCORES, [1, 20], even[1:], [False])
    worst("Few games", variants, ["median"], SCORES, [2, 5], even[1:], both)
    for summary in ("median", "interquartile_mean", "share_improved"):
        worst(f"Many games, {summary}", variants, [summary], SCORES, [6, 60], even[::2], [False])
    for summary in ("mean", "median", "interquartile_mean"):
        worst(f"Scores, {summary}", summary_of_scores, [summary], SCORES, [6, 20, 30, 100, 300])
    worst("Difference", difference, SCORES, [20, 30, 100])
    for rate in (false_trend, false_stall):
        worst(rate.__name__, rate, [8, 12, 30, 60, 200], [0, 0.5, 0.8, 0.9, 0.97])


if __name__ == "__main__":
    main()
