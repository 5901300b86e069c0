"""A few labelled estimates with their intervals: the figure at the top of most reports."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from dopamine_memento.reports.figures import style
from dopamine_memento.reports.statistics import Estimate, format_number


class Point(NamedTuple):
    label: str
    estimate: Estimate
    seeds: Sequence[float] = ()

    @classmethod
    def of_seeds(cls, label: str, seeds: Sequence[float]) -> Self:
        """Its line reaches one standard error to each side."""
        mean, error = float(np.mean(seeds)), stats.sem(seeds) if len(seeds) > 1 else math.nan
        return cls(label, Estimate(mean, mean - error, mean + error), seeds)


class Panel(NamedTuple):
    title: str
    points: Sequence[Point]
    marks_zero: bool = False


def estimates(panels: Sequence[Panel], variants: Sequence[str] = ()) -> style.Chart:
    """A row for each point. An interval without an end runs to the panel's edge.

    A point whose label begins with a line that is one of `variants` has that variant's colour.
    """
    numbers = pd.DataFrame(
        {"panel": panel.title, "label": point.label.replace("\n", " "), **point.estimate._asdict()}
        for panel in panels
        for point in panel.points
    )
    labels = [[style.plain(point.label, 26) for point in panel.points] for panel in panels]
    heights = [len(x) * (0.17 + 0.15 * max(y.count("\n") + 1 for y in x)) for x in labels]
    inches = sum(heights) / len(panels) + 0.7
    chart, grid = style.panels(numbers, len(panels), 1, 5.6, inches, height_ratios=heights)
    colours = {label: style.colour(number) for number, label in enumerate(variants)}
    for axes, panel, names in zip(grid, panels, labels, strict=True):
        drawn = np.hstack([[*p.estimate, *p.seeds] for p in panel.points] + [0] * panel.marks_zero)
        finite = drawn[np.isfinite(drawn)] if np.isfinite(drawn).any() else np.zeros(1)
        margin = 0.08 * (np.ptp(finite) or max(1, abs(finite[0])))
        limits = finite.min() - margin, finite.max() + margin
        for y, point in enumerate(panel.points):
            colour = colours.get(
                point.label.partition("\n")[0], "0.35" if variants else style.colour(0)
            )
            value, low, high = np.clip(point.estimate, *limits)
            axes.plot([low, high], [y, y], color=colour, linewidth=2)
            axes.plot(value, y, "o", color=colour, markersize=7)
            axes.plot(point.seeds, [y + 0.25] * len(point.seeds), "|", color=colour, markersize=6)
            text = format_number(point.estimate.value, signed=panel.marks_zero)
            axes.text(1.02, y, text, transform=axes.get_yaxis_transform(), va="center")
        if panel.marks_zero:
            axes.axvline(0, color="black", linewidth=0.8, zorder=0)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlim=limits, ylim=(len(names) - 0.45, -0.5), xlabel=style.plain(panel.title, 44))
        axes.locator_params(axis="x", nbins=5)
        axes.spines["left"].set_visible(False)
        axes.tick_params(axis="y", length=0)
    return chart
