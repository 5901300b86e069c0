"""A task and a network between whose parts nothing can interfere."""

import flax.linen as nn
import gin
import gymnasium
import numpy as np

from tests.helpers import task_bindings


@gin.configurable
class Lock(gymnasium.Env):
    """In each cell one action moves on and pays 1. The others pay a little and end the episode."""

    def __init__(self, length=12):
        self.observation_space = gymnasium.spaces.Box(0, 1, (length + 1,))
        self.action_space = gymnasium.spaces.Discrete(4)
        self._length, self._cell = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cell = 0
        return self._observe(), {}

    def step(self, action):
        is_right = action == (self._cell * 7 + self._cell // 3) % 4
        self._cell += int(is_right)
        is_over = not is_right or self._cell == self._length
        return self._observe(), 1.0 if is_right else 0.3, bool(is_over), False, {}

    def _observe(self):
        return np.eye(self._length + 1, dtype=np.float32)[self._cell]


@gin.configurable(denylist=["name", "parent"])
class LookupTable(nn.Module):
    """Its features are the cell itself, so the head holds a weight for each cell and action."""

    def __call__(self, x):
        return x.reshape(len(x), -1)


def table_on_lock(**overrides):
    bindings = task_bindings("Lock", Runner__training_steps=1500, **overrides)
    own = [line for line in bindings if "MLPTorso" not in line]
    return ["import tests.lock", *own, "JaxDQNAgent.network = @LookupTable"]
