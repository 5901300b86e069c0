"""C-SWM (Kipf, van der Pol and Welling 2020): slots for objects, joined by a graph network."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp

from dopamine_memento.interfaces import Count, NonNegative, Positive, Tree
from dopamine_memento.losses.terms import LossTerm
from dopamine_memento.messages import UserError
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.networks.layers import Initializer
from dopamine_memento.networks.torsos import SET_BY_THE_AGENT, Torso


class GraphNetwork(nn.Module):
    """One round of messages: slot i becomes node([z_i, action_i, Σ_{j≠i} edge([z_i, z_j])])."""

    units: int
    kernel_init: Initializer

    @nn.compact
    def __call__(self, slots: jax.Array, *actions: jax.Array) -> jax.Array:
        """All are [batch, slots, size]."""

        def function(name: str, x: jax.Array, units: int) -> jax.Array:
            first, second, last = (
                nn.Dense(size, kernel_init=self.kernel_init, name=f"{name}_{number}")
                for number, size in enumerate((self.units, self.units, units))
            )
            return last(nn.relu(nn.LayerNorm(name=f"{name}_norm")(second(nn.relu(first(x))))))

        pairs = jnp.concatenate(jnp.broadcast_arrays(slots[:, :, None], slots[:, None]), axis=-1)
        is_other = 1 - jnp.eye(slots.shape[1])[..., None]
        messages = jnp.sum(is_other * function("edge", pairs, self.units), axis=2)
        return function("node", jnp.concatenate([slots, *actions, messages], -1), slots.shape[-1])


@gin.configurable(denylist=SET_BY_THE_AGENT)
class CSWMTorso(Torso):
    """It also gives `masks` and `slots`. The defaults are those that Blake Wulfe tried on Procgen.

    His batch norm is a group norm here, so that a step's outputs do not depend on its batch.

    Args:
        num_slots: How many masks there are, each of which becomes a slot.
        slot_size: The numbers in a slot.
        mask_filters: An entry for each hidden convolution before the masks.
        mask_kernel_size: The side of those convolutions.
        slot_filters: An entry for each convolution of stride 2 over a mask.
        slot_units: The size of the hidden layer between those and the slot.
        graph_units: The size of the graph networks' hidden layers.
        dense_units: The size of the last layer.
        splits_actions: For `ContrastiveLoss`: whether the actions fall into equal runs, of which
            each slot is told only its own. Otherwise each is told the whole action.
        pooling: Frames are first shrunk by this factor.
    """

    num_slots: Count = 10
    slot_size: Count = 16
    mask_filters: Sequence[Count] = (16, 16, 16)
    mask_kernel_size: Count = 3
    slot_filters: Sequence[Count] = (16, 16, 16, 16)
    slot_units: Count = 128
    graph_units: Count = 16
    dense_units: Count = 128
    splits_actions: bool = False
    pooling: Count = 1

    def encode(self, x: jax.Array) -> Outputs:
        self.check_images(x, min_side=self.pooling * (2 ** (len(self.slot_filters) + 1) - 1))
        x = self.shrink(x, self.pooling)
        for filters in self.mask_filters:
            x = self._normalise(self.conv(filters, self.mask_kernel_size)(x))
        to_masks = nn.Conv(
            self.num_slots, [self.mask_kernel_size] * 2, kernel_init=self.kernel_init
        )
        masks = jnp.moveaxis(nn.sigmoid(to_masks(x)), -1, 1)

        x = masks[..., None]
        for filters in self.slot_filters:
            x = self._normalise(self.conv(filters, 3, 2, padding="VALID")(x))
        x = nn.Dense(self.slot_units, kernel_init=self.kernel_init)(x.reshape(*x.shape[:2], -1))
        slots = nn.Dense(self.slot_size, kernel_init=self.kernel_init)(nn.relu(nn.LayerNorm()(x)))
        related = GraphNetwork(self.graph_units, self.kernel_init, name="relations")(slots)
        return Outputs(masks=masks, slots=slots, features=nn.relu(related))

    @nn.compact
    def __call__(  # type: ignore[override]
        self, x: jax.Array, *joined: jax.Array, inputs: Inputs, num_actions: int
    ) -> Outputs:
        """Given the extra input `previous_slots`, it also gives `predicted_slots`."""
        outputs = self.encode(x)
        outputs = Outputs(
            outputs, features=self.final_layer(outputs.features, joined, inputs.noise)
        )
        previous = (inputs.extras or {}).get("previous_slots")
        if self.is_initializing() or previous is not None:
            previous = outputs.slots if previous is None else previous
            transition = GraphNetwork(self.graph_units, self.kernel_init, name="transition")
            actions = self._actions_by_slot(inputs.previous_action, num_actions)
            outputs["predicted_slots"] = previous + transition(previous, actions)
        return outputs

    def _normalise(self, x: jax.Array) -> jax.Array:
        return self.activation()(nn.GroupNorm(1, reduction_axes=(-3, -2, -1))(x))

    def _actions_by_slot(self, action: jax.Array, num_actions: int) -> jax.Array:
        one_hot = jax.nn.one_hot(action, num_actions)
        if not self.splits_actions:
            return one_hot[:, None].repeat(self.num_slots, axis=1)
        if num_actions % self.num_slots:
            raise UserError(
                f"CSWMTorso.splits_actions cannot share {num_actions} actions equally among "
                f"{self.num_slots} slots."
            )
        return one_hot.reshape(len(action), self.num_slots, -1)


@gin.configurable
@dataclasses.dataclass(frozen=True)
class ContrastiveLoss(LossTerm):
    """The paper's loss, which teaches the slots of `CSWMTorso` to predict their next values.

    Args:
        weight: What the loss is multiplied by.
        sigma: The scale of distances between slots.
    """

    weight: NonNegative = 1.0
    sigma: Positive = 0.5

    needs_next_observation = True

    def losses(
        self, predicted: jax.Array, actual: jax.Array, slots: jax.Array, others: jax.Array
    ) -> jax.Array:
        """d(predicted, actual) + max(0, 1 − d(slots, others)), for each of [batch, slots, size]."""

        def distance(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.sum((a - b) ** 2, axis=-1).mean(axis=-1) / (2 * self.sigma**2)

        return distance(predicted, actual) + nn.relu(1 - distance(slots, others))

    def __call__(self, params: Tree, batch: Tree, outputs: Outputs) -> Tree:
        if getattr(self.agent, "update_horizon", 1) != 1:
            raise UserError("ContrastiveLoss predicts one step, so update_horizon must be 1.")
        inputs = batch.next_observation._replace(
            memory=batch.observation.memory, extras={"previous_slots": outputs.get("slots")}
        )
        if "predicted_slots" not in (after := self.agent.apply(params, inputs)):
            raise UserError("ContrastiveLoss needs the agent's network to be @CSWMTorso.")
        others = jax.random.permutation(self.key, outputs.slots)
        loss = batch.mean(self.losses(after.predicted_slots, after.slots, outputs.slots, others))
        return self.weight * loss, {"contrastive_loss": loss}
