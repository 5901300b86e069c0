"""Torsos: from a batch of inputs to a batch of feature vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
from annotated_types import MinLen

from dopamine_memento import devices
from dopamine_memento.interfaces import Count, Positive, Tree
from dopamine_memento.messages import UserError
from dopamine_memento.networks.convolutions import convolve_patches, max_pool
from dopamine_memento.networks.layers import Initializer, Layer, linear

TorsoFactory = Callable[..., nn.Module]

XAVIER_UNIFORM = nn.initializers.xavier_uniform()
# In a shrunken frame, a ball is much fainter than the scenery.
_MOTION_GAIN = 4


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
    """A subclass's `encode`, then a dense layer. `create_torso` sets the first six fields.

    Dropout applies only in a call that is given a `dropout` random stream.
    """

    width: float = 1.0
    kernel_init: Initializer = XAVIER_UNIFORM
    dropout: float = 0.0
    noise_scale: float = 0.0  # Of the dense layer.
    layer_norm: bool = False
    compute_dtype: Any = None  # Of its own layers, whose parameters stay float32.
    dense_units: Count = 256

    def encode(self, x: jax.Array) -> Tree:
        raise NotImplementedError

    @nn.compact
    def __call__(
        self, x: jax.Array, *joined: jax.Array, noise: jax.Array | None = None
    ) -> jax.Array:
        return self.final_layer(self.encode(x), joined, noise)

    def final_layer(
        self, x: jax.Array, joined: Sequence[jax.Array], noise: Tree, is_linear: bool = False
    ) -> jax.Array:
        """Vectors in `joined`, such as the previous action, join before and after the layer."""
        x = jnp.concatenate([x.reshape(len(x), -1), *joined], axis=-1)
        units, dtype = self.final_units(), self.compute_dtype
        x = linear(units, self.kernel_init, self.noise_scale, noise, dtype=dtype)(x)
        x = x.astype(jnp.float32)
        return jnp.concatenate([self.drop(x if is_linear else self.activation()(x)), *joined], -1)

    def final_units(self) -> int:
        return self.dense_units

    def activation(self) -> Layer:
        """A ReLU, after a new layer norm over the last axis if `layer_norm` is on."""
        norm = nn.LayerNorm() if self.layer_norm else None
        return lambda x: nn.relu(norm(x) if norm else x)

    def drop(self, x: jax.Array) -> jax.Array:
        """Whole channels of an image, or single units of a vector."""
        layer = nn.Dropout(self.dropout, broadcast_dims=tuple(range(1, x.ndim - 1)))
        return layer(x, deterministic=not self.has_rng("dropout"))

    def widen(self, units: int) -> int:
        return math.ceil(units * self.width)

    def conv(
        self,
        filters: int,
        size: int,
        stride: int = 1,
        as_patches: bool = False,
        padding: str = "SAME",
    ) -> nn.Conv:
        return nn.Conv(
            self.widen(filters),
            (size, size),
            stride,
            padding,
            dtype=self.compute_dtype,
            kernel_init=self.kernel_init,
            conv_general_dilated=convolve_patches if as_patches else None,
        )

    def convolve(self, x: jax.Array, convs: Sequence[nn.Conv]) -> jax.Array:
        """Each convolution in turn, with an activation after it."""
        self.check_images(x)
        for conv in convs:
            x = self.activation()(conv(x))
        return x

    def check_images(self, x: jax.Array, min_side: int = 1) -> None:
        if x.ndim != 4:
            raise UserError(
                f"{type(self).__name__} needs images, but the observations are vectors. "
                "Bind the agent's network to @MLPTorso."
            )
        if min(x.shape[1:3]) < min_side:
            raise UserError(
                f"{type(self).__name__} needs frames of at least {min_side} pixels a side, "
                f"not {x.shape[1]}×{x.shape[2]}."
            )

    def shrink(self, x: jax.Array, factor: int) -> jax.Array:
        """Images whose pixels are the means of blocks of `factor` × `factor`."""
        self.check_images(x, min_side=factor)
        return nn.avg_pool(x, (factor, factor), (factor, factor)) if factor > 1 else x

    def dense(self, x: jax.Array, units: int) -> jax.Array:
        layer = nn.Dense(units, dtype=self.compute_dtype, kernel_init=self.kernel_init)
        return self.activation()(layer(x.reshape(len(x), -1)))


@gin.configurable(allowlist=["width", "layer_norm", "bfloat16"])
def create_torso(
    network: TorsoFactory,
    kernel_init: Initializer,
    dropout: float = 0.0,
    joins_inputs: bool = False,
    noise_scale: float = 0.0,
    width: Positive = 1,
    layer_norm: bool = False,
    bfloat16: bool = False,
) -> nn.Module:
    """Builds an agent's `network`.

    Args:
        width: Multiplies the filters of each convolution, or the units of an MLP.
        layer_norm: Whether a layer norm comes before each ReLU.
        bfloat16: Whether the torso's layers compute in bfloat16. Parameters, heads, losses and the
            optimiser stay in float32.
    """
    torso = network()
    if isinstance(torso, Torso):
        chosen: dict[str, Any] = {"width": width, "dropout": dropout, "noise_scale": noise_scale}
        chosen["layer_norm"] = layer_norm or torso.layer_norm
        chosen["compute_dtype"] = jnp.bfloat16 if bfloat16 else None
        return torso.clone(kernel_init=kernel_init, **chosen)
    if width != 1 or layer_norm or bfloat16 or dropout or joins_inputs or noise_scale:
        raise UserError(
            "create_torso's bindings, AuxiliaryPhase.dropout, PPOAgent.previous_action and "
            f"noise_scale need a subclass of Torso, which {type(torso).__name__} is not."
        )
    return torso


SET_BY_THE_AGENT = [
    "width",
    "kernel_init",
    "dropout",
    "noise_scale",
    "layer_norm",
    "compute_dtype",
    "name",
    "parent",
]


@gin.configurable(denylist=SET_BY_THE_AGENT)
class NatureTorso(Torso):
    """Mnih et al. (2015). `dense_units` sizes its last layer. Their `padding` was 'VALID'."""

    dense_units: Count = 512
    padding: Literal["SAME", "VALID"] = "SAME"

    def encode(self, x: jax.Array) -> jax.Array:
        layers = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
        as_patches = devices.on_accelerator()
        return self.convolve(x, [self.conv(*layer, as_patches, self.padding) for layer in layers])


@gin.configurable(denylist=SET_BY_THE_AGENT)
class SmallTorso(Torso):
    """The data-efficient network of van Hasselt et al. (2019), which trains on two cores.

    `dense_units` sizes its last layer.
    """

    def encode(self, x: jax.Array) -> jax.Array:
        return self.convolve(x, [self.conv(filters, 5, 5, as_patches=True) for filters in (32, 64)])


@gin.configurable(denylist=SET_BY_THE_AGENT)
class MotionTorso(Torso):
    """For small grey frames. It sees the newest one, and the changes from each to the next.

    Those hold all that the frames do, but a ball stands out in them from the first update on.
    `dense_units` sizes its last layer.
    """

    dense_units: Count = 128

    def __call__(
        self, x: jax.Array, *joined: jax.Array, noise: Tree = None, inputs: Tree = None
    ) -> jax.Array:
        if inputs is not None and x.ndim == 4 and x.shape[-1] != inputs.frames.shape[1]:
            raise UserError("MotionTorso needs grey frames: it would subtract colours as frames.")
        return super().__call__(x, *joined, noise=noise)

    def encode(self, x: jax.Array) -> jax.Array:
        self.check_images(x, min_side=12)
        x = jnp.concatenate([_MOTION_GAIN * jnp.diff(x), x[..., -1:]], axis=-1)
        first = self.conv(16, 3, 3, as_patches=True, padding="VALID")
        return self.convolve(x, [first, self.conv(32, 4, 2, devices.on_accelerator(), "VALID")])


@gin.configurable(denylist=SET_BY_THE_AGENT)
class MinAtarTorso(Torso):
    """Young and Tian (2019). `dense_units` sizes its last layer."""

    dense_units: Count = 128

    def encode(self, x: jax.Array) -> jax.Array:
        return self.convolve(x, [self.conv(16, 3, as_patches=True, padding="VALID")])


@gin.configurable(denylist=SET_BY_THE_AGENT)
class ImpalaTorso(Torso):
    """Espeholt et al. (2018): each stage is a convolution, a max-pool and two residual blocks.

    `filters` has an entry for each stage, and `dense_units` sizes the last layer.
    """

    filters: Sequence[Count] = (16, 32, 32)

    def encode(self, x: jax.Array) -> jax.Array:
        self.check_images(x)
        for filters in self.filters:
            x = self.drop(max_pool(self.conv(filters, 3)(x)))
            for _ in range(2):
                hidden = self.conv(filters, 3)(self.activation()(x))
                x += self.conv(filters, 3)(self.activation()(hidden))
        return self.activation()(x)


@gin.configurable(denylist=[*SET_BY_THE_AGENT, "dense_units"])
class MLPTorso(Torso):
    """Dense layers, with an entry of `hidden_units` for each."""

    hidden_units: Annotated[Sequence[Count], MinLen(1)] = (128, 128)

    def encode(self, x: jax.Array) -> jax.Array:
        for units in self.hidden_units[:-1]:
            x = self.dense(x, self.widen(units))
        return x

    def final_units(self) -> int:
        return self.widen(self.hidden_units[-1])
