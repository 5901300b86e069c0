"""Whole episodes with compressed frames, to and from the steps of lanes."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from dopamine_memento.interfaces import NO_ACTION, EnvSpec, Step


def is_image(spec: EnvSpec) -> bool:
    shape = spec.frame_shape
    return spec.frame_dtype == "uint8" and len(shape) >= 2 and shape[2:] in ((), (3,))


def _swap_colours(image: np.ndarray) -> np.ndarray:
    """OpenCV orders them blue, green, red."""
    return image[..., ::-1] if image.ndim == 3 else image


def encode_frame(frame: np.ndarray, spec: EnvSpec) -> bytes:
    """As tensorflow-datasets stores an `Image`, or a `Tensor` with zlib."""
    if is_image(spec):
        return cv2.imencode(".png", _swap_colours(frame))[1].tobytes()
    return zlib.compress(frame.tobytes())


def decode_frame(encoded: bytes, spec: EnvSpec) -> np.ndarray:
    """Raises `ValueError` or `zlib.error` unless it is a frame of `spec`."""
    if not is_image(spec):
        return np.frombuffer(zlib.decompress(encoded), spec.frame_dtype).reshape(spec.frame_shape)
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if np.shape(image) != spec.frame_shape:
        raise ValueError(f"its frames have the shape {np.shape(image)}, not {spec.frame_shape}")
    return _swap_colours(image)


@dataclasses.dataclass
class Trajectory:
    """There is one frame more than there are actions and rewards: the final one."""

    frames: list[bytes]
    actions: list[int] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    terminated: bool = False
    # What came before a launch from a snapshot:
    earlier_frames: list[bytes] = dataclasses.field(default_factory=list)
    start_score: float = 0.0
    start_score_events: int = 0
    start_previous_action: int = NO_ACTION

    def steps(self, spec: EnvSpec, stack_size: int) -> Iterator[Step]:
        """As a single lane would have shown them."""
        earlier = [decode_frame(frame, spec) for frame in self.earlier_frames]
        blank = [np.zeros(spec.frame_shape, spec.frame_dtype)] * stack_size
        stack = [*blank, *earlier][-stack_size:]
        rewards, times = np.array([0.0, *self.rewards]), np.arange(len(self.frames))
        is_last = times == times[-1]
        columns = {
            "previous_action": np.array([self.start_previous_action, *self.actions]),
            "reward": rewards,
            "score": self.start_score + rewards.cumsum(),
            "score_events": self.start_score_events + (rewards != 0).cumsum(),
            "episode_step": times,
            "frame_digest": np.array([zlib.crc32(frame) for frame in self.frames]),
            "is_first": times == 0,
            "is_last": is_last,
            "is_terminal": is_last & self.terminated,
        }
        columns["context"] = columns["score"]
        for time, frame in enumerate(self.frames):
            stack = [*stack[1:], decode_frame(frame, spec)]
            fields = {name: column[time : time + 1] for name, column in columns.items()}
            yield Step(np.array([stack]), **fields)


def whole_episodes(steps: Iterable[Step], spec: EnvSpec) -> Iterator[Trajectory]:
    """Those whose first and last steps both come by, in the order in which they end."""
    under_way: dict[int, Trajectory] = {}
    for step in steps:
        for lane, stack in enumerate(step.observation):
            if step.is_first[lane]:
                under_way[lane] = Trajectory(
                    frames=[encode_frame(stack[-1], spec)],
                    earlier_frames=[encode_frame(f, spec) for f in stack[:-1] if stack[:-1].any()],
                    start_score=float(step.score[lane]),
                    start_score_events=int(step.score_events[lane]),
                    start_previous_action=int(step.previous_action[lane]),
                )
            elif episode := under_way.get(lane):
                episode.frames.append(encode_frame(stack[-1], spec))
                episode.actions.append(int(step.previous_action[lane]))
                episode.rewards.append(float(step.reward[lane]))
                if step.is_last[lane]:
                    episode.terminated = bool(step.is_terminal[lane])
                    yield under_way.pop(lane)
