"""The winning entry's penalty on actions that change nothing."""

import gin
import numpy as np

from dopamine_memento.interfaces import CountOrZero, EnvSpec, NonNegative, Step
from dopamine_memento.rewards.transforms import RewardTransform


@gin.configurable(allowlist=["penalty", "grace_steps"])
class NoOpPenalty(RewardTransform):
    """Subtracts `penalty` for an unchanged frame, after an episode's first `grace_steps`."""

    reads_frames = False

    def __init__(
        self, spec: EnvSpec, penalty: NonNegative = 0.1, grace_steps: CountOrZero = 10
    ) -> None:
        super().__init__(spec)
        self._penalty = penalty
        self._grace_steps = grace_steps

    def __call__(self, rewards: np.ndarray, before: Step, after: Step) -> np.ndarray:
        unchanged = after.frame_digest == before.frame_digest
        applies = (after.episode_step > self._grace_steps) & ~after.is_terminal
        return rewards - self._penalty * (unchanged & applies)
