"""Soft Actor-Critic for discrete actions (Christodoulou 2019)."""

import jax
import jax.numpy as jnp

from dopamine_memento.losses.td import TDLoss, squared


def soft_value(
    log_probabilities: jax.Array, q_values: jax.Array, temperature: jax.Array
) -> jax.Array:
    """π·(Q − α log π), over the last axis. The critics bootstrap from it; the actor climbs it."""
    terms = q_values - temperature * log_probabilities
    return jnp.sum(jnp.exp(log_probabilities) * terms, axis=-1)


def temperature_loss(log_temperature: jax.Array, entropy: jax.Array, target: float) -> jax.Array:
    """Raises α while the entropy is under its target."""
    return log_temperature * jax.lax.stop_gradient(entropy - target)


class TwinLoss(TDLoss):
    """A `ValueLoss` on two critics' values, which a policy's logit follows."""

    def __init__(self) -> None:
        super().__init__(squared)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return outputs[..., :2].min(axis=-1)

    def __call__(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return self.penalty(target - output[:2]).mean()
