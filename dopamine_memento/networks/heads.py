"""Whole networks, from `Inputs` to `Outputs`: a torso under the heads that an agent needs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from dopamine_memento.messages import UserError
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.networks.layers import Initializer, Layer, linear, remember
from dopamine_memento.networks.torsos import to_input

# `head(layer, features, inputs)` gives [batch, units]. `layer(suffix)` is a linear layer with
# those units, and each suffix has its own parameters.
Head = Callable[[Callable[[str], Layer], jax.Array, Inputs], jax.Array]


def linear_head(layer: Callable[[str], Layer], features: jax.Array, inputs: Inputs) -> jax.Array:
    return layer("")(features)


def _refuse_running_statistics(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    result = None if isinstance(module, nn.BatchNorm) else call(*args, **kwargs)
    if isinstance(module, nn.BatchNorm) or (module.scope and "batch_stats" in module.variables):
        raise UserError(
            f"The network's {type(module).__name__} keeps running statistics, which agents do not "
            "update. Use nn.LayerNorm or nn.GroupNorm."
        )
    return result


def run_torso(torso: nn.Module, inputs: Inputs, num_actions: int, *joined: jax.Array) -> Outputs:
    """A torso gets the named arguments that it asks for, and may name outputs of its own."""
    _, *parameters = inspect.signature(torso.__call__).parameters
    offered = {"inputs": inputs, "noise": inputs.noise, "num_actions": num_actions}
    wanted = {name: value for name, value in offered.items() if name in parameters}
    try:
        with nn.intercept_methods(_refuse_running_statistics):
            result = torso(to_input(inputs.frames), *joined, **wanted)
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        cause = str(error).partition(" (https")[0]
        raise UserError(f"A network must be a function of its parameters alone: {cause}") from None
    return Outputs(result if isinstance(result, dict) else {"features": result})


class _Network(nn.Module):
    torso: nn.Module
    num_actions: int
    kernel_init: Initializer
    head_fn: Head
    noise_scale: float

    @nn.nowrap
    def create_head(
        self, name: str, units: int, init: Initializer, inputs: Inputs, noise_scale: float
    ) -> Layer:
        @functools.cache
        def layer(suffix: str) -> Layer:
            # Accelerators round products by default, which would blur the gaps between Q-values.
            return linear(units, init, noise_scale, inputs.noise, name + suffix, "highest")

        return lambda features: self.head_fn(layer, features, inputs)


class ValueNetwork(_Network):
    """Its `action_outputs` are [batch, actions, outputs]: a value, or the logits of its atoms."""

    outputs_per_action: int = 1
    dueling: bool = False

    @nn.compact
    def __call__(self, inputs: Inputs) -> Outputs:
        outputs = run_torso(self.torso, inputs, self.num_actions)

        def rows(name: str, count: int) -> jax.Array:
            units = count * self.outputs_per_action
            head = self.create_head(name, units, self.kernel_init, inputs, self.noise_scale)
            return head(outputs.features).reshape(len(inputs.frames), count, -1)

        values = rows("head", self.num_actions)
        if self.dueling:  # Equation 9 of Wang et al. (2016).
            values = rows("state_value", 1) + values - values.mean(axis=1, keepdims=True)
        return Outputs(outputs, action_outputs=values)


class ActorCritic(_Network):
    """Gives `logits`, `log_probabilities` and `value`, and a recurrent policy's new `memory`.

    `auxiliary_values` is [batch, heads]: what PPG's auxiliary phase fits, never detached. With a
    `value_torso`, the value head on the policy's torso serves that phase alone.
    """

    policy_init: Initializer
    value_torso: nn.Module | None
    sees_previous_action: bool
    detach_value: bool
    value_noise_scale: float

    @nn.compact
    def __call__(self, inputs: Inputs) -> Outputs:
        joined = []
        if self.sees_previous_action:
            joined.append(jax.nn.one_hot(inputs.previous_action, self.num_actions))
        outputs = run_torso(self.torso, inputs, self.num_actions, *joined)
        if inputs.memory is not None:
            outputs["memory"] = remember(outputs.features, inputs.memory, inputs.is_first)
            _, outputs["features"] = jnp.split(outputs.memory, 2, axis=-1)
        features = outputs.features
        policy_head = self.create_head(
            "policy", self.num_actions, self.policy_init, inputs, self.noise_scale
        )
        logits = policy_head(features)
        of_value = (1, self.kernel_init, inputs, self.value_noise_scale)
        value_head = self.create_head("value", *of_value)
        values = [value_head(features)]
        if self.value_torso is not None:
            own_head = self.create_head("separate_value", *of_value)
            own = run_torso(self.value_torso, inputs, self.num_actions, *joined)
            values.append(own_head(own.features))
        value = value_head(jax.lax.stop_gradient(features)) if self.detach_value else values[-1]
        return Outputs(
            outputs,
            logits=logits,
            log_probabilities=jax.nn.log_softmax(logits),
            value=value[:, 0],
            auxiliary_values=jnp.hstack(values),
        )
