"""How a Gymnasium environment's observations become frames."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import gin
import numpy as np
from gymnasium import spaces

from dopamine_memento.messages import UserError


@gin.configurable(module="gym_lib")
@dataclasses.dataclass(frozen=True)
class GymObservations:
    """`channels` says where an image has them. Unset means last, unless the shape says otherwise.

    Such a shape is refused before training.
    """

    channels: Literal["first", "last"] | None = None

    def to_frame(self, space: spaces.Space, observation: Any) -> np.ndarray:
        """Boxes keep their axes; other spaces become flat vectors. Only bytes stay bytes."""
        is_box = isinstance(space, spaces.Box)
        frame = np.array(observation if is_box else spaces.flatten(space, observation), ndmin=1)
        if self.channels == "first":
            frame = np.moveaxis(frame, 0, 2).reshape(*frame.shape[1:3], -1)
        return frame.astype(np.uint8 if is_box and space.dtype == np.uint8 else np.float32, "C")

    def check_space(self, name: str, space: spaces.Space) -> None:
        for path, part in _parts_without_fixed_size("observation", space):
            raise UserError(
                f"{name}'s {path} is a {type(part).__name__}, which is no array of a fixed size. "
                "Bind Runner.create_environment_fn to a function that wraps the environment to "
                "drop or encode it, with gymnasium.wrappers.FilterObservation or "
                "TransformObservation (for MiniGrid, minigrid.wrappers.ImgObsWrapper)."
            )
        if self.channels and len(space.shape or ()) < 3:
            raise UserError(f"GymObservations.channels is bound, but {name} shows {space}.")

    def check_layout(self, name: str, shape: tuple[int, ...]) -> None:
        """For convolutions, which read a frame as [height, width, channels]."""
        if self.channels or len(shape) < 3:
            return
        first, second, third = shape[:3]
        if len(shape) > 3 or first < min(second, third) or first != second == third:
            raise UserError(
                f"{name}'s images of shape {shape} seem to have their channels first, and would "
                f"be read as {first}×{second} pixels. Bind GymObservations.channels = 'first', or "
                "'last' if that reading is right."
            )


def _parts_without_fixed_size(path: str, space: spaces.Space) -> Iterator[tuple[str, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple | spaces.OneOf):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from _parts_without_fixed_size(f"{path}[{key!r}]", part)
        return
    try:
        spaces.flatdim(space)
    except (ValueError, NotImplementedError):
        yield path, space
