"""Compiles functions of stored batches. Frames are looked up here, so learners never meet slots."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, subjaxprs

from dopamine_memento import devices
from dopamine_memento.interfaces import Tree
from dopamine_memento.replay.frames import look_up, mirror_of

# `update(state, batch, shared)` gives the new state and an output.
Update = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]


@jax.jit
def _stack(trees: Tree) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _convolves(jaxpr: Jaxpr) -> bool:
    primitives = (equation.primitive for equation in jaxpr.eqns)
    return jax.lax.conv_general_dilated_p in primitives or any(map(_convolves, subjaxprs(jaxpr)))


def compile_on_batch(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`jax.jit` for `function(params, batch, ...)`."""

    @jax.jit(compiler_options=devices.compiler_options())
    def on_batch(mirror: Tree, params: Tree, batch: Tree, *rest: Tree) -> Tree:
        return function(params, look_up(batch, mirror), *rest)

    return lambda params, batch, *rest: on_batch(mirror_of(batch), params, batch, *rest)


def compile_block(update: Update, targets: Callable[[Tree, Tree], Tree] | None = None) -> Update:
    """Compiles `update` over batches that are stacked on a first axis.

    The result consumes its `state`, and stacks the outputs. `targets(state, batch)` may fill in
    each batch's `target` ahead, and so must read only what `update` leaves alone.

    Each call has a fixed cost, so a block is one scan. But on the CPU, convolution gradients run
    ten times slower inside a scan, so an update with a convolution gets a call per batch.
    """
    jit = functools.partial(jax.jit, donate_argnums=0, compiler_options=devices.compiler_options())

    @jax.jit  # So that it is traced only once.
    def step(state: Tree, batch: Tree, shared: Tree, mirror: Tree) -> tuple[Tree, Tree]:
        return update(state, look_up(batch, mirror), shared)

    @jit
    def scan(state: Tree, batches: Tree, shared: Tree, mirror: Tree) -> tuple[Tree, Tree]:
        if targets and devices.on_accelerator():
            ahead = jax.vmap(lambda batch: targets(state, look_up(batch, mirror)))(batches)
            batches = batches._replace(target=ahead)
        return jax.lax.scan(lambda state, batch: step(state, batch, shared, mirror), state, batches)

    update_once = jit(step)

    def loop(state: Tree, batches: Tree, shared: Tree, mirror: Tree) -> tuple[Tree, Tree]:
        columns, structure = jax.tree.flatten(batches)
        outputs = []
        for row in zip(*columns, strict=True):
            state, output = update_once(state, jax.tree.unflatten(structure, row), shared, mirror)
            outputs.append(output)
        return state, _stack(outputs)

    form: Callable[..., tuple[Tree, Tree]] | None = scan if devices.on_accelerator() else None

    def block(state: Tree, batches: Tree, shared: Tree) -> tuple[Tree, Tree]:
        nonlocal form
        mirror = mirror_of(batches)
        if form is None:
            first = jax.tree.map(lambda column: column[0], batches)
            form = loop if _convolves(step.trace(state, first, shared, mirror).jaxpr) else scan
        return form(state, batches, shared, mirror)

    return block
