"""Torsos: from a batch of inputs to a batch of feature vectors."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp

from dopamine_memento import devices
from dopamine_memento.interfaces import Count, Positive
from dopamine_memento.messages import UserError
from dopamine_memento.networks.convolutions import convolve_patches, in_halves

Initializer = jax.nn.initializers.Initializer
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
    """The agent sets `kernel_init`, and `create_torso` sets `width`."""

    width: float = 1.0
    kernel_init: Initializer = XAVIER_UNIFORM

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
        return in_halves(lambda x: functools.reduce(lambda x, f: nn.relu(f(x)), convs, x), x)

    def check_images(self, x: jax.Array) -> None:
        if x.ndim != 4:
            raise UserError(
                f"{type(self).__name__} needs images, but the observations are vectors. "
                "Bind the agent's network to @MLPTorso."
            )

    def dense(self, x: jax.Array, units: int) -> jax.Array:
        return nn.Dense(units, kernel_init=self.kernel_init)(x.reshape(len(x), -1))


@gin.configurable(allowlist=["width"])
def create_torso(network: TorsoFactory, kernel_init: Initializer, width: Positive = 1) -> nn.Module:
    """`width` multiplies the filters of each convolution, or the units of an MLP."""
    torso = network()
    if isinstance(torso, Torso):
        return torso.clone(width=width, kernel_init=kernel_init)
    if width != 1:
        raise UserError("create_torso.width needs a network that is a subclass of Torso.")
    return torso


_configurable_torso = gin.configurable(denylist=["width", "kernel_init"])


@_configurable_torso
class NatureTorso(Torso):
    """Mnih et al. (2015), with Dopamine's SAME padding."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
        convs = [self.conv(*layer, as_patches=devices.on_accelerator()) for layer in layers]
        return nn.relu(self.dense(self.convolve(x, convs), 512))


@_configurable_torso
class SmallTorso(Torso):
    """The data-efficient network of van Hasselt et al. (2019), which trains on two cores."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        convs = [self.conv(filters, 5, 5, as_patches=True) for filters in (32, 64)]
        return nn.relu(self.dense(self.convolve(x, convs), 256))


@_configurable_torso
class ImpalaTorso(Torso):
    """Espeholt et al. (2018): each stage is a convolution, a max-pool and two residual blocks."""

    filters: Sequence[Count] = (16, 32, 32)
    dense_units: Count = 256

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        self.check_images(x)
        for filters in self.filters:
            x = nn.max_pool(self.conv(filters, 3)(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                hidden = self.conv(filters, 3)(nn.relu(x))
                x += self.conv(filters, 3)(nn.relu(hidden))
        return nn.relu(self.dense(nn.relu(x), self.dense_units))


@_configurable_torso
class MLPTorso(Torso):
    hidden_units: Sequence[Count] = (128, 128)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for units in self.hidden_units:
            x = nn.relu(self.dense(x, self.widen(units)))
        return x
