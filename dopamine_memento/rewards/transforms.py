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
        rewards = np.clip(after.reward, -self._limit, self._limit)
        for transform in self._transforms:
            rewards = transform(rewards, before, after)
        return np.where(after.is_first, 0, np.clip(rewards, -self._limit, self._limit))
