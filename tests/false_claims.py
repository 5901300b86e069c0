"""Simulates each interval of the reports where the truth is known, and counts its misses.

`python -m tests.false_claims` prints the rates that docs/reports.md gives.
"""

import collections
import functools
import itertools
import math

import numpy as np
from scipy import signal, stats

from dopamine_memento.reports import statistics
from dopamine_memento.reports.answer import clear_differences
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.played_scores import other_contexts
from dopamine_memento.reports.statistics import Trend
from dopamine_memento.reports.verdict import judge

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


def headline(shape, count, seeds, trials):
    """How often a report's first sentence calls any of `count` equal variants different."""
    rng, (draw, _), claims = np.random.default_rng(0), SCORES[shape], 0
    for _ in range(trials):
        baseline = {"game": draw(rng, seeds)}
        each = [Comparison("", {"game": draw(rng, seeds)}, baseline, False) for _ in range(count)]
        claims += bool(clear_differences(each, "{1}"))
    return claims / trials


def played_scores(shape, contexts, trials):
    """Copies that play as well as the agent. A context's returns share their starts' worth."""
    draw, _ = SCORES[shape]

    def estimate(rng):
        shape = (contexts + 2, contexts, 20)
        worth = rng.normal(0, 1, shape[1:])
        *after, control, before = worth + draw(rng, math.prod(shape)).reshape(shape)
        scores = {"after": after, "before": before, "control": control, "play_steps": 1}
        return other_contexts({"contexts": range(contexts), "scores": scores}).change

    return miss_rate(estimate, 0, trials)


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


# Each fork's cause, what it is compared with, and its gin lines.
FORKS = {
    "continued": ("still_learning", "parent", []),
    "calm": ("update_noise", "continued", ["Remedies.calm = True"]),
    "explore": ("exploration", "continued", ["Remedies.explore = True"]),
    "refresh": ("plasticity", "continued", ["Remedies.refresh = True"]),
    "practice": ("practice", "continued", ["Remedies.practice = True"]),
    "split": ("interference", "practice", ["Remedies.practice = True", "Remedies.split = True"]),
}


def measurement(replicates, parent, best):
    """What `judge` takes. `replicates` has each fork's; a fork of another name is a user's."""
    forks = {}
    for name, played in replicates.items():
        cause, other, gin = FORKS.get(name, (name, "continued", ["Runner.num_envs = 4"]))
        forks[name] = {"cause": cause, "compared_with": other, "gin": gin, "replicates": played}
    return {
        "game": "Asterix",
        "agent": "jax_dqn",
        "min_gain": 0.05,
        "frames": {
            "parent": 4000,
            "fork": 1000,
            "search": 1000 * sum(map(len, replicates.values())),
        },
        "parent": {"id": "parent", "steps": 4000, "episodes": parent},
        "forks": forks,
        "untested": {},
        "best": {"fork": "continued", "replicate": 0, "weights": "plain", "episodes": best},
    }


def _normal(rng, size):
    return rng.normal(size=size)


def _skewed(rng, size):
    return (rng.lognormal(0, 1, size) - math.exp(0.5)) / 2


def _collapses(rng, size):
    return -_skewed(rng, size)


def _two_peaks(rng, size):
    return rng.choice([-1.0, 1.0], size)


def diagnosis(
    rng, gains=None, spreads=None, draw=_normal, wobble=0.0, episode=1.0, replicates=3, forks=6
):
    """Replicates scatter by `spreads` about 10 plus `gains`, and checkpoints by `wobble` more.

    The parent is one more checkpoint of a replicate like those of `continued`. `episode` is the
    spread of returns, or a function that draws them. A `draw` may be given for each fork.
    """
    gains, spreads = gains or {}, spreads or {}

    def checkpoints(name, count):
        own = draw.get(name, _normal) if isinstance(draw, dict) else draw
        levels = 10 + spreads.get(name, 1) * own(rng, (count, 1))
        return levels + wobble * rng.normal(size=(count, 6))

    def play(levels, count):
        levels = np.asarray(levels)[..., None].repeat(count, axis=-1)
        return (episode(rng, levels) if callable(episode) else rng.normal(levels, episode)).tolist()

    played = {}
    for name in list(FORKS)[:forks]:
        levels = checkpoints(name, replicates) + gains.get(name, 0)
        sets = zip(play(levels[:, :4], 16), play(levels[:, 4:], 64), strict=True)
        played[name] = [{"late": late, "plain": p, "averaged": a} for late, (p, a) in sets]
    parent = play(checkpoints("continued", 1)[0, 0], 256)
    # Any gain counts, so that the floor on its size hides no false claim.
    return measurement(played, parent, play(10, 256)) | {"min_gain": 0}


_STILL = dict.fromkeys(FORKS, 0)
# In these, no fork but those with `gains` differs from what it is compared with.
NULLS = {
    "equal spreads": {},
    "calm quiet": {"spreads": {"calm": 0.2}},
    "continued quiet": {"spreads": {"continued": 0.2}},
    "continued wide": {"spreads": {"continued": 4}},
    "explore wide": {"spreads": {"explore": 4}},
    "practice wide": {"spreads": {"practice": 4}},
    "two wide": {"spreads": {"explore": 4, "split": 4}},
    "all unequal": {"spreads": {"calm": 0.3, "explore": 3, "practice": 2}},
    "skewed": {"draw": _skewed, "spreads": {"calm": 0.3}},
    "collapses": {"draw": _collapses, "spreads": {"calm": 0.3}},
    "two peaks": {"draw": _two_peaks, "episode": 0},
    "explore two-peaked": {"draw": {"explore": _two_peaks}},
    "wobble": {"spreads": _STILL, "wobble": 2},
    "wobble and drift": {"wobble": 2, "episode": 5},
    "rare returns": {
        "spreads": _STILL,
        "episode": lambda rng, x: 200.0 * (rng.random(x.shape) < 0.05),
    },
    "two replicates": {"replicates": 2},
    "two replicates, explore wide": {"replicates": 2, "spreads": {"explore": 4}},
    "six replicates, practice wide": {"replicates": 6, "spreads": {"practice": 4}},
    "four forks, explore wide": {"forks": 4, "spreads": {"explore": 4}},
    "four forks, continued wide": {"forks": 4, "spreads": {"continued": 4}},
    "six replicates, collapses": {"replicates": 6, "draw": _collapses},
    "beside true causes": {"gains": {"calm": 20, "refresh": 20}, "spreads": {"explore": 4}},
}
# Here a few replicates can look just as a real gain would, and the rate may exceed 5%.
LIMITS = {
    "far peaks": {"draw": {"explore": _two_peaks}, "spreads": {"explore": 10}},
    "far peaks, five replicates": {
        "draw": {"explore": _two_peaks},
        "spreads": {"explore": 10},
        "replicates": 5,
    },
    "two forks, two peaks": {"forks": 2, "draw": _two_peaks, "episode": 0},
    "two replicates, continued wide": {"replicates": 2, "spreads": {"continued": 4}},
}
EFFECTS = {
    **{f"calm gains {n}": {"gains": {"calm": n}} for n in (2, 3, 4, 6)},
    "calm gains 4, explore wide": {"gains": {"calm": 4, "explore": 15}, "spreads": {"explore": 10}},
    "calm gains 2, six replicates": {"gains": {"calm": 2}, "replicates": 6},
    **{f"all gain {n}": {"gains": dict.fromkeys(FORKS, n)} for n in (6, 8)},
}


def verdicts(case, trials):
    """How often a diagnosis makes each false claim, and how often it names the first true cause."""
    rng, gains = np.random.default_rng(0), case.get("gains", {})
    truth = {name: gains.get(name, 0) - gains.get(fork[1], 0) for name, fork in FORKS.items()}
    true = [FORKS[name][0] for name, gain in truth.items() if gain > 0]
    counts = collections.Counter()
    for _ in range(trials):
        record = judge(diagnosis(rng, **case))
        causes, best = set(record["causes"]), record["best"]
        bounds = {name: fork["largest_gain_allowed"] for name, fork in record["forks"].items()}
        outcomes = {
            "false cause": bool(causes - set(true)),
            "bound too low": any(b is not None and b < truth[n] for n, b in bounds.items()),
            "best missed": not best["gain_low"] <= -truth["continued"] <= best["gain_high"],
            "false averaging": record["averaging"]["helped"],
            "found": bool(causes & set(true[:1])),
        }
        counts.update({name: int(happened) for name, happened in outcomes.items()})
    return {name: count / trials for name, count in counts.items()}


def print_verdicts(trials=4000):
    for title, case in (NULLS | LIMITS | EFFECTS).items():
        print(f"{title}:", ", ".join(f"{k} {v:.1%}" for k, v in verdicts(case, trials).items()))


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
    worst("A report's first sentence", headline, SCORES, [2, 4], [3])
    worst("Score from other contexts", played_scores, SCORES, [2, 8])
    for rate in (false_trend, false_stall):
        worst(rate.__name__, rate, [8, 12, 30, 60, 200], [0, 0.5, 0.8, 0.9, 0.97])


if __name__ == "__main__":
    main()
    print_verdicts()
