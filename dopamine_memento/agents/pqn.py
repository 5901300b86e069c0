"""PQN (Gallici et al. 2025): Q(λ) on rollouts, with no replay and no target network."""

import dataclasses

import flax.linen as nn
import gin
import jax
import numpy as np
import optax

from dopamine_memento.agents.agent import Weights
from dopamine_memento.agents.exploration import EpsilonGreedyAgent
from dopamine_memento.agents.optimizers import Optimizer
from dopamine_memento.agents.rollout_agent import RolloutAgent
from dopamine_memento.interfaces import Count, Fraction, Positive, SmallCount, Step, Tree
from dopamine_memento.losses import policy, td
from dopamine_memento.losses.terms import Statistics
from dopamine_memento.networks import torsos
from dopamine_memento.networks.heads import ValueNetwork
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay.rollouts import Minibatch, Rollout


@gin.configurable(denylist=["run"])
@dataclasses.dataclass(eq=False)
class PQNAgent(EpsilonGreedyAgent, RolloutAgent):
    """It relies on `create_torso.layer_norm` for its stability.

    Args:
        td_lambda: The λ of its returns, which an exploring action does not cut.
        max_gradient_norm: The gradient's norm is clipped to this.
    """

    optimizer: Optimizer = "radam"
    rollout_steps: SmallCount = 32
    minibatch_size: Count = 128
    num_epochs: Count = 2
    gamma: Fraction = 0.99
    epsilon_train: Fraction = 0.001
    td_lambda: Fraction = 0.65
    max_gradient_norm: Positive = 10.0

    recorded_outputs = ("q_values",)

    def create_model(self) -> ValueNetwork:
        torso = torsos.create_torso(self.network, nn.initializers.he_normal())
        head_init = nn.initializers.lecun_normal()
        return ValueNetwork(torso, self.spec.num_actions, head_init, self.run.head, 0)

    def create_optimizer(self) -> optax.GradientTransformation:
        clipping = optax.clip_by_global_norm(self.max_gradient_norm)
        return optax.chain(clipping, super().create_optimizer())

    def apply(self, params: Tree, inputs: Inputs, **rngs: jax.Array) -> Outputs:
        outputs = super().apply(params, inputs, **rngs)
        return Outputs(outputs, q_values=outputs.action_outputs[..., 0])

    def act(self, params: Tree, inputs: Inputs) -> Outputs:
        outputs = self.apply(params, inputs)
        return Outputs(outputs, action=outputs.q_values.argmax(axis=-1))

    def compute_targets(self, rollout: Rollout, outputs: Outputs) -> np.ndarray:
        """The λ-return, which is the highest Q-value plus its generalised advantage."""
        values = outputs.q_values.max(axis=-1)
        return values[:-1] + policy.generalized_advantages(
            rollout.reward, values, rollout.acted, rollout.terminated, self.gamma, self.td_lambda
        )

    def losses(self, params: Tree, batch: Minibatch) -> jax.Array:
        return _losses(self.apply(params, batch.observation), batch)

    def update(
        self, weights: Weights, batch: Minibatch, states: Tree = None
    ) -> tuple[Weights, Statistics]:
        terms = self.bind_terms(batch.seed, states)
        batch = terms.rewrite(batch)

        def objective(params: Tree) -> tuple[jax.Array, Statistics]:
            outputs = self.apply(params, batch.observation)
            loss = batch.mean(_losses(outputs, batch))
            extra_loss, statistics = terms(params, batch, outputs)
            if self.run.debug:
                statistics["q_value"] = batch.mean(_taken(outputs, batch))
            return loss + extra_loss, statistics | {"loss": loss}

        weights, gradients, statistics = self.descend(weights, objective)
        if self.run.debug:
            statistics["gradient_norm"] = optax.tree.norm(gradients)
        return weights, statistics

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        self.count_steps(step)
        super().observe(step, rewards)


def _taken(outputs: Outputs, batch: Minibatch) -> jax.Array:
    return td.of_actions(outputs.action_outputs, batch.action)[:, 0]


def _losses(outputs: Outputs, batch: Minibatch) -> jax.Array:
    return td.squared(batch.value_target - _taken(outputs, batch)) / 2
