"""Weights on disk: a folder with one file of named arrays, which any device can read."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento import machine
from dopamine_memento.interfaces import Tree
from dopamine_memento.messages import UserError
from dopamine_memento.store import format_1, storage
from dopamine_memento.store.run_directory import RunDirectory

ARRAYS = "arrays.npz"
AVERAGE = "average"  # The part that holds a running average, which a reader may leave unused.


def by_name(tree: Tree) -> dict[str, Tree]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _run_around(path: Path) -> RunDirectory | None:
    """A run keeps weights two folders down, or three in a checkpoint."""
    return next((run for run in map(RunDirectory, path.parents[1:3]) if run.exists), None)


def save_weights(path: Path, weights: Tree) -> None:
    """Writes them with the id of the run that they lie in, and reads them back."""
    machine.release_free_memory()  # Reading back makes a copy.
    arrays = {name: np.asarray(leaf) for name, leaf in by_name(weights).items()}
    for name, array in arrays.items():
        if jnp.issubdtype(array.dtype, jnp.floating) and not np.isfinite(array).all():
            raise UserError(
                f"Training diverged: {name} is not finite. The last checkpoint is unharmed."
            )
    run = _run_around(path)
    # An .npz file keeps the bytes of a bfloat16 array, but not its type.
    dtypes = {name: array.dtype.name for name, array in arrays.items()}
    path.mkdir(parents=True, exist_ok=True)
    storage.save_tree(path / ARRAYS, {"run_id": run and run.id, "dtypes": dtypes, "arrays": arrays})
    storage.sync(path)
    read_arrays(path)
    machine.release_free_memory()


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Stored weights by name, such as `agent.params.params.torso.Dense_0.bias`."""
    run = _run_around(path)
    if any(path.glob("*ocdbt*")) and (not run or run.inventory().began_in_format_1):
        return format_1.read_weights(path)
    stored = storage.load_tree(path / ARRAYS)
    try:
        if run and stored["run_id"] != run.id:
            raise storage.DamagedFileError(path, f"it belongs to run {stored['run_id']}")
        return {
            name: array.view(stored["dtypes"][name]) for name, array in stored["arrays"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        raise storage.DamagedFileError(path, "it holds no weights") from None


def check_fit(arrays: dict[str, Tree], like: Tree, what: str, may_add: bool = False) -> None:
    wanted = by_name(like)
    needed = [name for name in arrays if not name.startswith(f"{AVERAGE}.")]
    for name in [*needed, *([] if may_add else wanted)]:
        there, here = (np.shape(x[name]) if name in x else "absent" for x in (arrays, wanted))
        if there != here:
            raise UserError(
                f"{what} are of another network shape, agent or optimiser: "
                f"{name} is {there} there and {here} here."
            )


def arrange(arrays: dict[str, np.ndarray], like: Tree, path: Path, may_add: bool = False) -> Tree:
    """Named arrays from `path` as a tree, which must have the structure and shapes of `like`.

    With `may_add`, what `like` has beyond the arrays keeps its values.
    """
    check_fit(arrays, like, f"The weights in {path}", may_add)
    leaves = [
        (jnp if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) else np).array(
            arrays.get(name, leaf)
        )
        for name, leaf in by_name(like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
