"""The jitted learner of PPO and PPG. Everything here is pure."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from dopamine_memento.agents.optimizers import descend
from dopamine_memento.augmentations import Augmentation
from dopamine_memento.interfaces import EnvSpec, Tree
from dopamine_memento.losses import policy
from dopamine_memento.networks.heads import ActorCritic, Prediction
from dopamine_memento.replay.frames import Stacks

Statistics = dict[str, jax.Array]


class PolicyWeights(NamedTuple):
    params: Tree
    optimizer: optax.OptState


class Minibatch(NamedTuple):
    """Arrays over steps. The old predictions are from before the phase that learns from them."""

    observation: Stacks
    previous_action: Tree
    value_target: Tree
    mask: Tree = None  # False for the padding that keeps shapes fixed.
    old_log_probabilities: Tree = None  # [steps, actions]
    old_value: Tree = None
    action: Tree = None
    advantage: Tree = None

    def mean(self, values: jax.Array) -> jax.Array:
        return jnp.sum(values * self.mask) / jnp.maximum(jnp.sum(self.mask), 1)


@dataclasses.dataclass(frozen=True)
class PolicyLearner:
    """`mirror` is the device's copy of the frames, or None where minibatches carry their own."""

    spec: EnvSpec
    network: ActorCritic
    clipping: optax.GradientTransformation
    adam: optax.GradientTransformation
    ratio_clip: float
    value_clip: float | None
    value_weight: float

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return optax.chain(self.clipping, self.adam)

    def init(self, key: jax.Array, stack_size: int) -> PolicyWeights:
        stacks = jnp.zeros((1, stack_size, *self.spec.frame_shape), self.spec.frame_dtype)
        params = self.network.init(key, stacks, jnp.zeros(1, int))
        return PolicyWeights(params, self.optimizer.init(params))

    def predict(self, params: Tree, mirror: Tree, stacks: Stacks, previous_action: Tree) -> Tree:
        """A `Prediction` from clean frames, without dropout."""
        frames = stacks.look_up(mirror, self.spec.frame_shape)
        return self.network.apply(params, frames, previous_action)

    def policy_terms(self, params: Tree, mirror: Tree, batch: Minibatch) -> Statistics:
        """The minibatch means that make up PPO's loss, and two measures of the step's size."""
        new: Prediction = self.predict(params, mirror, batch.observation, batch.previous_action)
        changes = new.log_probabilities - batch.old_log_probabilities
        ratio = jnp.exp(changes[jnp.arange(len(changes)), batch.action])
        terms = {
            "policy_loss": policy.clipped_policy_loss(ratio, batch.advantage, self.ratio_clip),
            "value_loss": policy.clipped_value_loss(
                new.value, batch.old_value, batch.value_target, self.value_clip
            ),
            "entropy": policy.entropy(new.log_probabilities),
            "kl": policy.kl_divergence(batch.old_log_probabilities, new.log_probabilities),
            "clip_fraction": jnp.abs(ratio - 1) > self.ratio_clip,
        }
        return {name: batch.mean(values) for name, values in terms.items()}

    def policy_update(
        self, weights: PolicyWeights, shared: tuple[Tree, float], batch: Minibatch
    ) -> tuple[PolicyWeights, Statistics]:
        mirror, entropy_weight = shared

        def objective(params: Tree) -> tuple[jax.Array, Statistics]:
            terms = self.policy_terms(params, mirror, batch)
            loss = terms["policy_loss"] + self.value_weight * terms["value_loss"]
            loss -= entropy_weight * terms["entropy"]
            return loss, terms | {"loss": loss}

        *learned, gradients, statistics = descend(self.optimizer, objective, *weights)
        clipped, _ = self.clipping.update(gradients, self.clipping.init(gradients))
        statistics["gradient_norm"] = optax.tree.norm(gradients)
        statistics["clipped_gradient_norm"] = optax.tree.norm(clipped)
        return PolicyWeights(*learned), statistics

    def auxiliary_update(
        self,
        augment: Augmentation | None,
        weights: PolicyWeights,
        mirror: Tree,
        item: tuple[Minibatch, jax.Array],
    ) -> tuple[PolicyWeights, Statistics]:
        """The only place where augmentation and dropout apply. `item` ends with their seed."""
        batch, seed = item
        augment_key, dropout_key = jax.random.split(jax.random.key(seed))
        frames = batch.observation.look_up(mirror, self.spec.frame_shape)
        frames = augment(augment_key, frames) if augment else frames

        def objective(params: Tree) -> tuple[jax.Array, Statistics]:
            new: Tree = self.network.apply(
                params, frames, batch.previous_action, rngs={"dropout": dropout_key}
            )
            kl = batch.mean(
                policy.kl_divergence(batch.old_log_probabilities, new.log_probabilities)
            )
            error = batch.mean(
                policy.auxiliary_value_loss(new.auxiliary_values, batch.value_target)
            )
            return kl + error, {"auxiliary_kl": kl, "auxiliary_value_loss": error}

        *learned, _, statistics = descend(self.optimizer, objective, *weights)
        return PolicyWeights(*learned), statistics

    def gradient_cosine(self, params: Tree, mirror: Tree, batch: Minibatch) -> jax.Array:
        """Between the policy's and the value's gradients on the policy's torso; 0 if one is 0."""

        def torso_gradient(term: str) -> Tree:
            gradient = jax.grad(lambda params: self.policy_terms(params, mirror, batch)[term])
            return gradient(params)["params"].get("torso", {})

        ours, theirs = torso_gradient("policy_loss"), torso_gradient("value_loss")
        norms = optax.tree.norm(ours) * optax.tree.norm(theirs)
        return jnp.where(norms > 0, optax.tree.vdot(ours, theirs) / norms, 0)

    def value_losses(self, params: Tree, mirror: Tree, batch: Minibatch) -> jax.Array:
        """Each step's unclipped value loss, through the whole network even for a detached head."""
        new: Prediction = self.predict(params, mirror, batch.observation, batch.previous_action)
        return self.value_weight * (new.auxiliary_values[:, -1] - batch.value_target) ** 2
