"""A finished diagnosis, as read from its directory and shown in a terminal or a notebook."""

import base64
import html
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError
from dopamine_memento.reports import diagnosis_findings as findings
from dopamine_memento.reports.figures.diagnosis import fork_gains
from dopamine_memento.reports.figures.style import Chart
from dopamine_memento.reports.statistics import format_number
from dopamine_memento.store.run_directory import DiagnosisLayout

_WIDTH = 100
_BAR_WIDTH = 41


class DiagnosisResult:
    """Print it for the answer. `causes`, `forks` and `best` are those parts of `record`."""

    def __init__(self, path: str | Path) -> None:
        self.layout = layout = DiagnosisLayout(path)
        if not layout.exists:
            raise UserError(f"{layout.path} holds no diagnosis.")
        if not layout.record.exists():
            raise UserError(f"The diagnosis in {layout.path} is unfinished: run `diagnose` again.")
        self.record = layout.read_record()
        self.causes: list[str] = self.record["causes"]
        self.forks: dict[str, State] = self.record["forks"]
        self.best: State = self.record["best"]
        self.untested = findings.untested(self.record)

    @property
    def gains(self) -> pd.DataFrame:
        """The numbers in the figure."""
        return findings.gains(self.record)

    def figure(self) -> Chart:
        """Each fork's gain with its interval, as a Matplotlib figure."""
        return fork_gains(self.record)

    def __repr__(self) -> str:
        def filled(paragraphs: list[str]) -> list[str]:
            return [textwrap.fill(text, _WIDTH, break_on_hyphens=False) for text in paragraphs]

        parts = [
            "\n".join(filled(findings.answer(self.record))),
            _bars(self.gains),
            findings.gin_text(self.record),
            findings.fork_table(self.record).to_string(index=False),
            *filled(findings.details(self.record)),
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: list[str]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts if text)

        image = base64.b64encode(self.figure()._repr_png_()).decode()
        return (
            # Without these classes, a notebook reads the text between two dollar signs as maths.
            '<div class="tex2jax_ignore mathjax_ignore">'
            + tagged("p", findings.answer(self.record))
            + f'<img alt="Each fork\'s gain" src="data:image/png;base64,{image}">'
            + tagged("pre", [findings.gin_text(self.record)])
            + findings.fork_table(self.record).to_html(index=False, border=0)
            + tagged("p", findings.details(self.record))
            + "</div>"
        )


def _bars(gains: pd.DataFrame) -> str:
    """The figure in characters: `o` is a gain, dashes are its interval, and `|` is no gain."""
    values = gains[["gain_low", "gain", "gain_high"]].T.fillna(gains["gain"]).T.to_numpy()
    low, high = values.min(initial=0), values.max(initial=0)
    scale = (_BAR_WIDTH - 1) / (high - low or 1)
    columns, zero = np.rint((values - low) * scale).astype(int), round(-low * scale)
    labels = gains["fork"] + " over " + gains["compared_with"]
    lines = []
    for label, (start, middle, end), gain in zip(labels, columns, gains["gain"], strict=True):
        bar = ["-" if start <= column <= end else " " for column in range(_BAR_WIDTH)]
        bar[zero] = "|"
        bar[middle] = "o"
        shown = format_number(gain, signed=True)
        lines.append(f"{label:>{labels.str.len().max()}}  {''.join(bar)}  {shown}")
    return "\n".join(lines)
