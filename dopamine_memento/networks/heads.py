"""Whole networks: a torso under the outputs that an agent needs."""

import math
from typing import Any, Literal, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from dopamine_memento.interfaces import Tree
from dopamine_memento.messages import UserError
from dopamine_memento.networks.layers import Initializer, Layer, linear, remember
from dopamine_memento.networks.torsos import to_input

ValueHead = Literal["shared", "detached", "separate"]

# Accelerators round products by default, which would blur the small gaps between Q-values.
_PRECISION = "highest"


def _features(torso: nn.Module, noise: jax.Array | None, *inputs: jax.Array) -> jax.Array:
    """A user's own module need not know of noise."""
    try:
        with nn.intercept_methods(_refuse_running_statistics):
            return torso(*inputs) if noise is None else torso(*inputs, noise=noise)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        cause = str(error).partition(" (https")[0]
        raise UserError(f"A network must be a function of its parameters alone: {cause}") from None


def _refuse_running_statistics(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    result = None if isinstance(module, nn.BatchNorm) else call(*args, **kwargs)
    if isinstance(module, nn.BatchNorm) or (module.scope and "batch_stats" in module.variables):
        raise UserError(
            f"The network's {type(module).__name__} keeps running statistics, which agents do not "
            "update. Use nn.LayerNorm or nn.GroupNorm."
        )
    return result


class ValueNetwork(nn.Module):
    """[batch, stack, *frame] to [batch, actions, outputs]: a value, or the logits of its atoms."""

    torso: nn.Module
    num_actions: int
    outputs_per_action: int
    kernel_init: Initializer
    dueling: bool = False
    noise_scale: float = 0.0

    @nn.compact
    def __call__(self, stacks: jax.Array, noise: jax.Array | None = None) -> jax.Array:
        features = _features(self.torso, noise, to_input(stacks))

        def head(name: str, count: int) -> jax.Array:
            units = count * self.outputs_per_action
            layer = linear(units, self.kernel_init, self.noise_scale, noise, name, _PRECISION)
            return layer(features).reshape(len(stacks), count, -1)

        outputs = head("head", self.num_actions)
        if self.dueling:  # Equation 9 of Wang et al. (2016).
            return head("state_value", 1) + outputs - outputs.mean(axis=1, keepdims=True)
        return outputs


class SoftActorCritic(nn.Module):
    """Three networks, as [batch, actions, 3]: two critics' values, and the policy's logits."""

    first_critic: ValueNetwork
    second_critic: ValueNetwork
    actor: ValueNetwork
    initial_temperature: float

    @nn.compact
    def __call__(self, stacks: jax.Array, noise: jax.Array | None = None) -> jax.Array:
        self.param("log_temperature", lambda _: jnp.float32(math.log(self.initial_temperature)))
        networks = (self.first_critic, self.second_critic, self.actor)
        return jnp.concatenate([network(stacks) for network in networks], axis=-1)


class Carried(NamedTuple):
    """What some policies take besides their inputs; None for those that do not."""

    noise: Tree = None  # [steps], seeds
    memory: Tree = None  # [sequences, 2 × units], before each sequence's first step
    is_first: Tree = None  # [steps]


NOTHING_CARRIED = Carried()


class Prediction(NamedTuple):
    log_probabilities: jax.Array  # [batch, actions]
    value: jax.Array  # [batch]
    auxiliary_values: jax.Array  # [batch, heads]: what PPG's auxiliary phase fits, never detached.
    memory: Tree = None  # [batch, 2 × units], after each step


class ActorCritic(nn.Module):
    """With a `value_torso`, the head on the policy's torso serves the auxiliary phase alone."""

    torso: nn.Module
    value_torso: nn.Module | None
    num_actions: int
    sees_previous_action: bool
    detach_value: bool
    kernel_init: Initializer
    policy_init: Initializer
    noise_scale: float = 0.0

    @nn.compact
    def __call__(
        self, stacks: jax.Array, previous_action: jax.Array, carried: Carried = NOTHING_CARRIED
    ) -> Prediction:
        def head(name: str, units: int, init: Initializer) -> Layer:
            return linear(units, init, self.noise_scale, carried.noise, name, _PRECISION)

        inputs = [to_input(stacks)]
        if self.sees_previous_action:
            inputs.append(jax.nn.one_hot(previous_action, self.num_actions))
        features, memory = _features(self.torso, carried.noise, *inputs), None
        if carried.memory is not None:
            memory = remember(features, carried.memory, carried.is_first)
            _, features = jnp.split(memory, 2, axis=-1)
        logits = head("policy", self.num_actions, self.policy_init)(features)
        value_head = head("value", 1, self.kernel_init)
        values = [value_head(features)]
        if self.value_torso is not None:
            own_features = _features(self.value_torso, carried.noise, *inputs)
            values.append(head("separate_value", 1, self.kernel_init)(own_features))
        value = value_head(jax.lax.stop_gradient(features)) if self.detach_value else values[-1]
        return Prediction(jax.nn.log_softmax(logits), value[:, 0], jnp.hstack(values), memory)
