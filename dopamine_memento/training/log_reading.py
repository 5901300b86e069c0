"""Reads a run's logs back, and refuses those that are not as they were written."""

import json
import math
import statistics
import zlib
from collections.abc import Sequence
from pathlib import Path

from dopamine_memento import storage
from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError
from dopamine_memento.training import records
from dopamine_memento.training.run_directory import RunDirectory

_ROW_SHAPES = {
    "metrics": records.MetricsRow,
    "episodes": records.EpisodeRow,
    "sampling": records.SamplingRow,
    "checksums": records.ChecksumsRow,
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
    rows = []
    for number, line in enumerate(_whole_lines(path).splitlines(), 1):
        try:
            if line:
                rows.append(records.check(json.loads(line), _ROW_SHAPES[path.stem]))
        except ValueError as fault:
            raise storage.DamagedFileError(path, f"line {number}: {fault}") from None
    return rows


def _without_line_ends(text: bytes) -> bytes:
    return text.translate(None, b"\r\n")


def checksum(text: bytes, before: Sequence[int] = (0, 0)) -> list[int]:
    """The size and CRC of a log, given those of what stands `before` the text."""
    content, (size, crc) = _without_line_ends(text), before
    return [size + len(content), zlib.crc32(content, crc)]


def read_metrics(directory: RunDirectory) -> list[State]:
    """A row for each finished iteration, once all the logs of those have been checked."""
    # This is the reverse of the order of writing, so that a run may go on meanwhile.
    saved_iterations = directory.saved_iterations()
    metrics = read_rows(directory.metrics)
    texts = {log: _without_line_ends(_whole_lines(log)) for log in directory.logs}
    checksums = read_rows(directory.checksums)
    if [row["iteration"] for row in metrics] != list(range(len(metrics))):
        raise storage.DamagedFileError(directory.metrics, "an iteration is out of place")
    finished = [row for row in checksums if row["iteration"] < len(metrics)]
    for log, text in texts.items() if checksums else ():
        size, _ = expected = finished[-1][log.stem] if finished else checksum(b"")
        is_cut = log == directory.metrics and len(metrics) < saved_iterations
        has_grown = len(text) > checksums[-1][log.stem][0]
        if is_cut or has_grown or checksum(text[:size]) != expected:
            raise UserError(
                f"{log} is not as the run wrote it. Restore it from a copy; or, if you changed it "
                f"on purpose, delete {directory.checksums.name} beside it."
            )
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
