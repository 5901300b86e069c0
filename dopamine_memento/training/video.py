"""Records an episode as MP4."""

import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np

from dopamine_memento.envs.pictures import to_picture
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Episode, Step
from dopamine_memento.messages import UserError

# Atari's 60 frames a second at four a step, which is also Procgen's rate.
_STEPS_PER_SECOND = 15
_MIN_HEIGHT = 400


class VideoRecorder:
    """A `Watcher` that records the first episode of the first lane."""

    def __init__(self, envs: EnvPool, path: Path) -> None:
        self._envs = envs
        self._path = path.absolute()  # So that ffmpeg cannot take it for an option or a URL.
        self._writer: Generator[None, Any] | None = None
        self._finished = False

    def __call__(self, step: Step, episodes: Sequence[Episode]) -> None:
        if self._finished:
            return
        screen = self._envs.screenshot(0)
        if screen is None:
            raise UserError(
                "This environment draws no picture. For video, make it with render_mode="
                "'rgb_array': bind create_gym_environment.options = {'render_mode': 'rgb_array'}."
            )
        screen = to_picture(screen)  # A snapshot of format 1 may hold floats.
        zoom = 2 * -(-_MIN_HEIGHT // (2 * len(screen)))  # Even, as H.264 needs its sizes to be.
        frame = np.ascontiguousarray(screen.repeat(zoom, axis=0).repeat(zoom, axis=1))
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Otherwise it forks this process, JAX's threads and all, to shield ffmpeg from Ctrl-C.
            os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
            self._writer = imageio_ffmpeg.write_frames(
                str(self._path), frame.shape[1::-1], fps=_STEPS_PER_SECOND, macro_block_size=2
            )
            self._writer.send(None)
        self._writer.send(frame)
        self._finished = any(episode.lane == 0 for episode in episodes)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
