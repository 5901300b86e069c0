"""Penalties on the temporal-difference error (equation 2 of Fedus et al. 2020)."""

import jax
import jax.numpy as jnp


def huber(error: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(error) <= 1, error**2 / 2, jnp.abs(error) - 0.5)


def squared(error: jax.Array) -> jax.Array:
    """Without a factor of ½, as in Dopamine."""
    return error**2


def of_actions(outputs: jax.Array, actions: jax.Array) -> jax.Array:
    """[batch, actions, outputs] to [batch, outputs]."""
    return jnp.take_along_axis(outputs, actions[:, None, None], axis=1)[:, 0]
