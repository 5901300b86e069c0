"""Any Gymnasium environment with discrete actions."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import gin
import gymnasium
import numpy as np
from gymnasium import spaces

from dopamine_memento.envs.replayed import ReplayedEmulator
from dopamine_memento.interfaces import EnvSpec, Outcome
from dopamine_memento.messages import UserError


class GymGame:
    def __init__(self, make: Callable[[], gymnasium.Env], time_limit: int | None = None) -> None:
        self._make = make
        with make() as env:
            name = env.spec.id if env.spec else type(env.unwrapped).__name__
            if not isinstance(env.action_space, spaces.Discrete):
                raise UserError(f"{name} needs discrete actions, but has {env.action_space}.")
            frame = _to_frame(env.observation_space, env.reset(seed=0)[0])
            self.spec = EnvSpec(
                suite="gymnasium",
                game=name,
                emulator=f"gymnasium {gymnasium.__version__}",
                frame_shape=frame.shape,
                frame_dtype=frame.dtype.name,
                num_actions=int(env.action_space.n),
                max_episode_steps=time_limit,
            )

    @classmethod
    def from_instance(cls, env: gymnasium.Env) -> "GymGame":
        """A game whose lanes are copies of `env`."""
        time_limit = None
        # Lanes apply the limit themselves, so that a launch gets a new one.
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            time_limit, env = env._max_episode_steps, env.env
        return cls(functools.partial(copy.deepcopy, env), time_limit)

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> "GymEmulator":
        return GymEmulator(self._make(), rng)


@gin.configurable(module="gym_lib")
def create_gym_environment(
    environment_name: str = "CartPole-v1", options: dict[str, Any] | None = None
) -> GymGame:
    """A registered environment; `options` go to `gymnasium.make`."""
    try:
        with gymnasium.make(environment_name, **(options or {})) as env:
            spec = env.spec
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UserError(f"create_gym_environment({environment_name!r}): {error}") from None
    assert spec is not None
    make = functools.partial(gymnasium.make, spec, max_episode_steps=-1)
    return GymGame(make, spec.max_episode_steps)


def _to_frame(space: spaces.Space, observation: Any) -> np.ndarray:
    """Boxes keep their shape; other spaces become flat vectors. Only bytes stay bytes."""
    is_box = isinstance(space, spaces.Box)
    frame = np.array(observation if is_box else spaces.flatten(space, observation), ndmin=1)
    return frame.astype(np.uint8 if is_box and space.dtype == np.uint8 else np.float32)


class GymEmulator(ReplayedEmulator):
    def __init__(self, env: gymnasium.Env, rng: np.random.Generator) -> None:
        super().__init__(rng)
        assert isinstance(env.action_space, spaces.Discrete)
        self._env = env
        self._first_action = int(env.action_space.start)

    def level(self) -> None:
        return None

    def screenshot(self) -> np.ndarray | None:
        if self._env.render_mode == "rgb_array":
            return np.array(self._env.render())
        is_colour_image = self._frame.dtype == np.uint8 and self._frame.shape[2:] == (3,)
        return self._frame if is_colour_image else None

    def _draw_seed(self) -> int:
        return int(self._rng.integers(2**31))

    def _begin(self, seed: int) -> np.ndarray:
        return _to_frame(self._env.observation_space, self._env.reset(seed=seed)[0])

    def _advance(self, action: int) -> Outcome:
        observation, reward, terminated, truncated, _ = self._env.step(self._first_action + action)
        frame = _to_frame(self._env.observation_space, observation)
        return Outcome(frame, float(reward), bool(terminated), bool(truncated))

    def _reseed(self, seed: int) -> None:
        self._env.unwrapped.np_random = np.random.default_rng(seed)
