"""Augmentations, as pure functions of a key and [batch, stack, height, width, ...] images."""

from collections.abc import Callable

import gin
import jax
import jax.numpy as jnp

from dopamine_memento.interfaces import CountOrZero

Augmentation = Callable[[jax.Array, jax.Array], jax.Array]


def shift(stack: jax.Array, offset: jax.Array, limit: int) -> jax.Array:
    """Moves [stack, height, width, ...] down and right by `offset`, and fills with zeros."""
    channels = stack.ndim - 3
    padded = jnp.pad(stack, [(0, 0), (limit, limit), (limit, limit), *[(0, 0)] * channels])
    corner = jnp.pad(limit - offset, (1, channels))
    return jax.lax.dynamic_slice(padded, corner, stack.shape)


@gin.configurable(module="augmentations", allowlist=["max_pixels"])
def translate(key: jax.Array, images: jax.Array, max_pixels: CountOrZero = 5) -> jax.Array:
    """Shifts each stack by 0 to `max_pixels` along each axis, with a random sign."""
    size_key, sign_key = jax.random.split(key)
    sizes = jax.random.randint(size_key, (len(images), 2), 0, max_pixels + 1)
    offsets = sizes * jax.random.rademacher(sign_key, sizes.shape)
    return jax.vmap(lambda stack, offset: shift(stack, offset, max_pixels))(images, offsets)
