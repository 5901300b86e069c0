"""The few places where the CPU and accelerators want different treatment."""

import math
import os
import platform
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs

from dopamine_memento import machine
from dopamine_memento.interfaces import Tree

# Set to 1, it makes the CPU take the accelerator's path, which is slow there but can be tested.
FORCE_VARIABLE = "DOPAMINE_MEMENTO_ACCELERATOR_PATH"
# The rest of the device's free memory is left for activations and the compiler's scratch space.
_STORAGE_SHARE = 0.7
_CACHE_BYTES = 2**30
_NVIDIA_DRIVER = Path("/dev/nvidiactl")

Update = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
Prepare = Callable[[Tree, Tree, Tree], Tree]


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _is_forced() -> bool:
    return os.environ.get(FORCE_VARIABLE) == "1" and not has_accelerator()


def on_accelerator() -> bool:
    """Whether functions take the forms that suit an accelerator."""
    return has_accelerator() or _is_forced()


def fits_on_accelerator(num_bytes: int) -> bool:
    if _is_forced():  # The host then holds both copies.
        return 2 * num_bytes < _STORAGE_SHARE * machine.usable_memory_bytes()
    stats = jax.local_devices()[0].memory_stats() if on_accelerator() else None
    if not stats or "bytes_limit" not in stats:
        return False
    return num_bytes < _STORAGE_SHARE * (stats["bytes_limit"] - stats["bytes_in_use"])


def enable_compilation_cache() -> None:
    """Spares each stage and resume its compiling, unless the user has set up JAX's cache."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # CPU code is built for one processor and core count, and a cluster shares its homes.
        host = f"{platform.node()}-{machine.usable_cores()}"
        folder = platformdirs.user_cache_path("dopamine_memento") / host
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def describe_device() -> str:
    kind = jax.local_devices()[0].device_kind
    if _is_forced():
        kind += ", on the accelerator's path"
    if not has_accelerator() and _NVIDIA_DRIVER.exists():
        return f"{kind} (JAX is not using this machine's NVIDIA GPU: pip install 'jax[cuda12]')"
    return kind


@jax.jit
def copy(tree: Tree) -> Tree:
    """Updates consume the buffers that they are given, so nothing else may share them."""
    return jax.tree.map(jnp.copy, tree)


def initialise(
    init: Callable[[jax.Array, int], Tree], rng: np.random.Generator, stack_size: int
) -> Tree:
    """A learner's first weights, unless they would not fit."""
    key, compiled = jax.random.key(rng.integers(2**31)), jax.jit(init, static_argnums=1)
    shapes = jax.tree.leaves(compiled.eval_shape(key, stack_size))
    num_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in shapes)
    machine.check_memory("The network", num_bytes, "create_torso.width, or its units or filters")
    return compiled(key, stack_size)


def draw_seeds(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """For JAX's keys. They come from the host, so that one generator's state is all to save."""
    return rng.integers(2**31, size=shape, dtype=np.int32)


def _unchanged(state: Tree, shared: Tree, item: Tree) -> Tree:
    return item


def compile_block(update: Update, prepare: Prepare = _unchanged, ahead: bool = True) -> Update:
    """Compiles `state, output = update(state, shared, prepare(state, shared, item))` over items.

    The result takes `(state, shared, items)`, with items stacked on a first axis, consumes `state`
    and returns the new state and the stacked outputs. `ahead` promises that `prepare` reads only
    parts of the state that `update` leaves alone.

    An accelerator is bound by launches, so it gets one scan, with all items prepared ahead. On
    the CPU, convolution gradients run ten times slower inside a scan, so it gets a call per item.
    """

    def both(state: Tree, shared: Tree, item: Tree) -> tuple[Tree, Tree]:
        return update(state, shared, prepare(state, shared, item))

    def scan(state: Tree, shared: Tree, items: Tree) -> tuple[Tree, Tree]:
        if ahead:
            items = jax.vmap(prepare, in_axes=(None, None, 0))(state, shared, items)
        rest = update if ahead else both
        return jax.lax.scan(lambda state, item: rest(state, shared, item), state, items)

    if on_accelerator():
        return jax.jit(scan, donate_argnums=0)

    update_once = jax.jit(both, donate_argnums=0)

    def loop(state: Tree, shared: Tree, items: Tree) -> tuple[Tree, Tree]:
        columns, structure = jax.tree.flatten(jax.device_get(items))
        outputs = []
        for item in zip(*columns, strict=True):
            state, output = update_once(state, shared, jax.tree.unflatten(structure, item))
            outputs.append(output)
        return state, jax.tree.map(lambda *values: np.stack(values), *outputs)

    return loop
