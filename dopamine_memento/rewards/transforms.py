"""The reward transform, and a chain of them."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dopamine_memento.interfaces import EnvSpec, Step, Tree


class RewardTransform:
    """Changes the rewards of one round. Subclasses keep all that they learn in `weights`.

    Checkpoints save the weights, and a Memento agent inherits them with its parent's network.
    """

    weights: Tree = None
    reads_frames = True  # If none does, each `observation` is None, and need not be copied.

    def __init__(self, spec: EnvSpec) -> None:
        self.spec = spec

    def __call__(self, rewards: np.ndarray, before: Step, after: Step) -> np.ndarray:
        """Lanes where `after.is_first` took no action: their rewards are ignored."""
        raise NotImplementedError


TransformFactory = Callable[[EnvSpec], RewardTransform]


class RewardChain:
    """Applies transforms in order. Clipping, if on, comes both before and after them."""

    def __init__(self, transforms: Sequence[RewardTransform], clip: bool) -> None:
        self._transforms = transforms
        self._limit = 1.0 if clip else np.inf
        self.reads_frames = any(transform.reads_frames for transform in transforms)

    @property
    def weights(self) -> list[Tree]:
        return [transform.weights for transform in self._transforms]

    @weights.setter
    def weights(self, weights: list[Tree]) -> None:
        for transform, own in zip(self._transforms, weights, strict=True):
            transform.weights = own

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """What the transforms learn meanwhile is forgotten."""
        kept = self.weights
        self.weights = copy.deepcopy(kept)
        try:
            yield
        finally:
            self.weights = kept

    def __call__(self, before: Step, after: Step) -> np.ndarray:
        rewards = after.reward.clip(-self._limit, self._limit)
        if self._transforms:
            if not self.reads_frames:
                before, after = (Step._make((None, *step[1:])) for step in (before, after))
            for transform in self._transforms:
                rewards = transform(rewards, before, after)
            rewards = np.clip(rewards, -self._limit, self._limit)
        return np.where(after.is_first, 0, rewards)
