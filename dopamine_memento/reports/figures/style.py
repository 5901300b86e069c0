"""The look that all figures share."""

import io
import math
import textwrap
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from dopamine_memento.messages import UserError
from dopamine_memento.reports.results import Run

# Okabe and Ito's palette, which colour-blind readers can tell apart. Parents come first.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#999999")


class NothingToDrawError(UserError):
    pass


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def plain(text: str, width: int = 60) -> str:
    """Wraps a user's text, and keeps Matplotlib from reading it as maths or hiding it."""
    wrapped = "\n".join(textwrap.fill(line, width) for line in text.splitlines())
    return (" " + wrapped if text.startswith("_") else wrapped).replace("$", r"\$")


class Chart(Figure):
    """A Matplotlib figure, outside pyplot's global state, that carries the numbers it shows."""

    numbers: pd.DataFrame

    def _repr_png_(self) -> bytes:
        """Notebooks show a chart through this, without pyplot."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def panels(
    numbers: pd.DataFrame, count: int, columns: int, width: float, height: float
) -> tuple[Chart, list[Axes]]:
    """A chart with `count` panels, each of the given size in inches."""
    if not count:
        raise NothingToDrawError("These runs hold nothing that this figure could show.")
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Chart(figsize=(columns * width, rows * height), layout="constrained")
    figure.numbers = numbers
    grid = list(np.ravel(figure.subplots(rows, columns, squeeze=False)))
    for unused in grid[count:]:
        unused.remove()
    for axes in grid[:count]:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid[:count]


def frames_axis(axes: Axes, label: str = "Frames", **properties: object) -> None:
    axes.set(xlabel=label, **properties)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def legend_below(chart: Chart, entries: Mapping[str, Artist]) -> None:
    inches_a_column = 0.8 + 0.075 * max(
        len(line) for label in entries for line in label.split("\n")
    )
    columns = max(1, int(chart.get_figwidth() / inches_a_column))
    rows = math.ceil(len(entries) / columns)
    chart.set_figheight(chart.get_figheight() + 0.25 * rows)
    chart.legend(
        entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False
    )


def run_title(run: Run, width: int = 34) -> str:
    return plain(f"{run.game}\n{run.name}", width)
