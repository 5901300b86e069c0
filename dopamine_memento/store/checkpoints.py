"""Checkpoints: weights, the state of every part, and the experience added since the last one."""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, TypeVar

from dopamine_memento.interfaces import ReadInto, RowLog, State, Tree
from dopamine_memento.messages import UserError, say
from dopamine_memento.store import format_1, segments, storage
from dopamine_memento.store.inventory import (
    EXPERIENCE,
    Inventory,
    checkpoint_name,
    new_tag,
    position,
    segment_name,
)
from dopamine_memento.store.run_directory import RunDirectory, check_writable
from dopamine_memento.store.weights import ARRAYS, arrange, read_arrays, save_weights

# The one before the newest is there to fall back on.
NUM_KEPT = 2
_INDEX = "checkpoint.json"
REMEDIES = "remedies"  # A part that a copy of a run may hold and no longer save.

_Result = TypeVar("_Result")


def _try_lock(file: IO[bytes], mode: int) -> bool:
    """False only if another holds the file: some network file systems have no locks at all."""
    try:
        fcntl.flock(file, mode)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


class Checkpoint:
    """One saved moment of a run. Reading a damaged part raises `DamagedFileError`.

    While this object lives, a process that trains the run does not prune it or its replay.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.suppress(OSError):  # Reading the index reports that.
            weakref.finalize(self, (held := (path / _INDEX).open("rb")).close)
            _try_lock(held, fcntl.LOCK_SH)
        index = storage.read_json(path / _INDEX)
        try:
            # The tag of each stretch of rows.
            self.segments: dict[range, str] = {
                range(start, stop): "".join(tag) for start, stop, *tag in index["segments"]
            }
        except (KeyError, TypeError, ValueError):
            raise storage.DamagedFileError(path / _INDEX, "it lists no segments") from None
        self.run_id: str | None = index.get("run_id")  # Format 1 did not say.

    def arrays(self) -> State:
        return read_arrays(self.path / "weights")

    def weights(self, like: Tree) -> Tree:
        return arrange(self.arrays(), like, self.path)

    def state(self, part: str) -> State:
        return storage.load_tree(self.path / f"{part}.npz")

    def has(self, part: str) -> bool:
        return (self.path / f"{part}.npz").exists()

    def open_segment(self, rows: range) -> contextlib.AbstractContextManager[ReadInto]:
        """One of `segments`, which must be read to its end."""
        name = segment_name(rows.start, rows.stop, self.segments[rows])
        return segments.reading(self.path.parent / EXPERIENCE / name)

    def fill(self, experience: RowLog) -> None:
        # Oldest first: rows that the ring had already dropped are overwritten again.
        for rows in self.segments:
            with self.open_segment(rows) as read_into:
                for buffer in experience.row_buffers(rows):
                    read_into(buffer)


class Checkpoints:
    """The checkpoints that a run's manifest lists. Each appears by a rename, whole or not at all.

    Where `root` is in no run, they are those that this object has saved.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._run = RunDirectory(root.parent)
        self._run_id = self._run.id if self._run.exists else None
        self._tag = new_tag(self._run_id or "")
        self._own_inventory = Inventory()
        self._segments: dict[range, str] = {}
        self._parts = {*format_1.PARTS, REMEDIES}

    def paths(self) -> list[Path]:
        """Oldest first."""
        return self._inventory().checkpoint_paths(self._root)

    def read_newest(self, read: Callable[[Checkpoint], _Result]) -> _Result:
        """Calls `read` on the newest checkpoint for which it finds nothing damaged."""
        while True:
            inventory = self._inventory()
            paths = inventory.checkpoint_paths(self._root)
            self._report_missing(inventory, paths)
            for path in reversed(paths):
                try:
                    return read(self._open(path))
                except storage.DamagedFileError as error:
                    if self.paths()[-1:] != paths[-1:]:
                        break  # The run has trained on meanwhile, and pruned it.
                    if path == paths[0]:
                        raise
                    say(f"{error} Falling back to the checkpoint before it.")
            if not paths and inventory == self._inventory():
                raise UserError(f"{self._root.parent} has no checkpoint yet, or they are missing.")

    def continue_from(self, checkpoint: Checkpoint) -> None:
        """Later saves build on this checkpoint. Newer ones, which were damaged, are disowned."""
        check_writable(self._root)
        check_writable(self._root / EXPERIENCE)
        self._segments = checkpoint.segments
        paths, inventory = self.paths(), self._inventory()
        if damaged := {path.name for path in paths[paths.index(checkpoint.path) + 1 :]}:
            inventory.checkpoints = [name for name in inventory.checkpoints if name not in damaged]
            self._record(inventory)

    def share(self, checkpoint: Checkpoint) -> None:
        """Later saves build on hard links to another run's replay, which never changes.

        Where no links can be made, the first save writes the whole replay, as ever.
        """
        ours, theirs = self._root / EXPERIENCE, checkpoint.path.parent / EXPERIENCE
        # A linked folder may be the other run's own.
        if storage.is_behind_link(ours / _INDEX, self._root.parent):
            return
        inventory, names = self._inventory(), _names_of(checkpoint.segments)
        inventory.replay += names
        self._record(inventory)
        with contextlib.suppress(OSError):
            ours.mkdir(parents=True, exist_ok=True)
            for name in names:
                if not (ours / name).exists():
                    (ours / name).hardlink_to((theirs / name).resolve())
            storage.sync(ours)
            self._segments = dict(checkpoint.segments)

    def save(
        self,
        iterations: int,
        steps: int,
        weights: Tree,
        states: Mapping[str, State],
        experience: RowLog,
    ) -> None:
        """Older checkpoints are pruned only once all that is new has been read back."""
        if any(position(path.name) == (steps, iterations) for path in self.paths()):
            return
        path = self._root / checkpoint_name(iterations, steps, self._tag)
        held = experience.rows
        stored = {rows: tag for rows, tag in self._segments.items() if rows.stop > held.start}
        new = range(max((rows.stop for rows in stored), default=held.start), held.stop)
        added = {new: self._tag} if new else {}
        self._parts |= set(states)
        inventory = self._inventory()
        inventory.checkpoints.append(path.name)
        inventory.replay += _names_of(added)
        self._record(inventory)
        try:
            (partial := _partial(path)).mkdir(parents=True)
            save_weights(partial / "weights", weights)
            for part, state in states.items():
                storage.save_tree(partial / f"{part}.npz", state)
                storage.load_tree(partial / f"{part}.npz")
            for name in _names_of(added):
                segments.write(self._root / EXPERIENCE / name, experience, new)
            listed = [(rows.start, rows.stop, tag) for rows, tag in (stored | added).items()]
            storage.write_json(partial / _INDEX, {"run_id": self._run_id, "segments": listed})
            storage.sync(partial)
            self._open(partial)
            partial.rename(path)
            storage.sync(self._root)
            self._segments = stored | added
        finally:
            self._prune(inventory)  # After a failure, this removes only what the failure left.

    def _inventory(self) -> Inventory:
        return self._own_inventory if self._run_id is None else self._run.inventory()

    def _record(self, inventory: Inventory) -> None:
        if self._run_id is not None:
            self._run.write_inventory(inventory)

    def _report_missing(self, inventory: Inventory, paths: list[Path]) -> None:
        """Only for a finished run: another may have been killed before it wrote what it listed."""
        absent = paths and paths[-1].name != inventory.checkpoints[-1]
        if absent and self._run.is_finished:
            newest = self._root / inventory.checkpoints[-1]
            say(f"{newest} is missing. Falling back to the checkpoint before it.")

    def _open(self, path: Path) -> Checkpoint:
        checkpoint = Checkpoint(path)
        if checkpoint.run_id not in (None, self._run_id):
            raise storage.DamagedFileError(path, f"it belongs to run {checkpoint.run_id}")
        return checkpoint

    def _may_delete(self, path: Path) -> bool:
        """A copy of the run shares its links, and may need what was behind them at the start."""
        return self._tag in path.name or not storage.is_behind_link(path, self._root.parent)

    def _prune(self, inventory: Inventory) -> None:
        paths = inventory.checkpoint_paths(self._root)
        kept = [path for path in paths[:-NUM_KEPT] if not self._remove(path)] + paths[-NUM_KEPT:]
        for name in inventory.checkpoints:
            self._remove(_partial(self._root / name))
        inventory.checkpoints = [path.name for path in kept]
        # Without every index, it is not known which replay is spare.
        with contextlib.suppress(storage.DamagedFileError):
            needed = {name for path in kept for name in _names_of(Checkpoint(path).segments)}
            for name in set(inventory.replay) - needed:
                if self._may_delete(segment := self._root / EXPERIENCE / name):
                    storage.remove_files(segment.parent, [name, f"{name}.partial"])
            inventory.replay = sorted(needed)
        self._record(inventory)

    def _remove(self, path: Path) -> bool:
        """False if the checkpoint is being read. Files that others have put in it stay."""
        if not os.path.lexists(path) or not self._may_delete(path):
            return True
        with contextlib.ExitStack() as locks:
            with contextlib.suppress(OSError):
                index = locks.enter_context((path / _INDEX).open("r+b"))
                if not _try_lock(index, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    return False
            own = [_INDEX, *(f"{part}.npz" for part in self._parts), f"weights/{ARRAYS}"]
            own += [f"{name}.partial" for name in own]
            own += [*(f"weights/{name}" for name in format_1.ORBAX_FILES), "weights"]
            storage.remove_files(self._root, [*(f"{path.name}/{name}" for name in own), path.name])
        return True


def _names_of(tags: Mapping[range, str]) -> list[str]:
    return [segment_name(rows.start, rows.stop, tag) for rows, tag in tags.items()]


def _partial(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"partial-{checkpoint.name}")
