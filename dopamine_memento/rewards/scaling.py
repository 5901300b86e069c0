"""Scales a rollout's rewards by a running deviation. No mean is ever subtracted from them."""

import numpy as np

from dopamine_memento.interfaces import Stateful

_EPSILON = 1e-8


class RewardScaler(Stateful):
    """Leaves rewards as they are. Its subclasses learn `moments`: a mean, variance and count."""

    saved = ("_returns",)

    def __init__(self, num_lanes: int, gamma: float) -> None:
        self.moments = np.array([0.0, 1.0, 1e-4])
        self._gamma = gamma
        self._returns = np.zeros(num_lanes)

    def scale(self, rewards: np.ndarray) -> np.ndarray:
        return rewards / np.sqrt(self.moments[1] + _EPSILON)

    def learn_and_scale(self, rewards: np.ndarray, acted: np.ndarray) -> np.ndarray:
        """Both are [time, lanes]. Where nothing was `acted`, an episode has ended."""
        return rewards


class FragmentScaler(RewardScaler):
    """The winner's: an exponential average over each lane's undiscounted sum in a rollout."""

    _RATE = 0.005

    def learn_and_scale(self, rewards: np.ndarray, acted: np.ndarray) -> np.ndarray:
        scaled = np.zeros(rewards.shape)
        for lane in np.flatnonzero(acted.any(axis=0)):
            mean, variance, _ = self.moments
            surprise = rewards[acted[:, lane], lane].sum() - mean
            self.moments[0] = mean + self._RATE * surprise
            self.moments[1] = (1 - self._RATE) * (variance + self._RATE * surprise**2)
            scaled[:, lane] = self.scale(rewards[:, lane])
        return scaled


class DiscountedReturnScaler(RewardScaler):
    """The Procgen baseline's: the deviation of all discounted sums so far, and a clip at ±10."""

    def scale(self, rewards: np.ndarray) -> np.ndarray:
        return np.clip(super().scale(rewards), -10, 10)

    def learn_and_scale(self, rewards: np.ndarray, acted: np.ndarray) -> np.ndarray:
        scaled = np.zeros(rewards.shape)
        for time, moved in enumerate(acted):
            self._returns = np.where(moved, self._gamma * self._returns + rewards[time], 0)
            if len(returns := self._returns[moved]):
                mean, variance, count = self.moments
                share, surprise = len(returns) / (count + len(returns)), returns.mean() - mean
                variance = (1 - share) * (variance + share * surprise**2) + share * returns.var()
                self.moments[:] = mean + share * surprise, variance, count + len(returns)
            scaled[time] = self.scale(rewards[time])
        return scaled


SCALERS = {
    "fragment": FragmentScaler,
    "discounted_return": DiscountedReturnScaler,
    "none": RewardScaler,
}
