"""Variational options: PPO whose policy is given an option, and is paid for making it recognisable.

The idea is that of Gregor et al. (2016) and Eysenbach et al. (2018).
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Literal

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le

from dopamine_memento.agents.ppo import PPOAgent
from dopamine_memento.interfaces import Count, NonNegative, Tree
from dopamine_memento.losses.terms import LossTerm
from dopamine_memento.networks.heads import ActorCritic, run_torso
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.networks.layers import Initializer
from dopamine_memento.replay.rollouts import Minibatch

_NO_LABEL = -1


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Options:
    """The defaults are those that Blake Wulfe tried on Procgen.

    Args:
        num_options: How many options there are.
        hold_steps: For how many steps each is held. An episode's start begins a new one.
        bonus_weight: Multiplies the classifier's log-probability of the true option, which is
            added to the reward.
        units: The size of the policy's extra layer, and of the classifier's hidden one.
        order: Whether options 'cycle' from 0, so that any clock gives them away, or are 'uniform'.
        classifier_sees_action: If it does, the previous action alone can signal the option.
        classifies_next_state: Whether a step is paid for the state that it led to, and not for
            the one that it began in. The classifier never learns from an episode's final frame.
        zero_at_chance: Whether log(num_options) is added to the log-probability. Otherwise every
            step costs something, so that ending the episode pays.
    """

    num_options: Annotated[int, Ge(2), Le(1024)] = 4
    hold_steps: Count = 4
    bonus_weight: NonNegative = 0.1
    units: Count = 256
    order: Literal["cycle", "uniform"] = "cycle"
    classifier_sees_action: bool = True
    classifies_next_state: bool = False
    zero_at_chance: bool = False

    def advance(self, carry: jax.Array, is_first: jax.Array, key: jax.Array) -> jax.Array:
        """A lane's carry is a counter, a drawn option, its episode's step, and its option.

        The draw is a step ahead, so that a fork's new `key` changes no stored step's option.
        """
        counter, drawn, step, option = jnp.unstack(carry, axis=-1)
        step = jnp.where(is_first, 0, step + 1)
        if self.order == "cycle":
            option = step // self.hold_steps % self.num_options
        else:
            option = jnp.where(step % self.hold_steps == 0, drawn, option)
            keys = jax.vmap(lambda count: jax.random.fold_in(key, count))(counter)
            drawn = jax.vmap(lambda key: jax.random.choice(key, self.num_options))(keys)
        return jnp.stack([counter + 1, drawn, step, option], axis=-1)

    def bonus(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Rewards of [time, lanes], from the classifier's outputs for one more row."""
        log_q = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        paid = np.take_along_axis(log_q, labels[..., None], axis=-1)[..., 0]
        paid = paid[1:] if self.classifies_next_state else paid[:-1]
        return self.bonus_weight * (paid + self.zero_at_chance * math.log(self.num_options))


class OptionTorso(nn.Module):
    """Puts a layer that reads the option after a torso, and a classifier beside that layer."""

    torso: nn.Module
    options: Options
    kernel_init: Initializer
    seed: int

    @nn.compact
    def __call__(
        self, x: jax.Array, *joined: jax.Array, inputs: Inputs, num_actions: int
    ) -> Outputs:
        options, outputs = self.options, run_torso(self.torso, inputs, num_actions)

        def dense(name: str, units: int, *parts: jax.Array) -> jax.Array:
            return nn.Dense(units, kernel_init=self.kernel_init, name=name)(jnp.hstack(parts))

        carry = options.advance(inputs.carry, inputs.is_first, jax.random.key(self.seed))
        label = option = carry[:, -1]
        if options.classifies_next_state:
            label = jnp.where(inputs.is_first, _NO_LABEL, inputs.carry[:, -1])
        joined = (jax.nn.one_hot(option, options.num_options), *joined)
        features = nn.relu(dense("with_option", options.units, outputs.features, *joined))

        hints = [jax.nn.one_hot(inputs.previous_action, num_actions)]
        hints *= options.classifier_sees_action
        state = jax.lax.stop_gradient(outputs.features)
        hidden = nn.relu(dense("classifier", options.units, state, *hints))
        return Outputs(
            outputs,
            features=jnp.hstack([features, *joined]),
            carry=carry,
            option=option,
            option_label=label,  # What the classifier should say.
            option_logits=dense("guess", options.num_options, hidden, *hints),
        )


class OptionLoss(LossTerm):
    """The classifier's cross-entropy."""

    in_auxiliary_phase = True

    def __call__(self, params: Tree, batch: Minibatch, outputs: Outputs) -> Tree:
        logits, labels = outputs.option_logits, outputs.option_label
        labelled = batch._replace(mask=batch.mask & (labels != _NO_LABEL))
        loss = -labelled.mean(jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels])
        accuracy = labelled.mean(logits.argmax(axis=-1) == labels)
        return loss, {"option_loss": loss, "option_accuracy": accuracy}


class OptionsAgent(PPOAgent):
    """It takes the bindings of `PPOAgent` and of `Options`."""

    recorded_outputs = (*PPOAgent.recorded_outputs, "option_logits", "option_label")

    def __post_init__(self) -> None:
        self.options = Options()
        super().__post_init__()

    def create_model(self) -> ActorCritic:
        model = super().create_model()
        seed = int(np.random.default_rng([*self.run.seed, 2]).integers(2**31))
        torso, value_torso = (
            plain and OptionTorso(plain, self.options, model.kernel_init, seed)
            for plain in (model.torso, model.value_torso)
        )
        return model.clone(torso=torso, value_torso=value_torso)

    def first_carry(self, num_lanes: int, seed: Sequence[int]) -> np.ndarray:
        limits = [2**30, self.options.num_options, 1, 1]
        return np.random.default_rng([*seed, 1]).integers(0, limits, (num_lanes, 4), np.int32)

    def reward_bonus(self, outputs: Outputs) -> np.ndarray:
        return self.options.bonus(outputs.option_logits, outputs.option_label)

    def add_loss_terms(self) -> None:
        super().add_loss_terms()
        self.loss_terms.append(OptionLoss())
