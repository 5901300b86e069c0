"""A table's cells: text for the page, the numbers behind it for CSV, and LaTeX."""

from collections.abc import Iterable, Mapping
from typing import Self

import pandas as pd

_IN_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "≥": r"$\geq$", "∞": r"$\infty$", "…": r"\ldots{}"}
    # At the start of a row, these would be read as part of the line break before it.
    | {"[": "{[}", "*": "{*}", "\n": " "}
)


class Shown(str):
    """Text that stands for numbers. Each name is what its column adds to the heading."""

    numbers: Mapping[str, float | None]

    def __new__(cls, text: str, value: float | None = None, **more: float | None) -> Self:
        cell = super().__new__(cls, text)
        cell.numbers = {"": value} | {f" {name}": number for name, number in more.items()}
        return cell


def table_of(rows: Iterable[Mapping[str, object]]) -> pd.DataFrame:
    """Pandas would turn `Shown` cells into plain text."""
    return pd.DataFrame(list(rows), dtype=object).fillna("")


def as_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """In a column of numbers, a remark such as "not tested" becomes a gap."""
    columns = []
    for heading, cells in table.items():
        if any(isinstance(cell, Shown) for cell in cells):
            numbers = pd.DataFrame([getattr(cell, "numbers", {}) for cell in cells], table.index)
            columns.append(numbers.add_prefix(str(heading)))
        else:
            columns.append(cells.to_frame())
    return pd.concat(columns, axis=1)


def as_latex(table: pd.DataFrame) -> str:
    """A `tabular` for the booktabs package."""

    def escaped(cell: object) -> str:
        text = str(cell).translate(_IN_LATEX)
        return text.replace("-", "$-$") if isinstance(cell, Shown) else text

    kinds = (any(isinstance(cell, Shown | int) for cell in cells) for _, cells in table.items())
    styled = table.style.format(escaped).format_index(escaped, axis=1).hide()
    return styled.to_latex(hrules=True, column_format="".join("lr"[kind] for kind in kinds))
