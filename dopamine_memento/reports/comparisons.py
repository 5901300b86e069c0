"""One variant against another, over games and seeds."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
import pandas as pd

from dopamine_memento.reports import statistics
from dopamine_memento.reports.findings import compares_across_starts, count, format_share
from dopamine_memento.reports.results import Run, Stage
from dopamine_memento.reports.statistics import Estimate
from dopamine_memento.reports.study import Study, Variant

CONTINUED_PARENT = "its continued parent"


@dataclasses.dataclass
class Comparison:
    """Scores by game, one a seed. `paired` means that the two lists of a game go together."""

    title: str
    scores: dict[str, list[float]]
    baselines: dict[str, list[float]]
    paired: bool
    # Those behind `scores`, where they are scores of runs and so have curves.
    runs: Sequence[Run] = ()
    variant_number: int = 0  # In the study, so that a variant keeps its colour.
    # The two sides, for sentences.
    label: str = ""
    over: str = ""

    @property
    def games(self) -> list[str]:
        return sorted(self.scores.keys() & self.baselines.keys())

    @property
    def _sides(self) -> tuple[list[list[float]], list[list[float]]]:
        return [self.scores[g] for g in self.games], [self.baselines[g] for g in self.games]

    def on(self, games: Sequence[str]) -> Self:
        scores, runs = {g: self.scores[g] for g in games}, [r for r in self.runs if r.game in games]
        return dataclasses.replace(self, scores=scores, runs=runs)

    def median(self, tail: float = statistics.TAIL) -> Estimate:
        return statistics.median_improvement(*self._sides, self.paired, tail)

    def median_curve(self) -> pd.DataFrame:
        """An iteration without an episode repeats the last return, so the games stay the same."""
        runs = [run for run in self.runs if run.game in self.games]
        metric = "eval_average_return" if runs[0].judged_on_evaluation else "train_average_return"
        returns = pd.concat([run.metrics[metric].ffill() for run in runs], axis=1).to_numpy()
        frames = pd.concat([run.frames_before + run.metrics["frames"] for run in runs], axis=1)
        games = np.array([run.game for run in runs])
        percent = [
            statistics.improvement(
                returns[:, games == game].mean(axis=1), float(np.mean(self.baselines[game]))
            )
            for game in self.games
        ]
        with np.errstate(invalid="ignore"):
            median = np.median(percent, axis=0)
        return pd.DataFrame(
            {"comparison": self.title, "frames": frames.mean(axis=1), "median_percent": median}
        )

    def interquartile_mean(self) -> Estimate:
        return statistics.over_games(statistics.interquartile_mean, *self._sides)

    def share_improved(self) -> Estimate:
        """In percent of the games. A tie is no improvement."""
        return statistics.over_games(statistics.percent_positive, *self._sides)

    def describe(self) -> str:
        percent, median = statistics.improvements(*self._sides), self.median()
        text = f"{self.title}: median {median.show(signed=True, unit='%')}, "
        text += f"better in {np.sum(percent > 0)} of {count(len(percent), 'game')}."
        if infinite := np.isinf(percent).sum():
            text += f" In {infinite} of them the baseline is 0, and the change infinite."
        return text + (" These seeds give no interval." if np.isnan(median.low) else "")

    def by_game(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "game": self.games,
                "seeds": [len(self.scores[game]) for game in self.games],
                "score": [np.mean(self.scores[game]) for game in self.games],
                "baseline": [np.mean(self.baselines[game]) for game in self.games],
                "improvement_percent": statistics.improvements(*self._sides),
            }
        )


def by_game(pairs: Iterable[tuple[str, float | None]]) -> dict[str, list[float]]:
    grouped = collections.defaultdict(list)
    for game, score in pairs:
        assert score is not None
        grouped[game].append(float(score))
    return dict(grouped)


def _scores(runs: Iterable[Run]) -> dict[str, list[float]]:
    return by_game((run.game, run.judged_score) for run in runs)


def compare(study: Study) -> list[Comparison]:
    """Every comparison that the study's runs allow."""
    found = [*_training_comparisons(study), *_control_comparisons(study)]
    return [comparison for comparison in found if comparison.games]


def _training_comparisons(study: Study) -> Iterator[Comparison]:
    def parent_score(run: Run) -> float | None:
        if run in study.forked_from:
            return study.forked_from[run].judged_score
        assert run.memento is not None
        return run.memento["parent_score"] if compares_across_starts(run) else None

    for number, variant in enumerate(study.variants):
        where = ", on evaluation levels" if variant.runs[0].judged_on_evaluation else ""
        if variant.role:
            runs = [run for run in variant.scored_runs if parent_score(run) is not None]
            name, baselines = "its parent", by_game((run.game, parent_score(run)) for run in runs)
        elif variant in study.baselines:
            continue
        else:
            baseline, runs = min(study.baselines, key=variant.distance), variant.scored_runs
            name, baselines = baseline.label, _scores(baseline.scored_runs)
        title, paired = f"{variant.label} over {name}{where}", bool(variant.role)
        yield Comparison(title, _scores(runs), baselines, paired, runs, number, variant.label, name)


def _scored_stages(study: Study) -> Iterator[tuple[Variant, list[Stage]]]:
    stages = {stage.memento: stage for result in study.experiments for stage in result.stages}
    for variant in study.variants:
        yield variant, [stages[run] for run in variant.originals if run in stages]


def _of_episodes(title: str, stages: Sequence[Stage], ours: str, theirs: str) -> Comparison:
    scores, baselines = (
        by_game((s.memento.game, float(np.mean(s.returns[name] or []))) for s in stages)
        for name in (ours, theirs)
    )
    return Comparison(title, scores, baselines, paired=True)


def _control_comparisons(study: Study) -> Iterator[Comparison]:
    for variant, stages in _scored_stages(study):
        controls = {"frozen_parent": "its frozen parent", "continued_parent": CONTINUED_PARENT}
        for control, over in controls.items():
            title = f"{variant.label} over {over}, from the same start"
            found = _of_episodes(title, stages, "memento", control)
            yield dataclasses.replace(found, label=variant.label, over=over)
        # Only the first stage's continued parent plays whole games. A seed whose relay never
        # handed over stays in beside those that did, as leaving it out would flatter the relay.
        shares = [(s, s.handed_over) for s in stages if s.number == 1 and s.handed_over is not None]
        games = {stage.memento.game for stage, share in shares if share}
        if relays := [(stage, share) for stage, share in shares if stage.memento.game in games]:
            title = (
                f"Relay to {variant.label} over the continued parent, whole games "
                f"({format_share(np.mean([share for _, share in relays]))} of them handed over)"
            )
            yield _of_episodes(title, [s for s, _ in relays], "relay", "continued_parent_own_start")


def describe_relays(study: Study) -> Iterator[str]:
    """Says which relays are no result in themselves."""
    for variant, stages in _scored_stages(study):
        shares = [stage.handed_over for stage in stages if stage.returns["relay"]]
        if never := shares.count(0):
            yield (
                f"The relay to {variant.label} never handed over in {never} of {len(shares)} runs. "
                "A game in which no run's relay did so is left out of the relay's comparison."
            )
        if unknown := shares.count(None):
            yield (
                f"In {unknown} of {len(shares)} runs it is unknown whether the relay to "
                f"{variant.label} handed over, so those are left out of its comparison. Run "
                "`experiment` on them again to count the hand-overs."
            )
