"""The auxiliary phase that makes PPO into PPG (Cobbe et al. 2020)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated

import gin
import jax
from annotated_types import Ge, Lt

from dopamine_memento import devices
from dopamine_memento.agents.agent import Weights
from dopamine_memento.agents.rollout_agent import RolloutAgent
from dopamine_memento.interfaces import CountOrZero, SmallCount, Tree
from dopamine_memento.losses import policy
from dopamine_memento.losses.terms import BoundTerms, Statistics
from dopamine_memento.messages import ignore
from dopamine_memento.networks import augmentations
from dopamine_memento.replay.compiling import compile_block
from dopamine_memento.replay.rollouts import Minibatch, Rollout


@gin.configurable
@dataclasses.dataclass(frozen=True)
class AuxiliaryPhase:
    """Fits the values of several rollouts, while a KL term holds the policy in place.

    Args:
        period_rollouts: The rollouts between phases, all of which the phase learns from.
        num_epochs: The passes over those rollouts.
        augmentation: A function of `(key, stacks)`, which applies in this phase only.
        dropout: The rate of dropout in the torso, in this phase only.
    """

    period_rollouts: SmallCount = 32
    num_epochs: CountOrZero = 2
    augmentation: augmentations.Augmentation | None = None
    dropout: Annotated[float, Ge(0), Lt(1)] = 0.0

    def update(
        self, agent: RolloutAgent, weights: Weights, batch: Minibatch, states: Tree = None
    ) -> tuple[Weights, Statistics]:
        augment_key, dropout_key = jax.random.split(jax.random.key(batch.seed))
        if self.augmentation:
            batch = augmentations.apply_to(batch, self.augmentation, augment_key)
        pairs = zip(agent.loss_terms, states or agent.term_states, strict=True)
        terms = BoundTerms(agent, [p for p in pairs if p[0].in_auxiliary_phase], ~batch.seed)
        batch = terms.rewrite(batch)

        def objective(params: Tree) -> tuple[jax.Array, Statistics]:
            new = agent.apply(params, batch.observation, dropout=dropout_key)
            kl = batch.mean(
                policy.kl_divergence(batch.old_log_probabilities, new.log_probabilities)
            )
            error = batch.mean(
                policy.auxiliary_value_loss(new.auxiliary_values, batch.value_target)
            )
            extra_loss, statistics = terms(params, batch, new)
            statistics |= {"kl": kl, "value_loss": error}
            return kl + error + extra_loss, {f"auxiliary_{k}": v for k, v in statistics.items()}

        weights, _, statistics = agent.descend(weights, objective)
        return weights, statistics

    def compile_for(self, agent: RolloutAgent) -> Callable[[range], None] | None:
        """A function that runs the phase on some rows of the agent's experience."""
        if not self.num_epochs:
            ignore("AuxiliaryPhase", "augmentation", "dropout", because="its num_epochs is 0")
            return None
        if self.augmentation:
            augmentations.check("AuxiliaryPhase.augmentation", self.augmentation, agent.spec)
        block = compile_block(functools.partial(self.update, agent))

        def update(batches: Minibatch) -> Tree:
            seeds = devices.draw_seeds(agent.rng, len(batches.mask))
            return block(agent.weights, batches._replace(seed=seeds), agent.term_states)

        def run(rows: range) -> None:
            ring, memory = agent.experience, agent.oldest_memory
            old = agent.predict_stored(ring, rows, memory, agent.rollout_steps)
            agent.run_epochs(
                rows,
                self.num_epochs,
                update,
                memories=old.get("memory"),
                action=Rollout.read(ring, rows).action,
                value_target=agent.value_targets,
                old_log_probabilities=old.log_probabilities,
            )

        return run
