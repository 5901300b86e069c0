"""Whole networks: a torso under the outputs that an agent needs."""

import flax.linen as nn
import jax

from dopamine_memento.networks.torsos import Initializer, to_input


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
