"""A dense layer's product, in the form whose gradient the CPU computes fastest."""

from typing import Any

import jax

from dopamine_memento import devices


@jax.custom_jvp
def _multiply_few_rows(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


@_multiply_few_rows.defjvp
def _(inputs: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_change, kernel_change) = inputs, changes
    # The gradients are these products' transposes. XLA would fold away the `.T`s if it could.
    keep = jax.lax.optimization_barrier
    through_x = keep(kernel.T @ keep(x_change.T)).T
    return x @ kernel, through_x + keep(x.T).T @ kernel_change


def dense_product(x: jax.Array, kernel: jax.Array, dimensions: Any, **options: Any) -> jax.Array:
    """`lax.dot_general` for `nn.Dense`.

    For a small batch, Eigen finds `kernel @ gradient.T` up to seven times as fast as
    `gradient @ kernel.T`, which is the form that differentiation gives. The CPU's products have
    only one precision, so `options` do not matter there.
    """
    if x.ndim == 2 and len(x) < kernel.shape[1] and not devices.on_accelerator():
        return _multiply_few_rows(x, kernel)
    return jax.lax.dot_general(x, kernel, dimensions, **options)
