"""The pieces of PPO (Schulman et al. 2017) and PPG (Cobbe et al. 2020)."""

import jax
import jax.numpy as jnp
import numpy as np


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    acted: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """GAE (Schulman et al. 2016) over [time, lanes]. `values` has one more row, to bootstrap from.

    An episode's final frame has a row of its own, at which nothing was `acted`. Its advantage of
    zero cuts the sum, while its value serves the step before it unless that `terminated`.
    """
    errors = rewards + gamma * ~terminated * values[1:] - values[:-1]
    advantages = np.zeros(values.shape)
    for time in reversed(range(len(rewards))):
        total = errors[time] + gamma * gae_lambda * advantages[time + 1]
        advantages[time] = np.where(acted[time], total, 0)
    return advantages[:-1]


def clipped_policy_loss(ratio: jax.Array, advantage: jax.Array, clip: float) -> jax.Array:
    """Equation 7 of PPO, negated."""
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def clipped_value_loss(
    value: jax.Array, old_value: jax.Array, target: jax.Array, clip: float | None
) -> jax.Array:
    """The squared error, which stops falling once the value has moved by `clip`."""
    held = value if clip is None else old_value + jnp.clip(value - old_value, -clip, clip)
    return jnp.maximum((value - target) ** 2, (held - target) ** 2)


def entropy(log_probabilities: jax.Array) -> jax.Array:
    return -jnp.sum(jnp.exp(log_probabilities) * log_probabilities, axis=-1)


def kl_divergence(old_log_probabilities: jax.Array, log_probabilities: jax.Array) -> jax.Array:
    """KL(old ‖ new)."""
    difference = old_log_probabilities - log_probabilities
    return jnp.sum(jnp.exp(old_log_probabilities) * difference, axis=-1)


def auxiliary_value_loss(values: jax.Array, target: jax.Array) -> jax.Array:
    """Half the squared error of each of the [..., heads], summed. PPG adds the KL to it."""
    return jnp.sum((values - target[..., None]) ** 2, axis=-1) / 2
