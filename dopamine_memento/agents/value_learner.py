"""The one jitted learner behind DQN, C51 and Rainbow. Everything here is pure."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dopamine_memento.agents.optimizers import descend
from dopamine_memento.interfaces import EnvSpec, Tree
from dopamine_memento.losses import ValueLoss
from dopamine_memento.networks.heads import ValueNetwork
from dopamine_memento.replay.frames import Stacks
from dopamine_memento.replay.ring import Transitions


class ValueWeights(NamedTuple):
    online: Tree
    target: Tree
    optimizer: optax.OptState


class Examples(NamedTuple):
    """Transitions with their Bellman targets: a supervised problem until the next target copy."""

    observation: Stacks
    action: jax.Array
    target: jax.Array  # [batch, outputs]


def _choose(outputs: jax.Array, actions: jax.Array) -> jax.Array:
    """[batch, actions, outputs] to [batch, outputs]."""
    return jnp.take_along_axis(outputs, actions[:, None, None], axis=1)[:, 0]


@dataclasses.dataclass(frozen=True)
class ValueLearner:
    """`mirror` is the device's copy of the frames, or None where batches carry their own."""

    spec: EnvSpec
    network: ValueNetwork
    loss: ValueLoss
    optimizer: optax.GradientTransformation
    diagnostics: bool = False

    def init(self, key: jax.Array, stack_size: int) -> ValueWeights:
        stacks = jnp.zeros((1, stack_size, *self.spec.frame_shape), self.spec.frame_dtype)
        params = self.network.init(key, stacks)
        return ValueWeights(params, jax.tree.map(jnp.copy, params), self.optimizer.init(params))

    def q_values(self, params: Tree, stacks: jax.Array) -> jax.Array:
        return self.loss.q_values(self._outputs(params, None, Stacks(None, stacks)))

    def examples(self, weights: ValueWeights, mirror: Tree, batch: Transitions) -> Examples:
        """The target network both picks the next action and values it."""
        next_outputs = self._outputs(weights.target, mirror, batch.next_observation)
        best = _choose(next_outputs, self.loss.q_values(next_outputs).argmax(axis=-1))
        targets = jax.vmap(self.loss.target)(
            best, jnp.asarray(batch.reward), jnp.asarray(batch.discount)
        )
        return Examples(batch.observation, jnp.asarray(batch.action), targets)

    def losses(self, params: Tree, mirror: Tree, examples: Examples) -> tuple[jax.Array, jax.Array]:
        """The loss of each example, and the output that it was taken from."""
        outputs = _choose(self._outputs(params, mirror, examples.observation), examples.action)
        return jax.vmap(self.loss)(outputs, examples.target), outputs

    def excess_losses(self, params: Tree, mirror: Tree, examples: Examples) -> jax.Array:
        """The same losses, less the part that no network could remove."""
        return self.losses(params, mirror, examples)[0] - jax.vmap(self.loss.floor)(examples.target)

    def update(
        self, weights: ValueWeights, mirror: Tree, examples: Examples, importance: jax.Array
    ) -> tuple[ValueWeights, tuple[jax.Array, dict[str, jax.Array]]]:
        """One gradient step. Also returns each example's loss before it, and statistics."""

        def objective(params: Tree) -> tuple[jax.Array, Tree]:
            losses, outputs = self.losses(params, mirror, examples)
            loss = jnp.mean(importance * losses)
            return loss, (loss, losses, outputs)

        online, optimizer_state, gradients, (loss, losses, outputs) = descend(
            self.optimizer, objective, weights.online, weights.optimizer
        )
        statistics = {"loss": loss}
        if self.diagnostics:
            statistics["q_value"] = self.loss.q_values(outputs).mean()
            statistics["gradient_norm"] = optax.tree.norm(gradients)
        return ValueWeights(online, weights.target, optimizer_state), (losses, statistics)

    def _outputs(self, params: Tree, mirror: Tree, stacks: Stacks) -> Tree:
        return self.network.apply(params, stacks.look_up(mirror, self.spec.frame_shape))
