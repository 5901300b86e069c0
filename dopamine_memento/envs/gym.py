"""Any Gymnasium environment with discrete actions."""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import ale_py
import gin
import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from dopamine_memento.envs.noise import Noise
from dopamine_memento.envs.observations import GymObservations
from dopamine_memento.envs.pictures import draw_planes, to_picture
from dopamine_memento.envs.replayed import ReplayedEmulator
from dopamine_memento.envs.shipping import WithBindings
from dopamine_memento.interfaces import EnvSpec, Outcome, State
from dopamine_memento.messages import UserError


class GymGame:
    """Each lane calls `make` for an environment of its own."""

    def __init__(self, make: Callable[[], gymnasium.Env], time_limit: int | None = None) -> None:
        self._make = WithBindings(make)
        self.observations = GymObservations()
        with make() as env, make() as other:
            name = _name(env.unwrapped)
            if env.unwrapped is other.unwrapped:
                raise UserError(
                    f"Runner.create_environment_fn returns the same {name} each time, but each "
                    "lane needs its own. Build the environment inside the function."
                )
            if not isinstance(env.action_space, spaces.Discrete):
                raise UserError(f"{name} needs discrete actions, but has {env.action_space}.")
            self.observations.check_space(name, env.observation_space)
            with Noise(env):
                frame = self.observations.to_frame(env.observation_space, env.reset(seed=0)[0])
            limits = [time_limit, *(wrapper._max_episode_steps for wrapper in _time_limits(env))]
            self._registration = gymnasium.registry.get(name)
            self.spec = EnvSpec(
                suite="gymnasium",
                game=name,
                emulator=f"gymnasium {gymnasium.__version__}",
                frame_shape=frame.shape,
                frame_dtype=frame.dtype.name,
                num_actions=int(env.action_space.n),
                max_episode_steps=min(filter(None, limits), default=None),
                class_name=type(env.unwrapped).__name__,
            )

    def make(self) -> gymnasium.Env:
        if self._registration:  # A worker has not run the notebook or script that registered it.
            gymnasium.registry.setdefault(self.spec.game, self._registration)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")
            env = self._make()
        # The lane applies this limit, so that the state at which it falls can be a plateau.
        return env.env if type(env) is TimeLimit else env

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> "GymEmulator":
        return GymEmulator(self.make(), self.observations, rng)


@gin.configurable(module="gym_lib")
def create_gym_environment(
    environment_name: str = "CartPole-v1", options: dict[str, Any] | None = None
) -> GymGame:
    """The one that is registered as `environment_name`; `options` go to `gymnasium.make`."""
    try:
        namespaces = {spec.namespace for spec in gymnasium.registry.values()}
        if environment_name.startswith("MinAtar/") and "MinAtar" not in namespaces:
            importlib.import_module("minatar.gym").register_envs()
        with gymnasium.make(environment_name, **(options or {})) as env:
            spec = env.spec
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UserError(f"create_gym_environment({environment_name!r}): {error}") from None
    assert spec is not None
    make = functools.partial(gymnasium.make, spec, max_episode_steps=-1)
    return GymGame(make, spec.max_episode_steps)


def _name(env: gymnasium.Env) -> str:
    """The registered id; or the class, with its game where one class plays several."""
    if env.spec:
        return env.spec.id
    if minatar := _minatar_game(env):
        return f"{type(env).__name__}/{minatar.env_name}"
    return type(env).__name__ + (f"/{env._game}" if isinstance(env, ale_py.AtariEnv) else "")


def _minatar_game(env: gymnasium.Env) -> Any:
    adapter = sys.modules.get("minatar.gym")
    return adapter and isinstance(env, adapter.BaseEnv) and env.game


def _time_limits(env: gymnasium.Env) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, TimeLimit):
            yield env
        env = env.env


class GymEmulator(ReplayedEmulator):
    """An episode is a function of its seed, which reaches every generator that can be found."""

    def __init__(
        self, env: gymnasium.Env, observations: GymObservations, rng: np.random.Generator
    ) -> None:
        super().__init__(rng)
        assert isinstance(env.action_space, spaces.Discrete)
        self._env = env
        self._to_frame = functools.partial(observations.to_frame, env.observation_space)
        self._first_action = int(env.action_space.start)
        self._noise = Noise(env)
        self._has_begun = False
        # MinAtar's held sticky action survives a reset, so it is part of an episode's beginning.
        self._minatar = _minatar_game(env.unwrapped)

    def reset(self, power_on: bool) -> np.ndarray:
        if self._minatar and power_on:
            self._minatar.last_action = 0
        return super().reset(power_on)

    def save(self) -> State:
        return super().save() | ({"held_action": self._held_action} if self._minatar else {})

    def load(self, state: State, fresh_noise: bool) -> None:
        if self._minatar:
            # States of format 1 do not say which it was.
            *others, last = [state["held_action"]] if "held_action" in state else range(6)
            for self._minatar.last_action in others:
                with contextlib.suppress(UserError):
                    return super().load(state, fresh_noise)
            self._minatar.last_action = last
        super().load(state, fresh_noise)

    def info(self) -> dict[str, Any]:
        return dict(self._info)

    def screenshot(self) -> np.ndarray | None:
        if self._env.render_mode == "rgb_array":
            return to_picture(np.asarray(self._env.render()))
        if self._frame.ndim == 3 and self._env.observation_space.dtype == bool:
            return draw_planes(self._frame)
        return to_picture(self._frame) if self._frame.shape[2:] == (3,) else None

    def close(self) -> None:
        self._env.close()

    def _draw_seed(self) -> int:
        return int(self._rng.integers(2**31))

    def _begin(self, seed: int) -> np.ndarray:
        self._held_action = self._minatar and self._minatar.last_action
        self._noise.seed(seed)
        with self._noise:
            observation, self._info = self._env.reset(seed=seed)
        if not self._has_begun:  # Some environments build their parts at the first reset.
            self._noise.find_generators()
            self._has_begun = True
        return self._to_frame(observation)

    def _advance(self, action: int) -> Outcome:
        with self._noise:
            shown, reward, *ends, self._info = self._env.step(self._first_action + action)
        return Outcome(self._to_frame(shown), float(reward), *map(bool, ends))

    def _launch(self, seed: int, version: int) -> None:
        if version > 1:
            self._noise.find_generators()
            self._noise.seed(seed)
            for wrapper in _time_limits(self._env):
                wrapper._elapsed_steps = 0
        self._env.unwrapped.np_random = np.random.default_rng(seed)
