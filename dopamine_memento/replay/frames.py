"""Single frames in numbered slots, on the host and, where they fit, on the accelerator too."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento import devices
from dopamine_memento.interfaces import EnvSpec, Tree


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
        """The upload may read the host's slots later, so `settle` before writing them again."""
        self.host[first_slot : first_slot + len(frames)] = frames
        self._upload(first_slot, len(frames))

    def settle(self) -> None:
        """Waits for all uploads."""
        jax.block_until_ready(self.mirror)

    def grow(self, num_slots: int) -> None:
        """In place, since there may be no room for a second copy."""
        self.settle()
        self.host.resize((num_slots, *self.host.shape[1:]), refcheck=False)
        if self.mirror is not None:
            shape = (num_slots, self.mirror.shape[1])
            self.mirror.delete()
            self.mirror = jnp.zeros(shape, self.host.dtype)
            self.upload_all()

    def upload_all(self, slots_at_once: int = 16_384) -> None:
        for first_slot in range(0, len(self.host), slots_at_once):
            self._upload(first_slot, min(slots_at_once, len(self.host) - first_slot))
            self.settle()

    def take(self, slots: np.ndarray) -> "np.ndarray | Slots":
        """The frames, or `Slots` that stand for them where they are on the device already."""
        if self.mirror is None:
            return self.host.take(slots, axis=0)
        return Slots(slots.astype(np.int32), self)

    def _upload(self, first_slot: int, count: int) -> None:
        if self.mirror is not None and count:
            flat = self.host[first_slot : first_slot + count].reshape(count, -1)
            self.mirror = _write(self.mirror, first_slot, flat)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """Frames on their way into a compiled function, which gets the frames themselves."""

    indices: np.ndarray
    store: FrameStore = dataclasses.field(metadata={"static": True})


def _is_slots(node: Tree) -> bool:
    return isinstance(node, Slots)


def mirror_of(batch: Tree) -> jax.Array | None:
    """The device's frames that the batch's `Slots` point to, if it has any."""
    leaves = jax.tree.leaves(batch, is_leaf=_is_slots)
    return next((slots.store.mirror for slots in filter(_is_slots, leaves)), None)


def look_up(batch: Tree, mirror: Tree) -> Tree:
    """The batch, with frames in place of its `Slots`."""

    def frames(leaf: Tree) -> Tree:
        if not _is_slots(leaf):
            return leaf
        return mirror[leaf.indices].reshape(*leaf.indices.shape, *leaf.store.host.shape[1:])

    return jax.tree.map(frames, batch, is_leaf=_is_slots)
