"""Torsos: from a batch of inputs to a batch of feature vectors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
from annotated_types import MinLen

from dopamine_memento import devices
from dopamine_memento.interfaces import Count, Positive
from dopamine_memento.messages import UserError
from dopamine_memento.networks.convolutions import convolve_patches, in_pieces, max_pool
from dopamine_memento.networks.layers import Initializer, linear

TorsoFactory = Callable[..., nn.Module]

XAVIER_UNIFORM = nn.initializers.xavier_uniform()


def fan_in_uniform(scale: float) -> Initializer:
    return nn.initializers.variance_scaling(scale, "fan_in", "uniform")


def to_input(stacks: jax.Array) -> jax.Array:
    """[batch, stack, *frame] to float32, with the stack joined to the channels, newest last.

    Images become [batch, height, width, channels], and vectors [batch, features]. Bytes are scaled
    to [0, 1].
    """
    if stacks.ndim <= 3:
        joined = stacks.reshape(len(stacks), -1)
    else:
        joined = jnp.moveaxis(stacks, 1, 3).reshape(len(stacks), *stacks.shape[2:4], -1)
    return joined.astype(jnp.float32) / (255 if stacks.dtype == jnp.uint8 else 1)


class Torso(nn.Module):
    """A subclass's `encode`, then a dense layer. `create_torso` sets the first four fields.

    Dropout applies only in a call that is given a `dropout` random stream.
    """

    width: float = 1.0
    kernel_init: Initializer = XAVIER_UNIFORM
    dropout: float = 0.0
    noise_scale: float = 0.0  # Of the dense layer.
    dense_units: Count = 256

    def encode(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    @nn.compact
    def __call__(
        self, x: jax.Array, *joined: jax.Array, noise: jax.Array | None = None
    ) -> jax.Array:
        """Vectors in `joined`, such as the previous action, join before and after the layer."""
        x = jnp.concatenate([self.encode(x).reshape(len(x), -1), *joined], axis=-1)
        layer = linear(self.final_units(), self.kernel_init, self.noise_scale, noise)
        x = self.drop(nn.relu(layer(x)))
        return jnp.concatenate([x, *joined], axis=-1)

    def final_units(self) -> int:
        return self.dense_units

    def drop(self, x: jax.Array) -> jax.Array:
        """Whole channels of an image, or single units of a vector."""
        layer = nn.Dropout(self.dropout, broadcast_dims=tuple(range(1, x.ndim - 1)))
        return layer(x, deterministic=not self.has_rng("dropout"))

    def widen(self, units: int) -> int:
        return math.ceil(units * self.width)

    def conv(self, filters: int, size: int, stride: int = 1, as_patches: bool = False) -> nn.Conv:
        return nn.Conv(
            self.widen(filters),
            (size, size),
            stride,
            kernel_init=self.kernel_init,
            conv_general_dilated=convolve_patches if as_patches else None,
        )

    def convolve(self, x: jax.Array, convs: Sequence[nn.Conv]) -> jax.Array:
        """Each convolution in turn, with a ReLU after it."""
        self.check_images(x)
        return in_pieces(lambda x: functools.reduce(lambda x, f: nn.relu(f(x)), convs, x), x)

    def check_images(self, x: jax.Array) -> None:
        if x.ndim != 4:
            raise UserError(
                f"{type(self).__name__} needs images, but the observations are vectors. "
                "Bind the agent's network to @MLPTorso."
            )

    def dense(self, x: jax.Array, units: int) -> jax.Array:
        return nn.relu(nn.Dense(units, kernel_init=self.kernel_init)(x.reshape(len(x), -1)))


@gin.configurable(allowlist=["width"])
def create_torso(
    network: TorsoFactory,
    kernel_init: Initializer,
    dropout: float = 0.0,
    joins_inputs: bool = False,
    noise_scale: float = 0.0,
    width: Positive = 1,
) -> nn.Module:
    """`width` multiplies the filters of each convolution, or the units of an MLP."""
    torso = network()
    if isinstance(torso, Torso):
        return torso.clone(
            width=width, kernel_init=kernel_init, dropout=dropout, noise_scale=noise_scale
        )
    if width != 1 or dropout or joins_inputs or noise_scale:
        raise UserError(
            "create_torso.width, AuxiliaryPhase.dropout, PPOAgent.previous_action and noise_scale "
            f"need a network that is a subclass of Torso, which {type(torso).__name__} is not."
        )
    return torso


_SET_BY_THE_AGENT = ["width", "kernel_init", "dropout", "noise_scale", "name", "parent"]


@gin.configurable(denylist=_SET_BY_THE_AGENT)
class NatureTorso(Torso):
    """Mnih et al. (2015), with Dopamine's SAME padding."""

    dense_units: Count = 512

    def encode(self, x: jax.Array) -> jax.Array:
        layers = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
        return self.convolve(x, [self.conv(*layer, devices.on_accelerator()) for layer in layers])


@gin.configurable(denylist=_SET_BY_THE_AGENT)
class SmallTorso(Torso):
    """The data-efficient network of van Hasselt et al. (2019), which trains on two cores."""

    def encode(self, x: jax.Array) -> jax.Array:
        return self.convolve(x, [self.conv(filters, 5, 5, as_patches=True) for filters in (32, 64)])


@gin.configurable(denylist=_SET_BY_THE_AGENT)
class ImpalaTorso(Torso):
    """Espeholt et al. (2018): each stage is a convolution, a max-pool and two residual blocks."""

    filters: Sequence[Count] = (16, 32, 32)

    def encode(self, x: jax.Array) -> jax.Array:
        self.check_images(x)
        for filters in self.filters:
            x = self.drop(max_pool(self.conv(filters, 3)(x)))
            for _ in range(2):
                hidden = self.conv(filters, 3)(nn.relu(x))
                x += self.conv(filters, 3)(nn.relu(hidden))
        return nn.relu(x)


@gin.configurable(denylist=[*_SET_BY_THE_AGENT, "dense_units"])
class MLPTorso(Torso):
    hidden_units: Annotated[Sequence[Count], MinLen(1)] = (128, 128)

    def encode(self, x: jax.Array) -> jax.Array:
        for units in self.hidden_units[:-1]:
            x = self.dense(x, self.widen(units))
        return x

    def final_units(self) -> int:
        return self.widen(self.hidden_units[-1])
