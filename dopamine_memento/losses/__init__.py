"""Pure, per-example losses."""

from typing import Protocol

import jax


class ValueLoss(Protocol):
    """How a value agent reads its network's outputs, and what it fits them to."""

    @property
    def outputs_per_action(self) -> int: ...

    def q_values(self, outputs: jax.Array) -> jax.Array:
        """[..., actions, outputs] to [..., actions]."""

    def target(self, next_output: jax.Array, reward: jax.Array, discount: jax.Array) -> jax.Array:
        """The Bellman target [outputs], from the next action's output [outputs]."""

    def __call__(self, output: jax.Array, target: jax.Array) -> jax.Array:
        """The scalar loss of the taken action's output [outputs]."""

    def floor(self, target: jax.Array) -> jax.Array:
        """The lowest loss that this target allows."""
