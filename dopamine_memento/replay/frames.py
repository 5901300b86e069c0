"""Single frames in numbered slots, on the host and, where they fit, on the accelerator too."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento import devices
from dopamine_memento.interfaces import EnvSpec


class Stacks(NamedTuple):
    """Frame stacks on their way into a jitted function: slots of the mirror, or the frames."""

    slots: np.ndarray | jax.Array | None  # [..., stack]
    frames: np.ndarray | jax.Array | None  # [..., stack, *frame]

    def look_up(self, mirror: jax.Array | None, frame_shape: tuple[int, ...]) -> jax.Array:
        if mirror is None:
            return jnp.asarray(self.frames)
        assert self.slots is not None
        return mirror[self.slots].reshape(*self.slots.shape, *frame_shape)


@functools.partial(jax.jit, donate_argnums=0)
def _write(mirror: jax.Array, first_slot: int, frames: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(mirror, frames, first_slot, axis=0)


class FrameStore:
    def __init__(self, spec: EnvSpec, num_slots: int, on_device: bool | None) -> None:
        self.host = np.zeros((num_slots, *spec.frame_shape), spec.frame_dtype)
        if on_device is None:
            on_device = devices.fits_on_accelerator(self.host.nbytes)
        # Flat frames, since a TPU would pad each image axis.
        flat_shape = (num_slots, math.prod(spec.frame_shape))
        self.mirror = jnp.zeros(flat_shape, spec.frame_dtype) if on_device else None

    def write(self, first_slot: int, frames: np.ndarray) -> None:
        self.host[first_slot : first_slot + len(frames)] = frames
        self.upload(first_slot, len(frames))

    def upload(self, first_slot: int, count: int) -> None:
        """Brings the mirror up to date with the host."""
        if self.mirror is not None and count:
            # A copy, since the transfer may still be running when the host's slots are rewritten.
            flat = self.host[first_slot : first_slot + count].reshape(count, -1).copy()
            self.mirror = _write(self.mirror, first_slot, flat)

    def upload_all(self, slots_at_once: int = 16_384) -> None:
        for first_slot in range(0, len(self.host), slots_at_once):
            self.upload(first_slot, min(slots_at_once, len(self.host) - first_slot))
            jax.block_until_ready(self.mirror)

    def stacks(self, slots: np.ndarray) -> Stacks:
        if self.mirror is None:
            return Stacks(None, self.host.take(slots, axis=0))
        return Stacks(slots.astype(np.int32), None)
