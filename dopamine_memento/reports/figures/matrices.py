"""Interference matrices (the paper's Figure 7). All panels of a figure share one colour scale."""

from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import Normalize, SymLogNorm

from dopamine_memento.interfaces import State
from dopamine_memento.reports import measurements
from dopamine_memento.reports.figures import style
from dopamine_memento.reports.played_scores import score_changes
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.study import Study

_MAX_ANNOTATED_CONTEXTS = 10
_MAX_MOMENTS = 6
# By key: the scale's label, a factor, decimals, and colours in which harm is red.
_SCALES = {
    "gradient_cosines": ("Cosine", 1, 2, "RdBu"),
    "score_change": ("Change in points won", 1, 1, "RdBu"),
}
_OF_LOSSES = ("Change in loss (%)", 100, 0, "RdBu_r")


class Matrix(NamedTuple):
    name: str  # For the figure's numbers.
    title: str
    contexts: Sequence[str]
    context_function: str
    values: np.ndarray


def _matrix(name: str, title: str, measured: State | None, key: str) -> Matrix | None:
    if not (measured and measured["contexts"]):
        return None
    if (key if key != "score_change" else "scores") not in measured:
        return None
    values = score_changes(measured) if key == "score_change" else np.array(measured[key], float)
    function = measured.get("context_function", "context")
    return Matrix(name, title, measured["contexts"], function, values)


def interference_matrices(runs: Sequence[Run], key: str = "relative_change") -> style.Chart:
    """A panel for each run. `key` names a matrix of `interference.json`, or is 'score_change'."""
    found = (_matrix(run.name, f"{run.game}\n{run.name}", run.interference, key) for run in runs)
    return draw([*filter(None, found)], key)


def matrix_history(run: Run) -> style.Chart:
    """Some of a run's probes, or else of the measurements of its kept policies."""
    moments, key = run.read_probes() or run.earlier_interference, "relative_change"
    places = np.linspace(0, len(moments) - 1, min(len(moments), _MAX_MOMENTS)).round().astype(int)
    found = (
        _matrix(f"{run.name}, iteration {m['iteration']}", f"{m['frames']:,.0f} frames", m, key)
        for m in (moments[place] for place in places)
    )
    return draw([*filter(None, found)], key)


def by_variant(study: Study, kind: str, key: str) -> tuple[list[Matrix], str]:
    """A panel for each variant and game, with a note on what is left out.

    Seeds are averaged if they were measured alike. An entry that one of them lacks is then a gap.
    """
    examples, _ = study.examples([r for r in study.runs if measurements.newest(r, kind)])
    panels, shown = [], 0
    for run in examples:
        variant = study.variant_of[run]
        seeds = measurements.measured_runs(variant, kind).get(run.game, [])
        if not (len(seeds) > 1 and measurements.are_alike(seeds, kind)):
            seeds = [run]
        title = f"{run.game}\n{run.name}"
        found = [_matrix(run.name, title, measurements.newest(seed, kind), key) for seed in seeds]
        if each := [*filter(None, found)]:
            shown += len(each)
            title = f"{run.game}, mean of {len(each)} seeds\n{variant.label}"
            mean = np.mean([matrix.values for matrix in each], axis=0)
            averaged = each[0]._replace(name=f"{variant.label} on {run.game}", title=title)
            panels.append(averaged._replace(values=mean) if len(each) > 1 else each[0])
    total = sum(bool(measurements.newest(run, kind)) for run in study.runs)
    return panels, f" Shown: {shown} of {total} runs." * (shown < total)


def draw(matrices: Sequence[Matrix], key: str) -> style.Chart:
    numbers = pd.DataFrame(
        {"run": m.name, "trained": m.contexts[row], "measured": m.contexts[column], key: value}
        for m in matrices
        for (row, column), value in np.ndenumerate(m.values)
    )
    count = len(matrices)
    chart, grid = style.panels(numbers, count, 2 if count == 4 else 3, 3.9, 4)
    chart.set_figwidth(chart.get_figwidth() + 1)
    label, factor, decimals, colour_map = _SCALES.get(key, _OF_LOSSES)
    colours = matplotlib.colormaps[colour_map].with_extremes(bad="0.75")
    limit = (
        1 if key == "gradient_cosines" else factor * np.nan_to_num(numbers[key].abs().max()) or 1
    )
    # Past 100%, a linear scale would let one large entry wash out the rest.
    is_wide = factor * (limit > 100) == 100
    norm = SymLogNorm(20, vmin=-limit, vmax=limit) if is_wide else Normalize(-limit, limit)
    for axes, matrix in zip(grid, matrices, strict=True):
        # Fixed contexts may lie beyond all that any of the agents reached.
        peers = np.array([m.values for m in matrices if m.contexts == matrix.contexts])
        is_known = np.isfinite(peers).any(axis=0)
        reached = np.flatnonzero(is_known.any(axis=0) | is_known.any(axis=1)).tolist()
        kept = slice(reached[0], reached[-1] + 1) if len(reached) else slice(None)
        values, labels = factor * matrix.values[kept, kept], matrix.contexts[kept]
        image = axes.imshow(values, colours, norm, aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            if len(labels) <= _MAX_ANNOTATED_CONTEXTS and not np.isnan(value):
                ink = "white" if abs(norm(value) - 0.5) > 0.3 else "black"
                text = f"{value:+z.{decimals}f}" if abs(value) < 1e4 else f"{value:+.0e}"
                place: style.Look = {"ha": "center", "va": "center", "in_layout": False}
                axes.text(column, row, text, fontsize=7.5, color=ink, **place)
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(labels)), labels)
        name = style.plain(matrix.context_function.replace("_", " "))
        column_label = "Played from" if key == "score_change" else "Measured on"
        axes.set(xlabel=f"{column_label} ({name})", ylabel=f"Trained on ({name})")
        axes.set_title(style.plain(matrix.title, 36), fontsize="medium")
    chart.colorbar(image, ax=grid, label=label, shrink=0.8 if count < 4 else 0.5, format="{x:g}")
    return chart
