"""The one jitted learner behind DQN, C51 and Rainbow. Everything here is pure."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dopamine_memento.agents.optimizers import descend
from dopamine_memento.interfaces import EnvSpec, Tree
from dopamine_memento.losses import ValueLoss
from dopamine_memento.replay.frames import Stacks
from dopamine_memento.replay.ring import Transitions

Statistics = dict[str, jax.Array]
# The passes of an update, each of which has its own noise.
PASSES = ("online", "target", "choice")


class ValueWeights(NamedTuple):
    online: Tree
    target: Tree
    optimizer: optax.OptState


class Examples(NamedTuple):
    """Transitions with their Bellman targets: a supervised problem until the next target copy."""

    observation: Stacks
    action: jax.Array
    target: jax.Array  # [batch, outputs]
    noise: Tree = None


def _seed_of(noise: Tree, network_pass: str) -> Tree:
    return None if noise is None else noise[None, PASSES.index(network_pass)]


def _of_actions(outputs: jax.Array, actions: jax.Array) -> jax.Array:
    """[batch, actions, outputs] to [batch, outputs]."""
    return jnp.take_along_axis(outputs, actions[:, None, None], axis=1)[:, 0]


@dataclasses.dataclass(frozen=True)
class ValueLearner:
    """`mirror` is the device's copy of the frames, or None where batches carry their own.

    `noise` holds seeds, or is None for the network's mean weights.
    """

    spec: EnvSpec
    network: nn.Module  # As `ValueNetwork`.
    loss: ValueLoss
    optimizer: optax.GradientTransformation
    diagnostics: bool = False
    double_q: bool = False

    @property
    def draws_noise(self) -> bool:
        return bool(self.network.noise_scale)

    @property
    def targets_follow_online(self) -> bool:
        """If not, the targets of a whole block of updates can be computed ahead."""
        return self.double_q

    def init(self, key: jax.Array, stack_size: int) -> ValueWeights:
        stacks = jnp.zeros((1, stack_size, *self.spec.frame_shape), self.spec.frame_dtype)
        params = self.network.init(key, stacks)
        return ValueWeights(params, jax.tree.map(jnp.copy, params), self.optimizer.init(params))

    def outputs(self, params: Tree, mirror: Tree, stacks: Stacks, noise: Tree = None) -> Tree:
        return self.network.apply(params, stacks.look_up(mirror, self.spec.frame_shape), noise)

    def q_values(self, params: Tree, stacks: jax.Array, noise: Tree = None) -> jax.Array:
        return self.loss.q_values(self.outputs(params, None, Stacks(None, stacks), noise))

    def choose(self, params: Tree, stacks: jax.Array, noise: Tree) -> jax.Array:
        """Each lane's action, with a seed of its own."""
        return self.q_values(params, stacks, noise).argmax(axis=-1)

    def next_output(
        self, weights: ValueWeights, mirror: Tree, stacks: Stacks, noise: Tree
    ) -> jax.Array:
        """The target network values the next action; with double Q, the online one picks it."""
        outputs = judged = self.outputs(weights.target, mirror, stacks, _seed_of(noise, "target"))
        if self.double_q:
            judged = self.outputs(weights.online, mirror, stacks, _seed_of(noise, "choice"))
        return _of_actions(outputs, self.loss.q_values(judged).argmax(axis=-1))

    def examples(
        self, weights: ValueWeights, mirror: Tree, batch: Transitions, noise: Tree = None
    ) -> Examples:
        """Here `noise` has a seed for each of `PASSES`, which the whole batch shares."""
        next_output = self.next_output(weights, mirror, batch.next_observation, noise)
        targets = jax.vmap(self.loss.target)(
            next_output, jnp.asarray(batch.reward), jnp.asarray(batch.discount)
        )
        action = jnp.asarray(batch.action)
        return Examples(batch.observation, action, targets, _seed_of(noise, "online"))

    def losses(self, params: Tree, mirror: Tree, examples: Examples) -> tuple[jax.Array, jax.Array]:
        """The loss of each example, and the outputs for all actions."""
        outputs = self.outputs(params, mirror, examples.observation, examples.noise)
        return jax.vmap(self.loss)(_of_actions(outputs, examples.action), examples.target), outputs

    def excess_losses(self, params: Tree, mirror: Tree, examples: Examples) -> jax.Array:
        """The same losses, less the part that no network could remove."""
        return self.losses(params, mirror, examples)[0] - jax.vmap(self.loss.floor)(examples.target)

    def further_loss(self, params: Tree, outputs: jax.Array) -> tuple[Tree, Statistics]:
        """What a subclass learns besides values, and its statistics."""
        return 0.0, {}

    def update(
        self, weights: ValueWeights, mirror: Tree, examples: Examples, importance: jax.Array
    ) -> tuple[ValueWeights, tuple[jax.Array, Statistics]]:
        """One gradient step. Also returns each example's loss before it, and statistics."""

        def objective(params: Tree) -> tuple[jax.Array, Tree]:
            losses, outputs = self.losses(params, mirror, examples)
            loss = jnp.mean(importance * losses)
            further, statistics = self.further_loss(params, outputs)
            return loss + further, (statistics | {"loss": loss}, losses, outputs)

        online, optimizer_state, gradients, (statistics, losses, outputs) = descend(
            self.optimizer, objective, weights.online, weights.optimizer
        )
        if self.diagnostics:
            statistics["q_value"] = self.loss.q_values(_of_actions(outputs, examples.action)).mean()
            statistics["gradient_norm"] = optax.tree.norm(gradients)
        return ValueWeights(online, weights.target, optimizer_state), (losses, statistics)
