"""One variant against another, over games and seeds."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from dopamine_memento.reports import statistics
from dopamine_memento.reports.findings import compares_across_starts
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.statistics import Estimate
from dopamine_memento.reports.study import Study

# Of an experiment's fresh episodes: whose, over whose, and how to say it.
_CONTROLS = (
    ("memento", "frozen_parent", "{} over its frozen parent, from the same start"),
    ("memento", "continued_parent", "{} over its continued parent, from the same start"),
    ("relay", "continued_parent_own_start", "Relay to {} over the continued parent, whole games"),
)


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

    @property
    def games(self) -> list[str]:
        return sorted(self.scores.keys() & self.baselines.keys())

    @functools.cached_property
    def _improvements(self) -> np.ndarray:
        """[1 + draws, games]. The bootstrap is stratified: it redraws seeds within each game."""
        rng, columns = np.random.default_rng(0), []
        for game in self.games:
            scores, baselines = np.array(self.scores[game]), np.array(self.baselines[game])
            ours = statistics.resample_seeds(len(scores), rng)
            theirs = ours if self.paired else statistics.resample_seeds(len(baselines), rng)
            columns.append(statistics.improvement(scores[ours].mean(1), baselines[theirs].mean(1)))
        return np.column_stack(columns)

    def _estimate(self, statistic: np.ndarray) -> Estimate:
        # With a single seed anywhere, an interval would leave out that game's uncertainty.
        seeds = min(
            len(side[game]) for side in (self.scores, self.baselines) for game in self.games
        )
        return statistics.bootstrap_estimate(statistic, has_interval=seeds > 1)

    def median(self) -> Estimate:
        with np.errstate(invalid="ignore"):
            return self._estimate(np.median(self._improvements, axis=1))

    def interquartile_mean(self) -> Estimate:
        return self._estimate(statistics.interquartile_mean(self._improvements))

    def share_improved(self) -> Estimate:
        """In percent of the games. A tie is no improvement."""
        return self._estimate(100 * (self._improvements > 0).mean(axis=1))

    def by_game(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "game": self.games,
                "seeds": [len(self.scores[game]) for game in self.games],
                "score": [np.mean(self.scores[game]) for game in self.games],
                "baseline": [np.mean(self.baselines[game]) for game in self.games],
                "improvement_percent": self._improvements[0],
            }
        )


def _by_game(pairs: Iterable[tuple[str, float | None]]) -> dict[str, list[float]]:
    grouped = collections.defaultdict(list)
    for game, score in pairs:
        assert score is not None
        grouped[game].append(float(score))
    return dict(grouped)


def _scores(runs: Iterable[Run]) -> dict[str, list[float]]:
    return _by_game((run.game, run.judged_score) for run in runs)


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
            parents = _by_game((run.game, parent_score(run)) for run in runs)
            yield Comparison(
                f"{variant.label} over its parent{where}",
                _scores(runs),
                parents,
                True,
                runs,
                number,
            )
        elif variant not in study.baselines:
            baseline, runs = min(study.baselines, key=variant.distance), variant.scored_runs
            title = f"{variant.label} over {baseline.label}{where}"
            yield Comparison(
                title, _scores(runs), _scores(baseline.scored_runs), False, runs, number
            )


def _control_comparisons(study: Study) -> Iterator[Comparison]:
    stages = {
        stage.memento.directory.path: stage
        for experiment in study.experiments
        for stage in experiment.stages
    }
    for variant in study.variants:
        paths = [run.directory.path for run in variant.originals]
        own = [stages[path] for path in paths if path in stages]
        for ours, theirs, title in _CONTROLS:
            # Only the first stage's continued parent plays whole games.
            usable = [s for s in own if s.returns[ours] and (ours != "relay" or s.number == 1)]
            scores, baselines = (
                _by_game((s.memento.game, float(np.mean(s.returns[name] or []))) for s in usable)
                for name in (ours, theirs)
            )
            yield Comparison(title.format(variant.label), scores, baselines, paired=True)
