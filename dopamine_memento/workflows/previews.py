"""A picture of what each augmentation does."""

from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd

from dopamine_memento.envs.procgen import create_procgen_environment
from dopamine_memento.networks import augmentations
from dopamine_memento.reports.figures import style

_DRAWS = 3


def preview_augmentations(
    frame: np.ndarray | str = "coinrun",
    functions: Sequence[augmentations.Augmentation] = augmentations.SHIPPED,
    seed: int = 0,
) -> style.Chart:
    """A column of draws for each function, on an image or on a Procgen game's first frame."""
    if isinstance(frame, str):
        emulator = create_procgen_environment(frame).open(np.random.default_rng(seed))
        frame = emulator.reset(power_on=True)
    images = jax.numpy.array([[frame]] * _DRAWS)
    columns = {"original": images} | {
        augment.__name__: augment(jax.random.fold_in(jax.random.key(seed), number), images)
        for number, augment in enumerate(functions)
    }
    names = pd.DataFrame({"augmentation": list(columns)})
    chart, panels = style.panels(names, _DRAWS * len(columns), len(columns), 1.15, 1.22)
    for number, (name, drawn) in enumerate(columns.items()):
        panels[number].set_title(style.plain(name.replace("_", " "), 12), fontsize=10)
        for axes, stack in zip(panels[number :: len(columns)], drawn, strict=True):
            axes.imshow(stack[0], cmap="grey")
            axes.set_axis_off()
    return chart
