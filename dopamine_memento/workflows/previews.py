"""Pictures of what each augmentation does, and of what an object encoder picks out."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from dopamine_memento.envs.pictures import draw_planes
from dopamine_memento.envs.procgen import create_procgen_environment
from dopamine_memento.messages import UserError
from dopamine_memento.networks import augmentations
from dopamine_memento.policies.environment import make_environment
from dopamine_memento.policies.policy import load_policy
from dopamine_memento.reports.figures import style

_DRAWS = 3
_MAX_FRAMES = 50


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


def preview_slots(
    path: str | Path,
    num_frames: int = 4,
    period_steps: int = 15,
    iteration: int | None = None,
    gin_bindings: Sequence[str] = (),
) -> style.Chart:
    """Frames from a trained agent's play, `period_steps` apart, each beside its slots' masks.

    It draws any network that has the output `masks`, of [batch, slots, height, width]. Its
    `numbers` are each mask's mean. The last two arguments are those of `load_policy`.
    """
    if not 1 <= num_frames <= _MAX_FRAMES or period_steps < 1:
        raise UserError(f"num_frames must be 1 to {_MAX_FRAMES}, and period_steps at least 1.")
    policy = load_policy(path, iteration, gin_bindings)
    frames, masks, is_over = [], [], True
    with make_environment(path, gin_bindings) as environment:
        for step in range((num_frames - 1) * period_steps + 1):
            if is_over:
                policy.reset()
                (frame, info), reward = environment.reset(), 0.0
            action = policy(frame, reward, info)
            if "masks" not in policy.outputs:
                raise UserError(f"The network of {path} has no slots: it gives no output 'masks'.")
            if step % period_steps == 0:
                frames.append(frame)
                masks.append(policy.outputs.masks)
            frame, paid, terminated, truncated, info = environment.step(action)
            reward, is_over = float(paid), terminated or truncated
    return _draw_masks(frames, np.array(masks))


def _draw_masks(frames: Sequence[np.ndarray], masks: np.ndarray) -> style.Chart:
    means = pd.DataFrame(masks.mean(axis=(2, 3))).rename_axis(index="frame", columns="slot")
    numbers, columns = means.stack().reset_index(name="mean_mask"), 1 + masks.shape[1]
    chart, panels = style.panels(numbers, len(frames) * columns, columns, 1.2, 1.22)
    for number, frame in enumerate(frames):
        first, *rest = panels[number * columns :][:columns]
        is_picture = frame.ndim == 2 or frame.shape[-1] == 3
        # Any other channels hold kinds of object, as MinAtar's do.
        first.imshow(frame if is_picture else draw_planes(frame), "grey")
        for axes, mask in zip(rest, masks[number], strict=True):
            image = axes.imshow(mask, vmin=0, vmax=1)
    for axes, title in zip(panels, ["frame", *(f"slot {k}" for k in means)], strict=False):
        axes.set_title(title, fontsize=10)
    for axes in panels:
        axes.set_axis_off()
    chart.colorbar(image, ax=panels, label="mask", shrink=0.8)
    return chart
