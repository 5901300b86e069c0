"""What runs measured of interference, and how their variants compare in it."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_memento.interfaces import State
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.study import Study, Variant

# The two ways in which a whole run is measured, with the words for each.
MEASURED = {"command": "measured after training", "probe": "at the last probe"}


def newest(run: Run, kind: str) -> State | None:
    if kind == "command":
        return run.interference
    return run.probes[-1] if run.probes else None


def _method(run: Run, kind: str) -> object:
    """Matrices compare only if this is equal."""
    measured = newest(run, kind) or {}
    settings = measured.get("settings", {}) if kind == "command" else run.settings
    names = ("num_updates", "batch_size", "edges")
    own = "Interference" if kind == "command" else "Probes"
    chosen = [settings.get(f"{own}.{name}", "None") for name in names]
    return measured.get("source"), measured.get("context_function"), *chosen


def others_change(runs: Sequence[Run], kind: str) -> dict[Run, float]:
    """The mean of each matrix off its diagonal, for runs of one game.

    If they have the same contexts, it covers the entries that all have, so that an agent that comes
    further is not judged on other contexts.
    """
    matrices = {}
    for run in runs:
        if (measured := newest(run, kind)) and measured["contexts"]:
            matrix = np.array(measured["relative_change"], float)
            np.fill_diagonal(matrix, np.nan)
            if np.isfinite(matrix).any():
                matrices[run] = matrix
    if have_same_contexts(list(matrices), kind):
        shared = np.isfinite(np.array([*matrices.values()])).all(axis=0)
        return {run: float(m[shared].mean()) for run, m in matrices.items() if shared.any()}
    return {run: float(np.nanmean(matrix)) for run, matrix in matrices.items()}


def have_same_contexts(runs: Sequence[Run], kind: str) -> bool:
    return len({tuple((newest(run, kind) or {})["contexts"]) for run in runs}) == 1


def are_alike(runs: Sequence[Run], kind: str) -> bool:
    return have_same_contexts(runs, kind) and len({_method(run, kind) for run in runs}) == 1


def measured_runs(variant: Variant, kind: str) -> dict[str, list[Run]]:
    """By game: the variant's finished seeds, if they were measured at their end."""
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
    has_same_contexts: bool
    games_left_out: int  # Their runs were not measured in one way.


def contrasts(study: Study) -> Iterator[Contrast]:
    """Each variant against its baseline, as in score."""
    for kind in MEASURED:
        for number, variant in enumerate(study.variants):
            if variant.role or variant in study.baselines:
                continue
            baseline = min(study.baselines, key=variant.distance)
            ours, theirs = measured_runs(variant, kind), measured_runs(baseline, kind)
            sides: tuple[State, State] = {}, {}
            is_same, left_out = True, 0
            for game in ours.keys() & theirs.keys():
                runs = ours[game] + theirs[game]
                if len({_method(run, kind) for run in runs}) > 1:
                    left_out += 1
                    continue
                changes = others_change(runs, kind)
                is_same &= have_same_contexts(runs, kind)
                for side, members in zip(sides, (ours[game], theirs[game]), strict=True):
                    if factors := [1 + changes[run] for run in members if run in changes]:
                        side[game] = factors
            title = f"{variant.label} over {baseline.label}"
            found = Comparison(title, *sides, False, (), number, variant.label, baseline.label)
            if found.games or left_out:
                yield Contrast(kind, found, is_same, left_out)
