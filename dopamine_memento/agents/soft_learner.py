"""Discrete Soft Actor-Critic: the value learner, with a policy and a temperature."""

import dataclasses

import jax
import jax.numpy as jnp

from dopamine_memento.agents.value_learner import Statistics, ValueLearner, ValueWeights
from dopamine_memento.interfaces import Tree
from dopamine_memento.losses import policy, soft
from dopamine_memento.replay.frames import Stacks


def _log_probabilities(outputs: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(outputs[..., 2])


def _log_temperature(params: Tree) -> jax.Array:
    return params["params"]["log_temperature"]


@dataclasses.dataclass(frozen=True)
class SoftLearner(ValueLearner):
    """Its network is a `SoftActorCritic`. Its only noise is that of sampling actions."""

    target_entropy: float = 0.0

    @property
    def draws_noise(self) -> bool:
        return True

    @property
    def targets_follow_online(self) -> bool:
        return True

    def choose(self, params: Tree, stacks: jax.Array, noise: Tree) -> jax.Array:
        logits = _log_probabilities(self.outputs(params, None, Stacks(None, stacks)))
        if noise is None:
            return logits.argmax(axis=-1)
        return jax.vmap(jax.random.categorical)(jax.vmap(jax.random.key)(noise), logits)

    def next_output(
        self, weights: ValueWeights, mirror: Tree, stacks: Stacks, noise: Tree
    ) -> jax.Array:
        q_values = self.loss.q_values(self.outputs(weights.target, mirror, stacks))
        log_probabilities = _log_probabilities(self.outputs(weights.online, mirror, stacks))
        temperature = jnp.exp(_log_temperature(weights.online))
        return soft.soft_value(log_probabilities, q_values, temperature)[:, None]

    def further_loss(self, params: Tree, outputs: jax.Array) -> tuple[jax.Array, Statistics]:
        log_probabilities, log_temperature = _log_probabilities(outputs), _log_temperature(params)
        q_values, temperature = jax.lax.stop_gradient(
            (self.loss.q_values(outputs), jnp.exp(log_temperature))
        )
        policy_loss = -soft.soft_value(log_probabilities, q_values, temperature).mean()
        entropy = policy.entropy(log_probabilities).mean()
        loss = policy_loss + soft.temperature_loss(log_temperature, entropy, self.target_entropy)
        return loss, {"policy_loss": policy_loss, "entropy": entropy, "temperature": temperature}
