"""The 16 Procgen games (Cobbe et al. 2020), through envpool."""

import dataclasses
import functools
import importlib
import re
import sys
from typing import Annotated, Any, Literal

import gin
import numpy as np
from annotated_types import Ge, Lt

from dopamine_memento.envs.games import PROCGEN_GAMES
from dopamine_memento.envs.replayed import ReplayedEmulator
from dopamine_memento.interfaces import EnvSpec, Outcome
from dopamine_memento.messages import UserError, suggest

# Level seeds are 32-bit integers.
_ALL_LEVELS = range(2**31 - 1)
_Level = Annotated[int, Ge(0), Lt(len(_ALL_LEVELS))]


@functools.cache
def _envpool() -> Any:
    # Envpool imports JAX, if it can, for an interface that is not used here. Workers must not.
    hide_jax = "jax" not in sys.modules
    if hide_jax:
        sys.modules["jax"] = None  # type: ignore[assignment]
    try:
        envpool = importlib.import_module("envpool")
        envpool.make_spec("CoinrunEasy-v0")
    except ImportError as error:
        remedy = "In this project's folder, run `pip install '.[procgen]'`"
        raise UserError(f"Procgen needs envpool. {remedy}. ({error})") from None
    finally:
        if hide_jax:
            del sys.modules["jax"]
    return envpool


@dataclasses.dataclass(frozen=True)
class ProcgenGame:
    spec: EnvSpec
    task: str
    training_levels: range
    evaluation_levels: range
    terminal_on_time_out: bool

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> "ProcgenEmulator":
        levels = self.evaluation_levels if for_evaluation else self.training_levels
        return ProcgenEmulator(self, levels, rng)


@gin.configurable(module="procgen_lib")
def create_procgen_environment(
    game_name: str = "coinrun",
    num_levels: _Level = 0,
    start_level: _Level = 0,
    distribution_mode: Literal["easy", "hard"] = "easy",
    evaluation_levels: Literal["all", "training"] = "all",
    terminal_on_time_out: bool = False,
) -> ProcgenGame:
    """One of the 16 games.

    Args:
        game_name: Such as 'coinrun'.
        num_levels: How many levels training draws from; 0 means all of them.
        start_level: The first of those levels.
        distribution_mode: The difficulty. The competition used 'easy'.
        evaluation_levels: Whether evaluation draws from all levels, or from those of training.
        terminal_on_time_out: Whether a level whose own time runs out has no value beyond, as in
            the original Procgen. If not, the learner bootstraps there, so stalling costs nothing.
    """
    game = re.sub(r"^procgen|-v\d+$|[^a-z]", "", game_name.lower())
    if game not in PROCGEN_GAMES:
        raise UserError(
            f"create_procgen_environment.game_name: there is no Procgen game {game_name!r}."
            + suggest(game, PROCGEN_GAMES)
        )
    levels = _ALL_LEVELS[start_level:][: num_levels or None]
    task = f"{game.title()}{distribution_mode.title()}-v0"
    emulator = f"envpool {_envpool().__version__}"
    limit = _envpool().make_spec(task).config.max_episode_steps
    spec = EnvSpec("procgen", game, emulator, (64, 64, 3), "uint8", 15, max_episode_steps=limit)
    evaluated = _ALL_LEVELS if evaluation_levels == "all" else levels
    return ProcgenGame(spec, task, levels, evaluated, terminal_on_time_out)


class ProcgenEmulator(ReplayedEmulator):
    """Each episode is a new pool of one level, which takes about a millisecond to make.

    So the lane's own generator chooses the levels, and any moment can be restored by replay.
    """

    def __init__(self, game: ProcgenGame, levels: range, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._game = game
        self._levels = levels

    def info(self) -> dict[str, Any]:
        return {"level": self._seed}

    def screenshot(self) -> np.ndarray:
        return self._frame.copy()

    def _draw_seed(self) -> int:
        return self._levels[self._rng.integers(len(self._levels))]

    def _begin(self, seed: int) -> np.ndarray:
        self._pool = _envpool().make_gymnasium(
            self._game.task, num_envs=1, seed=0, channel_first=False, num_levels=1, start_level=seed
        )
        return self._pool.reset()[0][0]

    def _advance(self, action: int) -> Outcome:
        frames, rewards, terminated, truncated, _ = self._pool.step(np.array([action], np.int32))
        is_terminal = terminated[0] or (truncated[0] and self._game.terminal_on_time_out)
        return Outcome(frames[0], float(rewards[0]), bool(is_terminal), bool(truncated[0]))

    def _launch(self, seed: int, version: int) -> None:
        """A level is deterministic, and its clock is part of the game."""
