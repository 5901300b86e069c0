"""Ways of regularising PPO's policy phase. Their methods on arrays are pure."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated

import gin
import jax
import jax.numpy as jnp
from annotated_types import MinLen

from dopamine_memento.agents.bandit import Bandit
from dopamine_memento.interfaces import Count, EnvSpec, NonNegative, Positive, Tree
from dopamine_memento.losses import policy
from dopamine_memento.losses.terms import LossTerm, Statistics
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks import augmentations
from dopamine_memento.networks.inputs import Outputs
from dopamine_memento.replay.rollouts import Minibatch


class Regulariser(LossTerm):
    """A loss term for PPO's policy phase, whose state is the arm that its bandit has chosen."""

    state = 0

    def check(self, spec: EnvSpec, is_recurrent: bool) -> None:
        """Raises `UserError` if it does not suit the run."""

    def create_bandit(self) -> Bandit | None:
        """If there is one, it chooses the `arm` of each policy phase."""
        return None

    def penalty(
        self,
        key: jax.Array,
        arm: Tree,
        predict: Callable[[Minibatch], Outputs],
        batch: Minibatch,
        clean: Outputs,
    ) -> tuple[Tree, Statistics]:
        """What to add to the loss, and statistics."""
        return 0.0, {}

    def __call__(self, params: Tree, batch: Minibatch, outputs: Outputs) -> Tree:
        def predict(changed: Minibatch) -> Outputs:
            return self.agent.apply(params, changed.observation)

        return self.penalty(self.key, self.state, predict, batch, outputs)


@gin.configurable
@dataclasses.dataclass(frozen=True)
class DrAC(Regulariser):
    """Raileanu et al. (2021). With several augmentations, a bandit chooses: that is UCB-DrAC.

    Args:
        choices: The augmentations.
        weight: The weight of the penalty.
        exploration: The weight of the bandit's bonus for rarely chosen arms.
        window_rollouts: How many of an arm's latest returns the bandit averages.
    """

    choices: Annotated[Sequence[augmentations.Augmentation], MinLen(1)] = (augmentations.crop,)
    weight: NonNegative = 0.1
    exploration: NonNegative = 0.1
    window_rollouts: Count = 10

    def check(self, spec: EnvSpec, is_recurrent: bool) -> None:
        if len(self.choices) == 1:
            ignore("DrAC", "exploration", "window_rollouts", because="there is only one choice")
        for augment in self.choices:
            augmentations.check("DrAC.choices", augment, spec)

    def create_bandit(self) -> Bandit | None:
        arms = len(self.choices)
        return Bandit(arms, self.exploration, self.window_rollouts) if arms > 1 else None

    def penalty(
        self,
        key: jax.Array,
        arm: Tree,
        predict: Callable[[Minibatch], Outputs],
        batch: Minibatch,
        clean: Outputs,
    ) -> tuple[Tree, Statistics]:
        """Pulls the predictions on augmented frames towards those on clean ones."""
        choices = list(map(augmentations.untraced, self.choices))
        chosen = functools.partial(jax.lax.switch, arm, choices)
        new = predict(augmentations.apply_to(batch, chosen, key))
        clean = jax.lax.stop_gradient(clean)
        kl = batch.mean(policy.kl_divergence(clean.log_probabilities, new.log_probabilities))
        error = batch.mean((new.value - clean.value) ** 2 / 2)
        return self.weight * (kl + error), {"augmented_kl": kl, "augmented_value_loss": error}


def mix(batch: Minibatch, partners: jax.Array, shares: jax.Array) -> Minibatch:
    """Each step keeps its share of itself, at least half, and so its own action."""

    def blend(column: Tree) -> Tree:
        column, own = jnp.asarray(column), jnp.expand_dims(shares, range(1, jnp.ndim(column)))
        blended = own * column + (1 - own) * column[partners]
        return jnp.round(blended).astype(jnp.uint8) if column.dtype == jnp.uint8 else blended

    supervision = ("value_target", "old_value", "advantage", "old_log_probability")
    blended = {name: blend(getattr(batch, name)) for name in supervision}
    inputs = batch.observation._replace(frames=blend(batch.observation.frames))
    return batch._replace(observation=inputs, **blended)


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Mixreg(Regulariser):
    """Wang et al. (2020): convex combinations of steps, with shares from Beta(`alpha`, `alpha`)."""

    alpha: Positive = 0.2

    def check(self, spec: EnvSpec, is_recurrent: bool) -> None:
        if is_recurrent:
            raise UserError("Mixreg mixes single steps, which PPOAgent.lstm_units rules out.")

    def rewrite(self, key: jax.Array, batch: Minibatch) -> Minibatch:
        if batch.next_observation is not None:
            raise UserError("Mixreg mixes steps, so no loss term can have their next observations.")
        partner_key, share_key = jax.random.split(key)
        shares = jax.random.beta(share_key, self.alpha, self.alpha, batch.action.shape)
        partners = jax.random.permutation(partner_key, len(shares))
        return mix(batch, partners, jnp.maximum(shares, 1 - shares))
