"""Turns what an environment draws or shows into RGB bytes."""

import colorsys
import functools

import numpy as np


def to_picture(image: np.ndarray) -> np.ndarray:
    """[height, width, 3] bytes, from a grey, RGB or RGBA image. Fractions are of full white."""
    image = np.atleast_3d(image)
    if image.dtype != np.uint8:
        white = 255 if image.dtype.kind in "fb" and image.max() <= 1 else 1
        image = np.clip(np.rint(image * white), 0, 255).astype(np.uint8)
    return image[..., :3].copy() if image.shape[2] >= 3 else image[..., :1].repeat(3, axis=2)


def draw_planes(planes: np.ndarray) -> np.ndarray:
    """A grid with one channel for each kind of object, as a colour for each kind on black."""
    kinds = planes.shape[2]
    # NumPy reduces a first axis much faster than a short last one.
    present = planes.transpose(2, 0, 1).copy() > 0
    topmost = (present * np.arange(1, kinds + 1)[:, None, None]).max(axis=0)
    return _palette(kinds).take(topmost, axis=0)


@functools.cache
def _palette(kinds: int) -> np.ndarray:
    colours = [colorsys.hsv_to_rgb(kind / kinds, 0.7, 255) for kind in range(kinds)]
    return np.array([(0, 0, 0), *colours]).astype(np.uint8)
