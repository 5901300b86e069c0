"""What runs measured of interference, and how their variants compare in it."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_memento.interfaces import State
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.findings import off_diagonal
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.study import Study, Variant

# The two ways in which a whole run is measured, with the words for each.
MEASURED = {"command": "measured after training", "probe": "at the last probe"}
_WITHOUT_EFFECT = ("Probes.period_iterations", "Interference.trace_points")


def newest(run: Run, kind: str) -> State | None:
    return run.interference if kind == "command" else run.last_probe


def method(run: Run, kind: str) -> Hashable:
    """Matrices compare only if this is equal: their contexts, loss, settings and moment."""
    measured = newest(run, kind) or {}
    function, settings = measured.get("context_function"), measured.get("settings", {})
    if kind == "probe":
        own = ("Probes.", f"{function}.")
        settings = {key: value for key, value in run.settings.items() if key.startswith(own)}
    return (
        tuple(measured["contexts"]),
        function,
        measured.get("source"),
        measured.get("scores", {}).get("play_steps"),
        run.manifest["agent"].replace("ppg", "ppo"),
        run.settings.get("JaxDQNAgent.loss_type"),
        frozenset(item for item in settings.items() if item[0] not in _WITHOUT_EFFECT),
        max(0, len(run.metrics) - 1 - measured["iteration"]),
    )


def are_alike(runs: Sequence[Run], kind: str) -> bool:
    return len({method(run, kind) for run in runs}) == 1


def others_change(runs: Sequence[Run], kind: str) -> dict[Run, float]:
    """The mean of each matrix off its diagonal, for runs of one game.

    Runs that were measured alike are judged on the entries that all of them have, so that an agent
    that comes further is not judged on other contexts.
    """
    groups: dict[Hashable, dict[Run, np.ndarray]] = collections.defaultdict(dict)
    for run in runs:
        if np.isfinite(entries := off_diagonal(newest(run, kind) or {})).any():
            groups[method(run, kind)][run] = entries
    changes: dict[Run, float] = {}
    for group in groups.values():
        if (shared := np.isfinite(np.array([*group.values()])).all(axis=0)).any():
            changes |= {run: float(entries[shared].mean()) for run, entries in group.items()}
    return changes


def measured_runs(variant: Variant, kind: str) -> dict[str, list[Run]]:
    """By game: the variant's finished seeds, less any that have trained on since."""
    games = collections.defaultdict(list)
    for run in variant.originals:
        is_current = kind == "probe" or not run.interference_is_stale
        if run.finished and not run.fork and is_current and newest(run, kind):
            games[run.game].append(run)
    return games


class Contrast(NamedTuple):
    """Its comparison's scores are the factors by which the other contexts' loss was multiplied."""

    kind: str
    comparison: Comparison
    games_left_out: int  # Their runs were not measured alike, or have no entry in common.


def contrasts(study: Study) -> Iterator[Contrast]:
    """Each variant against its baseline, as in score. All are judged on the same entries."""
    for kind in MEASURED:
        measured = {v: measured_runs(v, kind) for v in study.variants if not v.role}
        changes: dict[Run, float] = {}
        for game in study.games:
            changes |= others_change([r for v in measured.values() for r in v.get(game, ())], kind)
        for variant in (variant for variant in measured if variant not in study.baselines):
            baseline = min(study.baselines, key=variant.distance)
            ours, theirs = measured[variant], measured[baseline]
            games = ours.keys() & theirs.keys()
            alike = [game for game in games if are_alike(ours[game] + theirs[game], kind)]
            scores, baselines = (
                {g: x for g in alike if (x := [1 + changes[r] for r in side[g] if r in changes])}
                for side in (ours, theirs)
            )
            title, names = f"{variant.label} over {baseline.label}", (variant.label, baseline.label)
            found = Comparison(title, scores, baselines, False, (), 0, *names)
            if games:
                yield Contrast(kind, found, len(games) - len(found.games))
