"""Snapshots as portable files."""

from pathlib import Path

from dopamine_memento.interfaces import Snapshot
from dopamine_memento.messages import UserError
from dopamine_memento.store import storage


def save(snapshot: Snapshot, path: Path) -> None:
    storage.save_tree(path, vars(snapshot), compress=True)


def load(path: Path) -> Snapshot:
    try:
        return Snapshot(**storage.load_tree(path))
    except TypeError:
        raise UserError(f"{path} is not a snapshot.") from None
