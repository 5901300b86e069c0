"""Checkpoints: weights, the state of every part, and the experience added since the last one."""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import zstandard

from dopamine_memento import storage
from dopamine_memento.interfaces import ReadInto, RowLog, State, Tree
from dopamine_memento.messages import UserError, say
from dopamine_memento.training.run_directory import EXPERIENCE, checkpoint_name, checkpoint_paths
from dopamine_memento.training.weights import load_weights, save_weights

# The one before the newest is there to fall back on.
_KEPT = 2
_INDEX = "checkpoint.json"

_Result = TypeVar("_Result")


def _segment_path(root: Path, rows: range) -> Path:
    return root / EXPERIENCE / f"{rows.start:012d}-{rows.stop:012d}.zst"


def _bytes_of(buffer: np.ndarray) -> memoryview:
    return buffer.reshape(-1).view(np.uint8).data


def _write_segment(path: Path, experience: RowLog, rows: range) -> None:
    compressor = zstandard.ZstdCompressor(level=1, threads=-1, write_checksum=True)
    with (
        storage.replace_file(path) as file,
        compressor.stream_writer(file, closefd=False) as writer,
    ):
        for buffer in experience.row_buffers(rows):
            writer.write(_bytes_of(buffer))


@contextlib.contextmanager
def _open_segment(path: Path) -> Iterator[ReadInto]:
    def read_into(buffer: np.ndarray) -> None:
        view = _bytes_of(buffer)
        while view and (count := reader.readinto(view)):
            view = view[count:]
        if view:
            raise storage.DamagedFileError(path, "it ends early")

    try:
        with path.open("rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as reader:
            yield read_into
            # Reading on past the end is what checks the checksum.
            if reader.read(1):
                raise storage.DamagedFileError(path, "it is too long")
    except (OSError, zstandard.ZstdError) as error:
        raise storage.DamagedFileError(path, error) from None


class Checkpoint:
    """One saved moment of a run. Reading a damaged part raises `DamagedFileError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        index = storage.read_json(path / _INDEX)
        try:
            self.segments = [range(start, stop) for start, stop in index["segments"]]
        except (KeyError, TypeError, ValueError):
            raise storage.DamagedFileError(path / _INDEX, "it lists no segments") from None

    def weights(self, like: Tree) -> Tree:
        return load_weights(self.path / "weights", like)

    def state(self, part: str) -> State:
        return storage.load_tree(self.path / f"{part}.npz")

    def open_segment(self, rows: range) -> contextlib.AbstractContextManager[ReadInto]:
        """One of `segments`, which must be read to its end."""
        return _open_segment(_segment_path(self.path.parent, rows))

    def fill(self, experience: RowLog) -> None:
        # Oldest first: rows that the ring had already dropped are overwritten again.
        for rows in self.segments:
            with self.open_segment(rows) as read_into:
                for buffer in experience.row_buffers(rows):
                    read_into(buffer)


class Checkpoints:
    """The checkpoints of one run. Each appears by a rename, whole or not at all."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._segments: list[range] = []

    def paths(self) -> list[Path]:
        return checkpoint_paths(self._root)

    def read_newest(self, read: Callable[[Checkpoint], _Result]) -> _Result:
        """Calls `read` on the newest checkpoint for which it finds nothing damaged."""
        paths = self.paths()
        if not paths:
            raise UserError(f"{self._root.parent} has no checkpoint yet.")
        for path in reversed(paths[1:]):
            try:
                return read(Checkpoint(path))
            except storage.DamagedFileError as error:
                say(f"{error} Falling back to the checkpoint before it.")
        return read(Checkpoint(paths[0]))

    def continue_from(self, checkpoint: Checkpoint) -> None:
        """Later saves build on this checkpoint. Newer ones, which were damaged, are set aside."""
        self._segments = checkpoint.segments
        for path in self.paths():
            if path > checkpoint.path:
                aside = path.with_suffix(".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)

    def save(
        self,
        iterations: int,
        steps: int,
        weights: Tree,
        states: Mapping[str, State],
        experience: RowLog,
    ) -> None:
        path = self._root / checkpoint_name(iterations, steps)
        if path.exists():
            return
        partial = self._root / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        save_weights(partial / "weights", weights)
        for part, state in states.items():
            storage.save_tree(partial / f"{part}.npz", state)
        segments = self._save_experience(experience)
        storage.write_json(partial / _INDEX, {"segments": [(s.start, s.stop) for s in segments]})
        storage.sync(partial)
        partial.rename(path)
        storage.sync(self._root)
        previous, self._segments = self._segments, segments
        self._prune(needed=[*previous, *segments])

    def _save_experience(self, experience: RowLog) -> list[range]:
        held = experience.rows
        segments = [rows for rows in self._segments if rows.stop > held.start]
        if new := range(segments[-1].stop if segments else held.start, held.stop):
            path = _segment_path(self._root, new)
            path.parent.mkdir(exist_ok=True)
            _write_segment(path, experience, new)
            storage.sync(path.parent)
            segments.append(new)
        return segments

    def _prune(self, needed: list[range]) -> None:
        for path in self.paths()[:-_KEPT]:
            # Renamed first, so that a kill leaves no half-deleted checkpoint.
            shutil.rmtree(path.rename(self._root / "partial"))
        keep = {_segment_path(self._root, rows) for rows in needed}
        for path in set(self._root.glob(f"{EXPERIENCE}/*")) - keep:
            path.unlink()
