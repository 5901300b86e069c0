"""The look that all figures share."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from dopamine_memento.messages import UserError
from dopamine_memento.reports.results import Run

# Okabe and Ito's palette, which colour-blind readers can tell apart. Parents come first.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#999999")
_DASHES = ("-", "-.", ":")  # For variants beyond the colours.
_MAX_POINTS_WITH_MARKERS = 30

BANDS = "Lines are means over seeds, and bands reach one standard error to each side."

Look = dict[str, Any]


class NothingToDrawError(UserError):
    pass


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def look(number: int) -> Look:
    return {"color": colour(number), "linestyle": _DASHES[number // len(COLOURS) % len(_DASHES)]}


def looks(labels: Sequence[str]) -> dict[str, Look]:
    return {label: look(number) for number, label in enumerate(labels)}


def over_seeds(rows: pd.DataFrame, column: str, keys: Sequence[str]) -> pd.DataFrame:
    """For each iteration of each line that `keys` name: the mean, with its standard error."""
    return (
        rows.groupby([*keys, "iteration"])
        .agg(
            frames=("frames", "mean"),
            mean=(column, "mean"),
            standard_error=(column, "sem"),
            seeds=(column, "count"),
        )
        .reset_index()
    )


def band(
    axes: Axes, line: pd.DataFrame, look: Look, is_faint: bool = False, factor: float = 1
) -> None:
    """One line of `over_seeds`. A point between two gaps has no line, so it gets a marker."""
    frames, mean, error = line["frames"], factor * line["mean"], factor * line["standard_error"]
    is_alone = mean.notna() & mean.shift(1).isna() & mean.shift(-1).isna()
    marked = (is_alone | (len(mean) <= _MAX_POINTS_WITH_MARKERS)).tolist()
    weight: Look = {"linewidth": 0.7, "alpha": 0.6} if is_faint else {"linewidth": 1.4}
    axes.plot(frames.to_numpy(), mean.to_numpy(), marker=".", markevery=marked, **weight, **look)
    if error.notna().any():
        axes.fill_between(frames, mean - error, mean + error, color=look["color"], alpha=0.2, lw=0)


def plain(text: str, width: int = 60) -> str:
    """Wraps a user's text, and keeps Matplotlib from reading it as maths or hiding it."""
    wrapped = "\n".join(textwrap.fill(line, width) for line in text.splitlines())
    return (" " + wrapped if text.startswith("_") else wrapped).replace("$", r"\$")


class Chart(Figure):
    """A Matplotlib figure, outside pyplot's global state, that carries the numbers it shows."""

    numbers: pd.DataFrame

    def savefig(self, *arguments: Any, **options: Any) -> None:
        # Publishers refuse Matplotlib's default, which is Type 3 fonts.
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """Notebooks show a chart through this, without pyplot."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def panels(
    numbers: pd.DataFrame,
    count: int,
    columns: int,
    width: float,
    height: float,
    **grid_options: Any,
) -> tuple[Chart, list[Axes]]:
    """A chart with `count` panels, each of the given size in inches."""
    if not count:
        raise NothingToDrawError("These runs hold nothing that this figure could show.")
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Chart(figsize=(columns * width, rows * height), layout="constrained")
    figure.numbers = numbers
    grid = list(np.ravel(figure.subplots(rows, columns, squeeze=False, **grid_options)))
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


def legend_of(chart: Chart, lines: Mapping[str, Look], **more: Artist) -> None:
    entries = {label: Line2D([], [], **look) for label, look in lines.items()} | more
    legend_below(chart, {plain(label): artist for label, artist in entries.items()})


def run_title(run: Run, width: int = 34) -> str:
    return plain(f"{run.game}\n{run.name}", width)
