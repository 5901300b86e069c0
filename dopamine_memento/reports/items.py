"""What a report is made of."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import pandas as pd

from dopamine_memento.reports import figures
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.figures.style import Chart


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    rows: pd.DataFrame


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    draw: Callable[[], Chart]

    @classmethod
    def of(
        cls, name: str, title: str, caption: str, draw: Callable[..., Chart], *on: object
    ) -> Self:
        return cls(name, title, caption, functools.partial(draw, *on))

    @classmethod
    def of_improvements(cls, number: int, comparison: Comparison) -> Self:
        title = f"{comparison.title} (Figures 4, 11, 12 and 14)"
        caption = (
            "Error bars are each game's own 95% interval, and need three seeds. A hatched bar is "
            "infinite: its baseline is 0."
        )
        return cls.of(f"improvement_{number}", title, caption, figures.improvement_bars, comparison)


class Text(NamedTuple):
    title: str
    paragraphs: Sequence[str]
    code: str = ""


Item = Table | Plot | Text


class Section(NamedTuple):
    """An item that has nothing to show is left out, and so is a section without items."""

    title: str
    shown: Sequence[Item]
    folded: Sequence[Item]
