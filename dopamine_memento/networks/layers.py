"""The layers that the alternatives to the winning recipe add."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from dopamine_memento.networks.products import dense_product

Initializer = jax.nn.initializers.Initializer
Layer = Callable[[jax.Array], jax.Array]
_Dense = functools.partial(nn.Dense, dot_general=dense_product)


def factorised_noise(key: jax.Array, size: int) -> jax.Array:
    """f(ε) = sgn(ε) √|ε| of unit Gaussians."""
    gaussian = jax.random.normal(key, (size,))
    return jnp.sign(gaussian) * jnp.sqrt(jnp.abs(gaussian))


class NoisyDense(nn.Module):
    """Fortunato et al. (2018), with factorised noise: w = μ + σ f(ε_in) f(ε_out).

    The noise scales inputs and outputs, and is never made into a matrix, so every example can
    have its own at no further cost.
    """

    units: int
    initial_scale: float  # σ₀
    precision: str | None = None

    @nn.compact
    def __call__(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        """`noise` holds a seed for each example, or one for all. None gives the mean weights."""
        inputs, bound = x.shape[-1], 1 / math.sqrt(x.shape[-1])

        def uniform(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> jax.Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        def dense(name: str, init: Any) -> nn.Dense:
            options = {"kernel_init": init, "bias_init": init, "precision": self.precision}
            return _Dense(self.units, name=name, **options)

        mean = dense("mean", uniform)(x)
        deviation = dense("deviation", nn.initializers.constant(self.initial_scale * bound))
        if noise is None:
            if self.is_initializing():
                deviation(x)
            return mean
        layer = zlib.crc32("/".join(self.path).encode())
        factors = jax.vmap(
            lambda seed: factorised_noise(
                jax.random.fold_in(jax.random.key(seed), layer), inputs + self.units
            )
        )(noise)
        return mean + deviation(x * factors[:, :inputs]) * factors[:, inputs:]


def linear(
    units: int,
    kernel_init: Initializer,
    noise_scale: float,
    noise: jax.Array | None,
    name: str | None = None,
    precision: str | None = None,
    dtype: Any = None,
) -> Layer:
    """A dense layer of the calling module, which is noisy unless `noise_scale` is 0."""
    if noise_scale:
        return functools.partial(NoisyDense(units, noise_scale, precision, name=name), noise=noise)
    return _Dense(units, dtype=dtype, kernel_init=kernel_init, precision=precision, name=name)


class _MemoryStep(nn.Module):
    @nn.compact
    def __call__(
        self, memory: jax.Array, features: jax.Array, is_first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        cell, hidden = jnp.split(jnp.where(is_first[:, None], 0, memory), 2, axis=-1)
        carry, _ = nn.OptimizedLSTMCell(hidden.shape[-1])((cell, hidden), features)
        return (jnp.hstack(carry),) * 2


def remember(features: jax.Array, memory: jax.Array, is_first: jax.Array) -> jax.Array:
    """An LSTM that forgets at each episode's start. Returns the memory after each step.

    The steps are one sequence after another, each of which begins with its row of `memory`. A
    memory is the cell's state, then its output.
    """
    scan = nn.scan(
        _MemoryStep,
        variable_broadcast="params",
        split_rngs={"params": False},
        in_axes=1,
        out_axes=1,
    )
    sequences = features.reshape(len(memory), -1, features.shape[-1])
    _, memories = scan(name="memory")(memory, sequences, is_first.reshape(len(memory), -1))
    return memories.reshape(len(features), -1)
