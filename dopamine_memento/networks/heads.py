"""Whole networks: a torso under the outputs that an agent needs."""

from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from dopamine_memento.networks.torsos import Initializer, to_input

ValueHead = Literal["shared", "detached", "separate"]


def _output_layer(units: int, kernel_init: Initializer, name: str) -> nn.Dense:
    # Accelerators round products by default, which would blur the small gaps between Q-values.
    return nn.Dense(units, kernel_init=kernel_init, precision="highest", name=name)


class ValueNetwork(nn.Module):
    """[batch, stack, *frame] to [batch, actions, outputs]: a value, or the logits of its atoms."""

    torso: nn.Module
    num_actions: int
    outputs_per_action: int
    kernel_init: Initializer

    @nn.compact
    def __call__(self, stacks: jax.Array) -> jax.Array:
        head = _output_layer(self.num_actions * self.outputs_per_action, self.kernel_init, "head")
        return head(self.torso(to_input(stacks))).reshape(len(stacks), self.num_actions, -1)


class Prediction(NamedTuple):
    log_probabilities: jax.Array  # [batch, actions]
    value: jax.Array  # [batch]
    auxiliary_values: jax.Array  # [batch, heads]: what PPG's auxiliary phase fits, never detached.


class ActorCritic(nn.Module):
    """With a `value_torso`, the head on the policy's torso serves the auxiliary phase alone."""

    torso: nn.Module
    value_torso: nn.Module | None
    num_actions: int
    sees_previous_action: bool
    detach_value: bool
    kernel_init: Initializer
    policy_init: Initializer

    @nn.compact
    def __call__(self, stacks: jax.Array, previous_action: jax.Array) -> Prediction:
        inputs = [to_input(stacks)]
        if self.sees_previous_action:
            inputs.append(jax.nn.one_hot(previous_action, self.num_actions))
        features = self.torso(*inputs)
        logits = _output_layer(self.num_actions, self.policy_init, "policy")(features)
        head = _output_layer(1, self.kernel_init, "value")
        values = [head(features)]
        if self.value_torso is not None:
            own_head = _output_layer(1, self.kernel_init, "separate_value")
            values.append(own_head(self.value_torso(*inputs)))
        value = head(jax.lax.stop_gradient(features)) if self.detach_value else values[-1]
        return Prediction(jax.nn.log_softmax(logits), value[:, 0], jnp.hstack(values))
