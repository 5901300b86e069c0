"""The Q-learning loss (Mnih et al. 2015; equation 2 of Fedus et al. 2020)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp


def huber(error: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(error) <= 1, error**2 / 2, jnp.abs(error) - 0.5)


def squared(error: jax.Array) -> jax.Array:
    """Without a factor of ½, as in Dopamine."""
    return error**2


@dataclasses.dataclass(frozen=True)
class TDLoss:
    """A `ValueLoss` on one value per action."""

    penalty: Callable[[jax.Array], jax.Array]
    outputs_per_action = 1

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs[..., 0]

    def target(self, next_output: jax.Array, reward: jax.Array, discount: jax.Array) -> jax.Array:
        return reward + discount * next_output

    def __call__(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return self.penalty(target[0] - output[0])

    def floor(self, target: jax.Array) -> jax.Array:
        return jnp.zeros(())
