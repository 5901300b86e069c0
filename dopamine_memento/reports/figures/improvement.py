"""Improvement over a baseline: the paper's Figures 4, 5 and 11 to 14."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.ticker import StrMethodFormatter

from dopamine_memento.reports import statistics
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.figures import style

_LINEAR_UP_TO_PERCENT = 100


def improvement_bars(comparison: Comparison) -> style.Chart:
    """A bar per game. One over a zero baseline is infinite: it is hatched, and marked ∞."""
    table = comparison.by_game()
    table[["low", "high"]] = [comparison.on([game]).median()[1:] for game in table["game"]]
    table = table.sort_values("improvement_percent")
    percent = table["improvement_percent"].to_numpy()
    reach = 1.3 * np.abs(percent[np.isfinite(percent)]).max(initial=10)
    chart, (axes,) = style.panels(table, 1, 1, max(7, 1.5 + 0.2 * len(table)), 4.6)
    colours = [style.colour(0 if value > 0 else 4) for value in percent]
    bars = axes.bar(np.arange(len(table)), np.clip(percent, -reach, reach), color=colours)
    for bar, value in zip(bars, percent, strict=True):
        if np.isinf(value):
            bar.set(hatch="//", alpha=0.5)
    bounds = table[["low", "high"]].clip(-reach, reach)
    axes.vlines(np.arange(len(table)), bounds["low"], bounds["high"], "0.35", linewidth=0.9)
    crowded = len(table) > 8
    labels = [statistics.format_number(value, signed=True) for value in percent]
    heights = np.clip(percent, -reach, reach)
    tops = np.where(percent < 0, np.fmin(heights, bounds["low"]), np.fmax(heights, bounds["high"]))
    for x, (label, top) in enumerate(zip(labels, tops, strict=True)):
        look: style.Look = {
            "fontsize": 7 if crowded else 9,
            "rotation": 90 * crowded,
            "ha": "center",
        }
        offset, side = ((0, -2), "top") if top < 0 else ((0, 2), "bottom")
        axes.annotate(label, (x, top), offset, textcoords="offset points", va=side, **look)
    if reach > 3 * _LINEAR_UP_TO_PERCENT:
        axes.set_yscale("symlog", linthresh=_LINEAR_UP_TO_PERCENT)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.axhline(0, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(y=0.22)
    axes.set_xticks(range(len(table)), map(style.plain, table["game"]), rotation=90 * crowded)
    margin = max(1, (6 - len(table)) / 2)
    axes.set(xlim=(-margin, len(table) - 1 + margin), ylabel="Improvement (%)")
    median = comparison.median().show(signed=True, unit="%")
    axes.set_title(style.plain(f"{comparison.title}\nMedian {median}", 75), fontsize="medium")
    return chart


def improvement_curves(comparisons: Sequence[Comparison]) -> style.Chart:
    """The median over games of the return's improvement on the baseline's final score."""
    drawn = [comparison for comparison in comparisons if comparison.runs]
    curves = [comparison.median_curve() for comparison in drawn]
    numbers = pd.concat([pd.DataFrame(), *curves])
    chart, (axes,) = style.panels(numbers, min(1, len(curves)), 1, 8, 4.5)
    legend = {}
    for comparison, curve in zip(drawn, curves, strict=True):
        percent = curve["median_percent"]
        label = comparison.title + (" (gaps are infinite)" if np.isinf(percent).any() else "")
        (legend[style.plain(label, 90)],) = axes.plot(
            curve["frames"],
            percent,
            **style.look(comparison.variant_number),
            marker=".",
            markersize=4,
        )
    axes.axhline(0, color="black", linewidth=0.8)
    style.frames_axis(axes, "Frames, the parent's included", ylabel="Median improvement (%)")
    style.legend_below(chart, legend)
    return chart
