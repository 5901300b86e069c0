"""Writes what an iteration produced: JSON-lines logs and TensorBoard events."""

import json
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from dopamine_memento.interfaces import Episode, State
from dopamine_memento.store import records, storage
from dopamine_memento.store.log_reading import read_metrics, read_rows
from dopamine_memento.store.run_directory import RunDirectory

_DOPAMINE_TAGS = {
    "episodes": "NumEpisodes",
    "average_return": "AverageReturns",
    "average_steps_per_second": "AverageStepsPerSecond",
}


def episode_row(phase: str, iteration: int, episode: Episode) -> State:
    row = {
        "phase": phase,
        "iteration": iteration,
        "return": episode.score,
        "start_score": episode.start_score,
        "length": episode.length,
        "terminated": episode.terminated,
    }
    if episode.level is not None:
        row["level"] = episode.level
    if episode.score_wraps:
        row["score_wraps"] = episode.score_wraps
    if episode.added_start:
        row["added_start"] = True
    return row


def phase_metrics(phase: str, episodes: Sequence[State], steps: int, seconds: float) -> State:
    episodes = [episode for episode in episodes if "added_start" not in episode]
    returns = [episode["return"] for episode in episodes]
    lengths = [episode["length"] for episode in episodes]
    metrics = {
        "episodes": len(episodes),
        "average_return": statistics.fmean(returns) if episodes else None,
        "max_return": max(returns, default=None),
        "average_length": statistics.fmean(lengths) if episodes else None,
        "average_steps_per_second": steps / seconds if seconds else None,
    }
    return {f"{phase}_{name}": value for name, value in metrics.items()}


def _scalars(metrics: State) -> Iterator[tuple[str, object]]:
    """With their tags in TensorBoard."""
    for key, value in metrics.items():
        phase, _, name = key.partition("_")
        if phase in ("train", "eval", "probe"):
            tag = _DOPAMINE_TAGS.get(name, name.title().replace("_", ""))
            yield f"{phase.title()}/{tag}", value
    if matrices := metrics.get(records.PROBE_MATRICES):
        for trained, row in zip(matrices["contexts"], matrices["relative_change"], strict=True):
            for measured, change in zip(matrices["contexts"], row, strict=True):
                yield f"TrainedOn {trained}/LossOf {measured}", change


def _to_lines(rows: Iterable[State]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


def _append(path: Path, lines: bytes) -> None:
    with path.open("ab") as file:
        file.write(lines)
    storage.sync(path)


class Logs:
    """Logs are written before their checkpoint, so a resume drops the rows that it will redo.

    An iteration's metrics come last, so that row says that the others are whole.
    """

    def __init__(self, directory: RunDirectory, iterations_done: int) -> None:
        self._directory = directory
        if len(read_metrics(directory)) < iterations_done:
            reason = f"the checkpoint expects a row for each of {iterations_done} iterations"
            raise storage.DamagedFileError(directory.metrics, reason)
        kept = {
            path: _to_lines(row for row in read_rows(path) if row["iteration"] < iterations_done)
            for path in directory.logs
        }
        for path, lines in kept.items():
            storage.write_text(path, lines.decode())
        # SummaryWriter's thread would die on a full disk, and leave the run waiting for it.
        directory.tensorboard.mkdir(exist_ok=True)
        # Without a suffix, a start within the same second would overwrite the earlier file.
        prefix = str(directory.tensorboard.absolute() / "events")
        self._events = EventsWriter(prefix, f".{time.time_ns()}")
        # From this, TensorBoard too knows to drop what will be redone.
        self._write_event(iterations_done, session_log=SessionLog(status=SessionLog.START))

    def write(self, metrics: State, episodes: Sequence[State], sampling: State | None) -> None:
        directory, when = self._directory, {key: metrics[key] for key in ("iteration", "frames")}
        new = {
            directory.episodes: _to_lines(episodes),
            directory.sampling: _to_lines([when | sampling] if sampling else []),
            directory.metrics: _to_lines([metrics]),
        }
        for log, lines in new.items():
            _append(log, lines)
        for tag, value in _scalars(metrics):
            if isinstance(value, int | float):
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                self._write_event(metrics["iteration"], summary=summary)
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _write_event(self, iteration: int, **content: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=iteration, **content))
