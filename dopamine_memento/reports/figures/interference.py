"""Loss traces and sampling dynamics: the paper's Figures 6 and 8."""

from collections.abc import Sequence

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from dopamine_memento.reports.figures import style
from dopamine_memento.reports.results import Run
from dopamine_memento.store.log_reading import read_rows

_SAMPLING_CONTEXTS = 6


def _ordered_colours(count: int) -> np.ndarray:
    return matplotlib.colormaps["viridis"](np.linspace(0, 0.9, count))


def interference_traces(run: Run) -> style.Chart:
    """A panel per context trained on, with each context's held-out loss as training goes on."""
    m = run.interference or {}
    labels, updates = m.get("contexts", []), m.get("trace_updates", [])
    traces = 100 * np.array(m.get("traces", []), float)
    rows = [row for row, trace in enumerate(traces) if np.isfinite(trace).any()]
    numbers = pd.DataFrame(
        {"trained": labels[row], "measured": labels[column], "updates": updates[at], "percent": x}
        for (row, column, at), x in np.ndenumerate(traces)
    )
    chart, grid = style.panels(numbers, len(rows), 3 if len(rows) <= 6 else 4, 3.4, 2.8)
    colours = _ordered_colours(len(labels))
    for axes, row in zip(grid, rows, strict=True):
        for column in rows:
            line = "--" if column == row else "-"
            axes.plot(updates, traces[row, column], line, color=colours[column])
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(title=f"Trained on {labels[row]} (dashed)", xlabel="Updates")
        axes.sharey(grid[0])
    grid[0].autoscale(axis="y")
    chart.suptitle(style.plain(f"{run.game}: {run.name}"))
    chart.supylabel("Change in loss (%)", fontsize="medium")
    style.legend_below(chart, {labels[row]: Line2D([], [], color=colours[row]) for row in rows})
    return chart


def _shares(run: Run) -> pd.DataFrame:
    """Shares by iteration. Neighbouring scores are joined into contexts of about equal size."""
    counts = pd.DataFrame(
        [
            (row["frames"], kind, score, count)
            for row in read_rows(run.directory.sampling)
            for kind in ("sampled", "stored")
            for score, count in row[kind]
        ],
        columns=["frames", "kind", "score", "count"],
    )
    if counts.empty:
        return counts
    totals = counts.groupby("score")["count"].sum()
    groups = pd.Series(np.arange(len(totals)), totals.index)
    if len(totals) > _SAMPLING_CONTEXTS:
        remaining, size, group = totals.sum(), 0, 0
        for score, count in totals.items():
            groups[score], size = group, size + count
            if size >= remaining / (_SAMPLING_CONTEXTS - group):
                remaining, size, group = remaining - size, 0, group + 1
    ends = totals.index.to_series().groupby(groups).agg(["min", "max"]).to_numpy()
    labels = [f"{low:.10g}" + (f" to {high:.10g}" if high > low else "") for low, high in ends]
    counts["context"] = counts["score"].map(groups)
    table = counts.pivot_table("count", ["kind", "frames"], "context", "sum", fill_value=0)
    return table.div(table.sum(axis=1), axis=0).set_axis(labels, axis=1).reset_index()


def sampling_shares(runs: Sequence[Run]) -> style.Chart:
    """Each score's share of the sampled transitions (solid) and of the replay (dotted)."""
    shares = {run: table for run in runs if not (table := _shares(run)).empty}
    tidy = [
        table.melt(["kind", "frames"], var_name="score", value_name="share").assign(run=run.name)
        for run, table in shares.items()
    ]
    chart, grid = style.panels(pd.concat([pd.DataFrame(), *tidy]), len(shares), 2, 5.8, 3.2)
    for axes, (run, table) in zip(grid, shares.items(), strict=True):
        labels = table.columns[2:]
        for label, colour in zip(labels, _ordered_colours(len(labels)), strict=True):
            for kind, line, name in (("stored", ":", None), ("sampled", ".-", label)):
                part = table[table["kind"] == kind]
                axes.plot(part["frames"], part[label], line, color=colour, ms=3, label=name)
        axes.legend(title="Score", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.set_title(style.run_title(run, 50), fontsize="medium")
        style.frames_axis(axes, ylabel="Share", ylim=(-0.02, 1.02))
    return chart
