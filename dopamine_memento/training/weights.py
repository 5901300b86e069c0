"""Weights on disk, through Orbax, in a form that any device can read."""

import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from dopamine_memento import machine, storage
from dopamine_memento.interfaces import Tree
from dopamine_memento.messages import UserError

# Orbax does not notice a flipped bit inside an array.
_CHECKSUM = "checksum"


def _by_name(tree: Tree) -> dict[str, Tree]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    return np.array(
        [zlib.crc32(arrays[name].ravel().view(np.uint8).data) for name in sorted(arrays)]
    )


def save_weights(path: Path, weights: Tree) -> None:
    machine.release_free_memory()  # Orbax is about to make copies.
    arrays = {name: np.asarray(leaf) for name, leaf in _by_name(weights).items()}
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise UserError(
                f"Training diverged: {name} is not finite. The last checkpoint is unharmed."
            )
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(path.resolve(), arrays | {_CHECKSUM: _checksum(arrays)}, force=True)
    except ValueError as error:  # How its storage layer reports a full disk.
        raise OSError(f"Cannot write {path}: {error}") from error
    for written in path.rglob("*"):
        storage.sync(written)
    machine.release_free_memory()


def load_weights(path: Path, like: Tree) -> Tree:
    """Reads weights that must have the structure and shapes of `like`."""
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            arrays = dict(checkpointer.restore(path.resolve()))
        intact = np.array_equal(arrays.pop(_CHECKSUM), _checksum(arrays))
    except Exception as error:  # Orbax raises many kinds, plain `Exception` among them.
        raise storage.DamagedFileError(path, "Orbax cannot read it") from error
    if not intact:
        raise storage.DamagedFileError(path, "its checksum does not match")
    wanted = _by_name(like)
    for name in [*wanted, *arrays]:
        there, here = (np.shape(x[name]) if name in x else "absent" for x in (arrays, wanted))
        if there != here:
            raise UserError(
                f"The weights in {path} are of another network shape, agent or optimiser: "
                f"{name} is {there} there and {here} here."
            )
    leaves = [
        jnp.array(arrays[name]) if isinstance(leaf, jax.Array) else np.array(arrays[name])
        for name, leaf in wanted.items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
