"""Torsos: from a batch of inputs to a batch of feature vectors."""

import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp

from dopamine_memento.interfaces import Count, Positive
from dopamine_memento.messages import UserError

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

    def conv(self, x: jax.Array, filters: int, size: int, stride: int = 1) -> jax.Array:
        if x.ndim != 4:
            raise UserError(
                f"{type(self).__name__} needs images, but the observations are vectors. "
                "Bind the agent's network to @MLPTorso."
            )
        return nn.Conv(self.widen(filters), (size, size), stride, kernel_init=self.kernel_init)(x)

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
        for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = nn.relu(self.conv(x, filters, size, stride))
        return nn.relu(self.dense(x, 512))


@_configurable_torso
class SmallTorso(Torso):
    """The data-efficient network of van Hasselt et al. (2019), which trains on two cores."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for filters in (32, 64):
            x = nn.relu(self.conv(x, filters, 5, 5))
        return nn.relu(self.dense(x, 256))


@_configurable_torso
class ImpalaTorso(Torso):
    """Espeholt et al. (2018): each stage is a convolution, a max-pool and two residual blocks."""

    filters: Sequence[Count] = (16, 32, 32)
    dense_units: Count = 256

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for filters in self.filters:
            x = nn.max_pool(self.conv(x, filters, 3), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                hidden = self.conv(nn.relu(x), filters, 3)
                x += self.conv(nn.relu(hidden), filters, 3)
        return nn.relu(self.dense(nn.relu(x), self.dense_units))


@_configurable_torso
class MLPTorso(Torso):
    hidden_units: Sequence[Count] = (128, 128)

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for units in self.hidden_units:
            x = nn.relu(self.dense(x, self.widen(units)))
        return x
