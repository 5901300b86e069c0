"""Soft Actor-Critic for discrete actions (Christodoulou 2019)."""

import dataclasses
import math
from typing import Literal

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
import optax

from dopamine_memento.agents.agent import Weights
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.interfaces import Count, Fraction, Positive, Tree
from dopamine_memento.losses import policy, td
from dopamine_memento.networks import torsos
from dopamine_memento.networks.heads import ValueNetwork
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay.ring import Transitions


class SoftActorCritic(nn.Module):
    """Three networks. `critics` is [batch, actions, 2], and `features` are the actor's."""

    first_critic: ValueNetwork
    second_critic: ValueNetwork
    actor: ValueNetwork
    initial_temperature: float

    @nn.compact
    def __call__(self, inputs: Inputs) -> Outputs:
        self.param("log_temperature", lambda _: jnp.float32(math.log(self.initial_temperature)))
        both = [critic(inputs).action_outputs for critic in (self.first_critic, self.second_critic)]
        critics, outputs = jnp.concatenate(both, axis=-1), self.actor(inputs)
        logits = outputs.pop("action_outputs")[..., 0]
        return Outputs(
            outputs,
            critics=critics,
            q_values=critics.min(axis=-1),
            logits=logits,
            log_probabilities=jax.nn.log_softmax(logits),
        )


def soft_value(
    log_probabilities: jax.Array, q_values: jax.Array, temperature: jax.Array
) -> jax.Array:
    """π·(Q − α log π), over the last axis. The critics bootstrap from it; the actor climbs it."""
    terms = q_values - temperature * log_probabilities
    return jnp.sum(jnp.exp(log_probabilities) * terms, axis=-1)


def _critic_losses(outputs: Outputs, batch: Transitions) -> jax.Array:
    return td.squared(batch.target - td.of_actions(outputs.critics, batch.action)).mean(axis=-1)


@gin.configurable(denylist=["run"])
@dataclasses.dataclass(eq=False)
class SACAgent(ReplayAgent):
    """It acts at random until it learns, and then by its policy.

    Args:
        initial_temperature: The first weight of the entropy.
        target_entropy_share: The entropy that the temperature aims for, as a share of a uniform
            policy's.
    """

    # Longer returns would have to count the entropy along the way.
    update_horizon: Literal[1] = 1
    epsilon_train: Fraction = 0.0
    epsilon_decay_period: Count = 1
    initial_temperature: Positive = 1.0
    target_entropy_share: Fraction = 0.98

    draws_noise = True  # For sampling actions.

    def create_model(self) -> SoftActorCritic:
        init, actions = torsos.XAVIER_UNIFORM, self.spec.num_actions
        first, second, actor = (
            ValueNetwork(torsos.create_torso(self.network, init), actions, init, self.run.head, 0)
            for _ in range(3)
        )
        return SoftActorCritic(first, second, actor, self.initial_temperature)

    def act(self, params: Tree, inputs: Inputs) -> Outputs:
        """Training samples an action, and evaluation takes the likeliest."""
        outputs = self.apply(params, inputs)
        if inputs.noise is None:
            return Outputs(outputs, action=outputs.log_probabilities.argmax(axis=-1))
        keys, sample = jax.vmap(jax.random.key)(inputs.noise), jax.vmap(jax.random.categorical)
        return Outputs(outputs, action=sample(keys, outputs.log_probabilities))

    def targets(self, weights: Weights, batch: Transitions) -> jax.Array:
        q_values = self.apply(weights.target, batch.next_observation).q_values
        log_probabilities = self.apply(weights.params, batch.next_observation).log_probabilities
        temperature = jnp.exp(weights.params["params"]["log_temperature"])
        next_value = soft_value(log_probabilities, q_values, temperature)
        return (batch.reward + batch.discount * next_value)[:, None]

    def losses(self, params: Tree, batch: Transitions) -> jax.Array:
        return _critic_losses(self.apply(params, batch.observation), batch)

    def update(
        self, weights: Weights, batch: Transitions, states: Tree = None
    ) -> tuple[Weights, Tree]:
        terms = self.bind_terms(batch.seed, states)
        batch = terms.rewrite(batch)
        batch = batch._replace(target=self.targets(weights, batch))
        target_entropy = self.target_entropy_share * math.log(self.spec.num_actions)

        def objective(params: Tree) -> tuple[jax.Array, Tree]:
            outputs = self.apply(params, batch.observation)
            losses = _critic_losses(outputs, batch)
            loss = jnp.mean(batch.importance * losses)
            log_temperature = params["params"]["log_temperature"]
            q_values, alpha = jax.lax.stop_gradient((outputs.q_values, jnp.exp(log_temperature)))
            policy_loss = -soft_value(outputs.log_probabilities, q_values, alpha).mean()
            entropy = policy.entropy(outputs.log_probabilities).mean()
            # This raises the temperature while the entropy is under its target.
            temperature_loss = log_temperature * jax.lax.stop_gradient(entropy - target_entropy)
            extra_loss, statistics = terms(params, batch, outputs)
            statistics |= {"loss": loss, "policy_loss": policy_loss}
            statistics |= {"entropy": entropy, "temperature": alpha}
            total = loss + policy_loss + temperature_loss + extra_loss
            return total, (losses, q_values, statistics)

        weights, gradients, (losses, q_values, statistics) = self.descend(weights, objective)
        if self.run.debug:
            statistics["q_value"] = td.of_actions(q_values[..., None], batch.action).mean()
            statistics["gradient_norm"] = optax.tree.norm(gradients)
        return weights, (losses, statistics)
