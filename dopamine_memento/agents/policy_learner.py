"""The jitted learner of PPO and PPG. Everything here is pure."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dopamine_memento.agents.minibatches import Minibatch
from dopamine_memento.agents.optimizers import descend
from dopamine_memento.agents.regularisers import Regulariser
from dopamine_memento.augmentations import Augmentation, by_sequence
from dopamine_memento.interfaces import EnvSpec, Tree
from dopamine_memento.losses import policy
from dopamine_memento.networks.heads import ActorCritic, Carried, Prediction
from dopamine_memento.replay.frames import Stacks

Statistics = dict[str, jax.Array]


class PolicyWeights(NamedTuple):
    params: Tree
    optimizer: optax.OptState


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
    lstm_units: int = 0
    regulariser: Regulariser | None = None

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return optax.chain(self.clipping, self.adam)

    def blank_memory(self, num_lanes: int) -> np.ndarray | None:
        return np.zeros((num_lanes, 2 * self.lstm_units), np.float32) if self.lstm_units else None

    def init(self, key: jax.Array, stack_size: int) -> PolicyWeights:
        stacks = jnp.zeros((1, stack_size, *self.spec.frame_shape), self.spec.frame_dtype)
        carried = Carried(None, self.blank_memory(1), jnp.ones(1, bool))
        params = self.network.init(key, stacks, jnp.zeros(1, int), carried)
        return PolicyWeights(params, self.optimizer.init(params))

    def predict(self, params: Tree, mirror: Tree, batch: Minibatch, **rngs: jax.Array) -> Tree:
        """A `Prediction`, with dropout only if that is given a key."""
        frames = batch.observation.look_up(mirror, self.spec.frame_shape)
        return self.network.apply(params, frames, batch.previous_action, batch.carried, rngs=rngs)

    def policy_terms(self, new: Prediction, batch: Minibatch) -> Statistics:
        """The minibatch means that make up PPO's loss, and two measures of the step's size."""
        log_probability = new.log_probabilities[jnp.arange(len(batch.action)), batch.action]
        ratio = jnp.exp(log_probability - batch.old_log_probability)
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
        self, weights: PolicyWeights, shared: Tree, batch: Minibatch
    ) -> tuple[PolicyWeights, Statistics]:
        """`shared` is the mirror, the entropy weight and the arm of the regulariser's bandit."""
        mirror, entropy_weight, arm = shared
        regulariser = self.regulariser or Regulariser()
        rewrite_key, penalty_key = jax.random.split(jax.random.key(batch.seed))
        frames = batch.observation.look_up(mirror, self.spec.frame_shape)
        batch = regulariser.rewrite(rewrite_key, batch._replace(observation=Stacks(None, frames)))

        def objective(params: Tree) -> tuple[jax.Array, Statistics]:
            predict = functools.partial(self.predict, params, None)
            terms = self.policy_terms(new := predict(batch), batch)
            penalty, penalty_terms = regulariser.penalty(penalty_key, arm, predict, batch, new)
            loss = terms["policy_loss"] + self.value_weight * terms["value_loss"]
            loss += penalty - entropy_weight * terms["entropy"]
            return loss, terms | penalty_terms | {"loss": loss}

        *learned, gradients, statistics = descend(self.optimizer, objective, *weights)
        clipped, _ = self.clipping.update(gradients, self.clipping.init(gradients))
        statistics["gradient_norm"] = optax.tree.norm(gradients)
        statistics["clipped_gradient_norm"] = optax.tree.norm(clipped)
        return PolicyWeights(*learned), statistics

    def auxiliary_update(
        self, augment: Augmentation | None, weights: PolicyWeights, mirror: Tree, batch: Minibatch
    ) -> tuple[PolicyWeights, Statistics]:
        """The only place where the recipe's augmentation and dropout apply."""
        augment_key, dropout_key = jax.random.split(jax.random.key(batch.seed))
        frames = batch.observation.look_up(mirror, self.spec.frame_shape)
        if augment:
            frames = by_sequence(augment, augment_key, frames, batch.num_sequences)
        batch = batch._replace(observation=Stacks(None, frames))

        def objective(params: Tree) -> tuple[jax.Array, Statistics]:
            new = self.predict(params, None, batch, dropout=dropout_key)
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
            def loss(params: Tree) -> jax.Array:
                return self.policy_terms(self.predict(params, mirror, batch), batch)[term]

            return jax.grad(loss)(params)["params"].get("torso", {})

        ours, theirs = torso_gradient("policy_loss"), torso_gradient("value_loss")
        norms = optax.tree.norm(ours) * optax.tree.norm(theirs)
        return jnp.where(norms > 0, optax.tree.vdot(ours, theirs) / norms, 0)

    def value_losses(self, params: Tree, mirror: Tree, batch: Minibatch) -> jax.Array:
        """Each step's unclipped value loss, through the whole network even for a detached head."""
        new: Prediction = self.predict(params, mirror, batch)
        return self.value_weight * (new.auxiliary_values[:, -1] - batch.value_target) ** 2
