"""The five MinAtar games (Young and Tian 2019), played by the original's own code."""

import dataclasses
import functools
import importlib.metadata
import re
import runpy
import types
from typing import Any

import gin
import numpy as np

from dopamine_memento.envs.games import MINATAR_GAMES
from dopamine_memento.envs.pictures import draw_planes
from dopamine_memento.interfaces import EnvSpec, Outcome, State
from dopamine_memento.messages import UserError, suggest

_STICKY_PROBABILITY = 0.1
_NOOP = 0
_FREEWAY_STEPS = 2_501
# The attributes of a game that are not its state.
_FIXED = ("random", "channels", "action_map")


def _distribution() -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution("minatar")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            "MinAtar is not installed. In this project's folder, run `pip install '.[minatar]'`."
        ) from None


@functools.cache
def _rolled_indices(size: int, shift: int) -> np.ndarray:
    return np.roll(np.arange(size), shift)


def _roll(array: np.ndarray, shift: int, axis: int) -> np.ndarray:
    return array.take(_rolled_indices(array.shape[axis], shift), axis)


# The same results, without the general-purpose code that takes most of Space Invaders' time.
# The games sum only zeros and ones.
_QUICK_NUMPY = types.ModuleType("numpy")
vars(_QUICK_NUMPY).update(vars(np), roll=_roll, sum=np.count_nonzero)


@functools.cache
def _game_class(game: str) -> Any:
    # A game needs only NumPy, whereas importing its package would load seaborn and matplotlib.
    path = _distribution().locate_file(f"minatar/environments/{game}.py")
    rules = runpy.run_path(str(path))["Env"]
    # This copy of the game's module is ours alone.
    rules.act.__globals__["np"] = _QUICK_NUMPY
    return rules


def _copied(value: Any) -> Any:
    """A game's variable is a scalar, an array, or lists of those. `deepcopy` is far slower."""
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value


@dataclasses.dataclass(frozen=True)
class MinAtarGame:
    spec: EnvSpec
    sticky_actions: bool

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> "MinAtarEmulator":
        return MinAtarEmulator(self, rng)


@gin.configurable(module="minatar_lib")
def create_minatar_environment(
    game_name: str = "breakout", sticky_actions: bool = True
) -> MinAtarGame:
    """Finds `game_name` as `space_invaders`, `SpaceInvaders` or `MinAtar/SpaceInvaders-v1`.

    It has the minimal action set. With `sticky_actions`, one step in ten repeats the last action.
    """
    binding = "create_minatar_environment.game_name"
    if game_name.endswith("-v0"):
        raise UserError(
            f"{binding}: {game_name!r} has all six actions, whereas these games have only those "
            "that they use. Leave out '-v0', or play that id with create_gym_environment."
        )
    key = re.sub(r"minatar|-v1$|[^a-z0-9]", "", game_name.lower())
    game = {name.replace("_", ""): name for name in MINATAR_GAMES}.get(key)
    if game is None:
        nearest = suggest(key, MINATAR_GAMES)
        raise UserError(f"{binding}: there is no MinAtar game {game_name!r}.{nearest}")
    rules = _game_class(game)()
    spec = EnvSpec(
        suite="minatar",
        game=game,
        emulator=f"minatar {_distribution().version}",
        frame_shape=tuple(rules.state_shape()),
        frame_dtype="uint8",
        num_actions=len(rules.minimal_action_set()),
        max_episode_steps=_FREEWAY_STEPS if game == "freeway" else None,
    )
    return MinAtarGame(spec, sticky_actions)


class MinAtarEmulator:
    """The game draws from the lane's generator, so a state holds no noise to replay."""

    def __init__(self, game: MinAtarGame, rng: np.random.Generator) -> None:
        self._rng = rng
        self._stickiness = _STICKY_PROBABILITY if game.sticky_actions else 0.0
        self._rules = _game_class(game.spec.game)()
        self._rules.random = np.random.RandomState(rng.bit_generator)
        self._actions = self._rules.minimal_action_set()
        self._variables = [name for name in vars(self._rules) if name not in _FIXED]
        self._held = _NOOP

    def reset(self, power_on: bool) -> np.ndarray:
        if power_on:  # Otherwise the held action carries over, as in the original.
            self._held = _NOOP
        self._rules.reset()
        return self._frame()

    def step(self, action: int) -> Outcome:
        if self._rng.random() >= self._stickiness:
            self._held = self._actions[action]
        reward, terminated = self._rules.act(self._held)
        return Outcome(self._frame(), float(reward), bool(terminated))

    def save(self) -> State:
        game = {name: _copied(getattr(self._rules, name)) for name in self._variables}
        return {"game": game, "held_action": self._held}

    def load(self, state: State, fresh_noise: bool) -> None:
        if state["game"].keys() != set(self._variables):
            raise UserError("The state was saved by a version of MinAtar with other rules.")
        for name, value in state["game"].items():
            setattr(self._rules, name, _copied(value))
        self._held = state["held_action"]

    def info(self) -> State:
        return {}

    def screenshot(self) -> np.ndarray:
        return draw_planes(self._rules.state())

    def _frame(self) -> np.ndarray:
        """Bytes of 0 or 255, which networks read as 0 or 1."""
        return -self._rules.state().view(np.uint8)  # As a byte, -1 is 255.
