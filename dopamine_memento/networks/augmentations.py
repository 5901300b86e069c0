"""Augmentations (Laskin et al. 2020), as pure functions of a key and a batch of stacks.

A batch is [batch, stack, height, width], or that and channels. All frames of a stack change alike.
"""

import functools
from collections.abc import Callable
from typing import Annotated

import gin
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le

from dopamine_memento.interfaces import Count, EnvSpec, Fraction, Tree
from dopamine_memento.messages import UserError

Augmentation = Callable[[jax.Array, jax.Array], jax.Array]
_Pixels = Annotated[int, Ge(0), Le(256)]

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601


def untraced(augment: Augmentation) -> Augmentation:
    """JAX would reuse its trace of the function itself, with an earlier run's bindings in it."""
    return functools.partial(augment)


def check(binding: str, augment: Augmentation, spec: EnvSpec) -> None:
    """Refuses at the start of a run what would fail at its first use."""
    if len(spec.frame_shape) < 2:
        raise UserError(f"{binding} needs images, but the observations are vectors.")
    images = jax.ShapeDtypeStruct((2, 1, *spec.frame_shape), spec.frame_dtype)
    result = jax.eval_shape(untraced(augment), jax.random.key(0), images)
    if (result.shape, result.dtype) != (images.shape, images.dtype):
        raise UserError(f"{binding} must keep the shape and the dtype of its images.")


def apply_to(batch: Tree, augment: Augmentation, key: jax.Array) -> Tree:
    """Augments a minibatch. All frames of one of its sequences change alike."""
    frames = jnp.asarray(batch.observation.frames)
    changed = augment(key, frames.reshape(batch.num_sequences, -1, *frames.shape[2:]))
    inputs = batch.observation._replace(frames=changed.reshape(frames.shape))
    return batch._replace(observation=inputs)


def _each(key: jax.Array, images: jax.Array, change: Augmentation) -> jax.Array:
    """`change` gets its own key and one stack, as [stack, height, width, channels]."""
    stacks = images.reshape(*images.shape[:4], -1)
    return jax.vmap(change)(jax.random.split(key, len(images)), stacks).reshape(images.shape)


def _recolour_each(key: jax.Array, images: jax.Array, change: Augmentation) -> jax.Array:
    """The same, with bytes shown to `change` as floats from 0 to 1."""
    if images.dtype != jnp.uint8:
        raise UserError("Augmentations that change colours need frames of bytes.")
    return jnp.round(255 * _each(key, images / 255, change).clip(0, 1)).astype(jnp.uint8)


def shift(stack: jax.Array, offset: jax.Array, limit: int, fill: str = "constant") -> jax.Array:
    """Moves [stack, height, width, ...] down and right by `offset`; by default, fills with 0."""
    channels = stack.ndim - 3
    padded = jnp.pad(stack, [(0, 0), (limit, limit), (limit, limit), *[(0, 0)] * channels], fill)
    corner = jnp.pad(limit - offset, (1, channels))
    return jax.lax.dynamic_slice(padded, corner, stack.shape)


@gin.configurable(module="augmentations", allowlist=["max_pixels"])
def translate(key: jax.Array, images: jax.Array, max_pixels: _Pixels = 5) -> jax.Array:
    """Shifts each stack by 0 to `max_pixels` along each axis, with a random sign."""
    size_key, sign_key = jax.random.split(key)
    sizes = jax.random.randint(size_key, (len(images), 2), 0, max_pixels + 1)
    offsets = sizes * jax.random.rademacher(sign_key, sizes.shape)
    return jax.vmap(lambda stack, offset: shift(stack, offset, max_pixels))(images, offsets)


@gin.configurable(module="augmentations", allowlist=["padding"])
def crop(key: jax.Array, images: jax.Array, padding: _Pixels = 12) -> jax.Array:
    """Repeats the edges for `padding` pixels, and cuts out a random window of the first size."""
    offsets = jax.random.randint(key, (len(images), 2), -padding, padding + 1)
    return jax.vmap(lambda stack, offset: shift(stack, offset, padding, "edge"))(images, offsets)


def _paint_box(key: jax.Array, stack: jax.Array, colour: jax.Array, max_side: int) -> jax.Array:
    side_key, corner_key = jax.random.split(key)
    size = jnp.array(stack.shape[1:3])
    sides = jnp.minimum(size, jax.random.randint(side_key, (2,), -(-max_side // 3), max_side + 1))
    corner = jax.random.randint(corner_key, (2,), 0, size - sides + 1)
    places = jnp.stack(jnp.indices(stack.shape[1:3]), axis=-1) - corner
    return jnp.where(((places >= 0) & (places < sides)).all(-1, keepdims=True), colour, stack)


@gin.configurable(module="augmentations", allowlist=["max_side"])
def cutout(key: jax.Array, images: jax.Array, max_side: Count = 21) -> jax.Array:
    """Blackens a box, whose sides are from a third of `max_side` to all of it."""
    black = jnp.zeros((), images.dtype)
    return _each(key, images, lambda key, stack: _paint_box(key, stack, black, max_side))


@gin.configurable(module="augmentations", allowlist=["max_side"])
def colour_cutout(key: jax.Array, images: jax.Array, max_side: Count = 21) -> jax.Array:
    """As `cutout` with its `max_side`, in a random colour."""

    def change(key: jax.Array, stack: jax.Array) -> jax.Array:
        box_key, colour_key = jax.random.split(key)
        return _paint_box(box_key, stack, jax.random.uniform(colour_key, stack.shape[3:]), max_side)

    return _recolour_each(key, images, change)


@gin.configurable(module="augmentations", denylist=["key", "images"])
def flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Swaps left and right in half of the stacks."""
    return _each(key, images, lambda key, x: jnp.where(jax.random.bernoulli(key), x[:, :, ::-1], x))


@gin.configurable(module="augmentations", denylist=["key", "images"])
def rotate(key: jax.Array, images: jax.Array) -> jax.Array:
    """By 0, 90, 180 or 270 degrees."""
    if images.shape[2] != images.shape[3]:
        raise UserError("@rotate needs square frames.")

    def change(key: jax.Array, stack: jax.Array) -> jax.Array:
        turned = [jnp.rot90(stack, turns, axes=(1, 2)) for turns in range(4)]
        return jax.lax.select_n(jax.random.randint(key, (), 0, 4), *turned)

    return _each(key, images, change)


def _grey(stack: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.sum(stack * jnp.array(_LUMA), -1, keepdims=True), stack.shape)


def _check_colour(name: str, images: jax.Array) -> None:
    if images.shape[4:] != (3,):
        raise UserError(f"@{name} needs colour frames.")


@gin.configurable(module="augmentations", denylist=["key", "images"])
def greyscale(key: jax.Array, images: jax.Array) -> jax.Array:
    _check_colour("greyscale", images)
    return _recolour_each(key, images, lambda _, stack: _grey(stack))


def adjust_colours(
    stack: jax.Array,
    brightness: jax.Array,
    contrast: jax.Array,
    saturation: jax.Array,
    hue: jax.Array,
) -> jax.Array:
    """Three factors, and a share of a turn about the grey axis, for RGB from 0 to 1."""
    stack = stack * brightness
    level = _grey(stack).mean(axis=(1, 2), keepdims=True)
    stack = level + contrast * (stack - level)
    stack = _grey(stack) + saturation * (stack - _grey(stack))
    # Rodrigues' formula.
    along, angle = stack.mean(axis=-1, keepdims=True), 2 * jnp.pi * hue
    across = (jnp.roll(stack, 1, axis=-1) - jnp.roll(stack, -1, axis=-1)) / jnp.sqrt(3)
    return along + jnp.cos(angle) * (stack - along) + jnp.sin(angle) * across


@gin.configurable(module="augmentations", allowlist=["strength", "hue"])
def colour_jitter(
    key: jax.Array, images: jax.Array, strength: Fraction = 0.4, hue: Fraction = 0.5
) -> jax.Array:
    """Scales brightness, contrast and saturation by 1 ± `strength`, and turns by up to `hue`."""
    _check_colour("colour_jitter", images)

    def change(key: jax.Array, stack: jax.Array) -> jax.Array:
        draws = jax.random.uniform(key, (4,), minval=-1, maxval=1)
        brightness, contrast, saturation = 1 + strength * draws[:3]
        return adjust_colours(stack, brightness, contrast, saturation, hue * draws[3])

    return _recolour_each(key, images, change)


@gin.configurable(module="augmentations", denylist=["key", "images"])
def random_convolution(key: jax.Array, images: jax.Array) -> jax.Array:
    """A new 3×3 filter for each stack (Lee et al. 2020), stretched to the full range."""

    def change(key: jax.Array, stack: jax.Array) -> jax.Array:
        _, height, width, channels = stack.shape
        kernel = jax.random.normal(key, (3, 3, channels, channels))
        padded = jnp.pad(stack, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
        # Sums of shifted frames, since a filter for each stack would make a slow grouped one.
        filtered = jnp.zeros_like(stack)
        for i, j, channel in np.ndindex(kernel.shape[:3]):
            filtered += (
                padded[:, i : i + height, j : j + width, channel, None] * kernel[i, j, channel]
            )
        return (filtered - filtered.min()) / (jnp.ptp(filtered) + 1e-6)

    return _recolour_each(key, images, change)


SHIPPED = (
    translate,
    crop,
    cutout,
    colour_cutout,
    flip,
    rotate,
    greyscale,
    colour_jitter,
    random_convolution,
)
