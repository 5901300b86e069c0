"""MONet (Burgess et al. 2019): attention divides a frame among slots, which must redraw it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
from annotated_types import Ge, MinLen

from dopamine_memento.interfaces import Count, NonNegative, Positive, Tree
from dopamine_memento.losses import policy
from dopamine_memento.losses.terms import LossTerm, Statistics
from dopamine_memento.messages import UserError
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.networks.torsos import SET_BY_THE_AGENT, Torso


class UNet(nn.Module):
    """From images to a logit for each pixel. Each level has half the side of the one before."""

    filters: Sequence[int]
    hidden_units: Sequence[int]
    dtype: Tree = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, filters: int) -> jax.Array:
            conv = nn.Conv(filters, (3, 3), use_bias=False, dtype=self.dtype)
            return nn.relu(nn.InstanceNorm()(conv(x)))

        levels: list[jax.Array] = []
        for filters in self.filters:
            levels.append(x := block(x[:, ::2, ::2] if levels else x, filters))
        flat = x.reshape(len(x), -1)
        for units in (*self.hidden_units, flat.shape[-1]):
            flat = nn.relu(nn.Dense(units)(flat))
        x = flat.reshape(x.shape)
        for number, level in reversed(list(enumerate(levels))):
            if number < len(levels) - 1:
                x = x.repeat(2, axis=1).repeat(2, axis=2)[:, : level.shape[1], : level.shape[2]]
            x = block(jnp.concatenate([x, level], axis=-1), self.filters[max(0, number - 1)])
        return nn.Conv(1, (1, 1))(x)


def divide_attention(
    attend: Callable[[jax.Array], jax.Array], x: jax.Array, num_slots: int
) -> jax.Array:
    """Log masks of [batch, slots, height, width]. Each takes a share of what is left so far."""
    log_scope, log_masks = jnp.zeros((*x.shape[:-1], 1)), []
    for _ in range(num_slots - 1):
        logits = attend(jnp.concatenate([x, log_scope], axis=-1))
        log_masks.append(log_scope + nn.log_sigmoid(logits))
        log_scope += nn.log_sigmoid(-logits)
    return jnp.stack([*log_masks, log_scope], axis=1)[..., 0]


@gin.configurable(denylist=SET_BY_THE_AGENT)
class MONetTorso(Torso):
    """It also gives `masks` and `slots`. The defaults are those that Blake Wulfe tried on Procgen.

    Args:
        num_slots: How many masks there are, each of which becomes a slot.
        slot_size: The numbers in a slot.
        attention_filters: An entry for each level of the U-Net that gives the masks.
        attention_units: An entry for each hidden dense layer under its last level.
        attention: In the U-Net's place, a Flax module from images to logits of one channel.
        encoder_filters: An entry for each convolution of stride 2 over a frame and its mask.
        encoder_units: The size of the hidden layer between those and the slot.
        decoder_filters: An entry for each hidden convolution of the decoder.
        decoder_kernel_size: The side of those convolutions.
        dense_units: The size of the last layer, which is linear.
        pooling: Frames are first shrunk by this factor.
    """

    num_slots: Annotated[int, Ge(2)] = 5
    slot_size: Count = 16
    attention_filters: Annotated[Sequence[Count], MinLen(1)] = (64, 128, 256, 512, 512)
    attention_units: Sequence[Count] = (128, 128)
    attention: Callable[[], nn.Module] | None = None
    encoder_filters: Sequence[Count] = (32, 32, 64, 64)
    encoder_units: Count = 256
    decoder_filters: Sequence[Count] = (32, 32, 32, 32)
    decoder_kernel_size: Count = 3
    dense_units: Count = 128
    pooling: Count = 1

    def encode(self, x: jax.Array) -> Outputs:
        """`slots` are the means of Gaussians."""
        x = self.shrink(x, self.pooling)
        levels = tuple(map(self.widen, self.attention_filters))
        unet = functools.partial(UNet, levels, self.attention_units, self.compute_dtype)
        log_masks = divide_attention((self.attention or unet)(), x, self.num_slots)
        x = jnp.concatenate([x[:, None].repeat(self.num_slots, axis=1), log_masks[..., None]], -1)
        for filters in self.encoder_filters:
            x = self.activation()(self.conv(filters, 3, 2)(x))
        x = nn.Dense(self.encoder_units, kernel_init=self.kernel_init)(x.reshape(*x.shape[:2], -1))
        gaussians = nn.Dense(2 * self.slot_size, kernel_init=self.kernel_init)(self.activation()(x))
        slots, log_variances = jnp.split(gaussians, 2, axis=-1)
        return Outputs(
            log_masks=log_masks, masks=jnp.exp(log_masks), slots=slots, log_variances=log_variances
        )

    def decode(self, samples: jax.Array, height: int, width: int, channels: int) -> jax.Array:
        """Colours and a mask's logit, from a copy of each sample beside each pixel's position."""
        size = self.decoder_kernel_size
        margin = (size - 1) * len(self.decoder_filters)  # The convolutions use it up.
        sides = [jnp.linspace(-1, 1, side + margin) for side in (height, width)]
        grid = jnp.stack(jnp.meshgrid(*sides, indexing="ij"), axis=-1)
        parts = (samples[:, :, None, None], grid)
        shape = (*samples.shape[:2], *grid.shape[:2])
        x = jnp.concatenate([jnp.broadcast_to(a, (*shape, a.shape[-1])) for a in parts], axis=-1)
        for filters in self.decoder_filters:
            x = nn.relu(self.conv(filters, size, padding="VALID")(x))
        return nn.Conv(channels + 1, (1, 1), kernel_init=self.kernel_init)(x)

    @nn.compact
    def __call__(  # type: ignore[override]
        self, x: jax.Array, *joined: jax.Array, inputs: Inputs
    ) -> Outputs:
        """Only if it is given the extra input `sampling_key` does it redraw the frame."""
        outputs = self.encode(x)
        features = self.final_layer(outputs.slots, joined, inputs.noise, is_linear=True)
        outputs = Outputs(outputs, features=features)
        extras = {"sampling_key": jax.random.key(0)} if self.is_initializing() else inputs.extras
        if "sampling_key" in (extras or {}):
            noise = jax.random.normal(extras["sampling_key"], outputs.slots.shape)
            samples = outputs.slots + jnp.exp(outputs.log_variances / 2) * noise
            image = self.shrink(x, self.pooling)
            drawn = self.decode(samples, *image.shape[1:])
            outputs |= {"image": image, "colours": drawn[..., :-1], "mask_logits": drawn[..., -1]}
        return outputs


@gin.configurable
@dataclasses.dataclass(frozen=True)
class MONetLoss(LossTerm):
    """Equation 3 of the paper, for `MONetTorso`, divided by the number of slots and of pixels.

    Args:
        weight: What the whole loss is multiplied by.
        slot_kl_weight: β, for the divergence of the slots from a unit Gaussian.
        mask_kl_weight: γ, for the divergence of the attention's masks from the decoder's.
        background_sigma: The deviation of the first slot's colours.
        sigma: That of the other slots.
    """

    weight: NonNegative = 1.0
    slot_kl_weight: NonNegative = 0.5
    mask_kl_weight: NonNegative = 0.5
    background_sigma: Positive = 0.09
    sigma: Positive = 0.11

    def parts(self, outputs: Outputs) -> Statistics:
        """The three losses of each example."""
        log_masks, log_variances = outputs.log_masks, outputs.log_variances
        sigmas = (
            jnp.full((log_masks.shape[1], 1, 1, 1), self.sigma).at[0].set(self.background_sigma)
        )
        errors = (outputs.image[:, None] - outputs.colours) ** 2 / (2 * sigmas**2)
        by_slot = log_masks[..., None] - jnp.log(sigmas) - errors
        both = (log_masks, nn.log_softmax(outputs.mask_logits, axis=1))
        unsummed = {
            "reconstruction_loss": -nn.logsumexp(by_slot, axis=1),
            "slot_kl": (outputs.slots**2 + jnp.exp(log_variances) - log_variances - 1) / 2,
            "mask_kl": policy.kl_divergence(*(jnp.moveaxis(x, 1, -1) for x in both)),
        }
        return {name: jax.vmap(jnp.sum)(x) / log_masks[0].size for name, x in unsummed.items()}

    def rewrite(self, key: jax.Array, batch: Tree) -> Tree:
        extras = (batch.observation.extras or {}) | {"sampling_key": key}
        return batch._replace(observation=batch.observation._replace(extras=extras))

    def __call__(self, params: Tree, batch: Tree, outputs: Outputs) -> Tree:
        if "colours" not in outputs:
            raise UserError("MONetLoss needs the agent's network to be @MONetTorso.")
        parts = {name: batch.mean(losses) for name, losses in self.parts(outputs).items()}
        loss = parts["reconstruction_loss"] + self.slot_kl_weight * parts["slot_kl"]
        return self.weight * (loss + self.mask_kl_weight * parts["mask_kl"]), parts
