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
    table = comparison.by_game().sort_values("improvement_percent")
    percent = table["improvement_percent"].to_numpy()
    reach = 1.3 * np.abs(percent[np.isfinite(percent)]).max(initial=10)
    chart, (axes,) = style.panels(table, 1, 1, max(7, 1.5 + 0.2 * len(table)), 4.6)
    colours = [style.colour(0 if value > 0 else 4) for value in percent]
    bars = axes.bar(np.arange(len(table)), np.clip(percent, -reach, reach), color=colours)
    for bar, value in zip(bars, percent, strict=True):
        if np.isinf(value):
            bar.set(hatch="//", alpha=0.5)
    crowded = len(table) > 8
    labels = [statistics.format_number(value, signed=True) for value in percent]
    axes.bar_label(bars, labels, padding=2, fontsize=7 if crowded else 9, rotation=90 * crowded)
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


def _median_curve(comparison: Comparison) -> pd.DataFrame:
    """An iteration without an episode repeats the run's last return, so the games stay the same."""
    runs = [run for run in comparison.runs if run.game in comparison.games]
    metric = "eval_average_return" if runs[0].judged_on_evaluation else "train_average_return"
    returns = pd.concat([run.metrics[metric].ffill() for run in runs], axis=1)
    frames = pd.concat([run.frames_before + run.metrics["frames"] for run in runs], axis=1)
    games = np.array([run.game for run in runs])
    percent = [
        statistics.improvement(
            returns.to_numpy()[:, games == game].mean(axis=1),
            float(np.mean(comparison.baselines[game])),
        )
        for game in comparison.games
    ]
    with np.errstate(invalid="ignore"):
        median = np.median(percent, axis=0)
    return pd.DataFrame(
        {"comparison": comparison.title, "frames": frames.mean(axis=1), "median_percent": median}
    )


def improvement_curves(comparisons: Sequence[Comparison]) -> style.Chart:
    """The median over games of the return's improvement on the baseline's final score."""
    drawn = [comparison for comparison in comparisons if comparison.runs]
    curves = [_median_curve(comparison) for comparison in drawn]
    numbers = pd.concat([pd.DataFrame(), *curves])
    chart, (axes,) = style.panels(numbers, min(1, len(curves)), 1, 8, 4.5)
    legend = {}
    for comparison, curve in zip(drawn, curves, strict=True):
        percent = curve["median_percent"]
        label = comparison.title + (" (gaps are infinite)" if np.isinf(percent).any() else "")
        (legend[style.plain(label, 90)],) = axes.plot(
            curve["frames"],
            percent,
            color=style.colour(comparison.variant_number),
            marker=".",
            markersize=4,
        )
    axes.axhline(0, color="black", linewidth=0.8)
    style.frames_axis(axes, "Frames, the parent's included", ylabel="Median improvement (%)")
    style.legend_below(chart, legend)
    return chart
