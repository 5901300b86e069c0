"""Reads a run's logs back."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import pydantic_core

from dopamine_memento.interfaces import State
from dopamine_memento.store import records, storage
from dopamine_memento.store.run_directory import RunDirectory

_ROW_SHAPES = {
    "metrics": records.MetricsRow,
    "episodes": records.EpisodeRow,
    "sampling": records.SamplingRow,
}


def _whole_lines(path: Path) -> bytes:
    """A log, less a last line that a kill cut short."""
    text = storage.without_mark(path.read_bytes()) if path.exists() else b""
    end = text.rfind(b"\n") + 1
    try:
        json.loads(text[end:])
    except ValueError:
        return text[:end]
    return text


def read_rows(path: Path) -> list[State]:
    """Pydantic's parser is here for speed: a probed run's log holds many numbers."""
    rows = []
    for number, line in enumerate(_whole_lines(path).splitlines(), 1):
        try:
            if line:
                rows.append(records.check(pydantic_core.from_json(line), _ROW_SHAPES[path.stem]))
        except ValueError as fault:
            raise storage.DamagedFileError(path, f"line {number}: {fault}") from None
    return rows


def read_metrics(directory: RunDirectory) -> list[State]:
    """A row for each finished iteration."""
    # First, since the run may go on meanwhile. One that does may be logging its last row again.
    saved_iterations = directory.saved_iterations() - (not directory.is_finished)
    metrics = read_rows(directory.metrics)
    if [row["iteration"] for row in metrics] != list(range(len(metrics))):
        raise storage.DamagedFileError(directory.metrics, "an iteration is out of place")
    if len(metrics) < saved_iterations:
        raise storage.DamagedFileError(directory.metrics, "it ends before the checkpoints do")
    return metrics


def final_score(metrics: Sequence[State]) -> float | None:
    """A run's score: its mean training return over the last tenth of its iterations."""
    if len(metrics) > 1 and "ended_by" in metrics[-1]:
        ends = [0, *(row["agent_steps"] for row in metrics)]
        # A budget can leave a stub of an iteration, whose few episodes must not count as much.
        metrics = metrics[:-1] if ends[-1] - ends[-2] < ends[1] / 2 else metrics
    tail = metrics[len(metrics) - math.ceil(len(metrics) / 10) :]
    returns = [r["train_average_return"] for r in tail if r["train_average_return"] is not None]
    return statistics.fmean(returns) if returns else None
