"""The 16 Procgen games (Cobbe et al. 2020), through envpool."""

import collections
import dataclasses
import functools
import importlib
import re
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import gin
import numpy as np
from annotated_types import Ge, Lt

from dopamine_memento.envs.games import PROCGEN_GAMES
from dopamine_memento.envs.replayed import ReplayedEmulator
from dopamine_memento.interfaces import EnvSpec, Outcome, State
from dopamine_memento.messages import UserError, suggest

# Level seeds are 32-bit integers.
_ALL_LEVELS = range(2**31 - 1)
_Level = Annotated[int, Ge(0), Lt(len(_ALL_LEVELS))]
# Each call into a pool allocates frames for all its copies.
_LANES_PER_POOL = 64
# A resumed lane finds its next level by drawing the earlier ones of its pool again.
_EPISODES_PER_POOL = 128
# A reset leaves Dodgeball's last move, and whether Miner's exit was open. One step to the right in
# a spare level overwrites both, so that an episode depends on its level and actions alone.
_GAMES_THAT_REMEMBER = ("dodgeball", "miner")
_RIGHT = 7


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
        return ProcgenEmulator(self, self._levels(for_evaluation), rng)

    def open_batch(self, lanes: Sequence[int], for_evaluation: bool) -> "ProcgenBatch":
        return ProcgenBatch(self, self._levels(for_evaluation), lanes)

    def _levels(self, for_evaluation: bool) -> range:
        return self.evaluation_levels if for_evaluation else self.training_levels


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


class _Pool:
    """Copies of a game, each of which draws its own levels, stepped by one thread."""

    def __init__(self, game: ProcgenGame, levels: range, seeds: list[int]) -> None:
        self._game = game
        self._copies = _envpool().make_gymnasium(
            game.task,
            num_envs=len(seeds),
            num_threads=1,
            seed=seeds,
            channel_first=False,
            num_levels=len(levels),
            start_level=levels.start,
        )
        self.episodes_begun = [0] * len(seeds)
        self._is_moving = False
        self._outcomes: dict[int, Outcome] = {}  # By place: those that no one has asked for yet.

    def begin(self, place: int) -> tuple[np.ndarray, int]:
        """The first frame and the level of a copy's next episode."""
        self._wait()
        if self._game.spec.game in _GAMES_THAT_REMEMBER:
            self._copies.reset(np.array([place]))
            self.step(place, _RIGHT)
        frames, info = self._copies.reset(np.array([place]))
        self.episodes_begun[place] += 1
        return frames[0], int(info["level_seed"][0])

    def send(self, actions: Mapping[int, int]) -> None:
        """Sets the copies at these places moving, ahead of their `step`."""
        self._copies.send(np.array(list(actions.values())), np.array(list(actions)))
        self._is_moving = True

    def step(self, place: int, action: int) -> Outcome:
        """If the copy has been sent an action ahead, this must be the same one."""
        self._wait()
        if place not in self._outcomes:
            self.send({place: action})
            self._wait()
        return self._outcomes.pop(place)

    def _wait(self) -> None:
        if not self._is_moving:
            return
        frames, rewards, terminated, truncated, info = self._copies.recv()
        self._is_moving = False
        is_terminal = terminated | (truncated & self._game.terminal_on_time_out)
        outcomes = map(Outcome, frames, rewards.tolist(), is_terminal.tolist(), truncated.tolist())
        self._outcomes.update(zip(info["env_id"].tolist(), outcomes, strict=True))


class ProcgenEmulator(ReplayedEmulator):
    """Each episode is a new pool of one level, so that any moment can be restored by replay."""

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
        self.pool, self.place = _Pool(self._game, range(seed, seed + 1), [0]), 0
        return self.pool.begin(0)[0]

    def _advance(self, action: int) -> Outcome:
        return self.pool.step(self.place, action)

    def _launch(self, seed: int, version: int) -> None:
        """A level is deterministic, and its clock is part of the game."""


class _BatchedEmulator(ProcgenEmulator):
    """Plays new games in a pool that lanes share. Only a restored episode has its own."""

    def __init__(self, batch: "ProcgenBatch", lane: int, rng: np.random.Generator) -> None:
        super().__init__(batch.game, batch.levels, rng)
        self._batch, self._lane = batch, lane
        self.key = self.episodes = 0  # Together with the lane, they decide the next level.

    def reset(self, power_on: bool) -> np.ndarray:
        self.pool, self.place, frame, level = self._batch.begin(self._lane, self.key, self.episodes)
        self._shared_pool = self.pool  # Kept open for the next game, through any restored ones.
        self.episodes += 1
        return self._start_history(level, frame)

    def save(self) -> State:
        return super().save() | {"levels": [self.key, self.episodes]}

    def load(self, state: State, fresh_noise: bool) -> None:
        if not fresh_noise:  # Format 1 drew the levels from the lane's generator.
            self.key, self.episodes = state.get("levels", (self.key, self.episodes))
        super().load(state, fresh_noise)


class ProcgenBatch:
    """A `Batch`. Envpool costs far less for each step of a pool of many copies."""

    def __init__(self, game: ProcgenGame, levels: range, lanes: Sequence[int]) -> None:
        self.game, self.levels, self._lanes = game, levels, lanes
        self._emulators: dict[int, _BatchedEmulator] = {}
        self._pools = weakref.WeakValueDictionary[tuple[int, int, int], _Pool]()

    def open(self, lane: int, rng: np.random.Generator) -> ProcgenEmulator:
        self._emulators[lane] = _BatchedEmulator(self, lane, rng)
        return self._emulators[lane]

    def restart(self, lane: int, seed: Sequence[int]) -> None:
        self._emulators[lane].key, self._emulators[lane].episodes = _mixed(*seed), 0

    def advance(self, actions: Mapping[int, int]) -> None:
        by_pool = collections.defaultdict[_Pool, dict[int, int]](dict)
        for lane, action in actions.items():
            emulator = self._emulators[lane]
            by_pool[emulator.pool][emulator.place] = action
        # All at once, so that no core idles while one thread hands over to the next.
        for pool, its_actions in by_pool.items():
            pool.send(its_actions)

    def begin(self, lane: int, key: int, episode: int) -> tuple[_Pool, int, np.ndarray, int]:
        """The pool, place, first frame and level of a lane's episode of that number."""
        era, earlier = divmod(episode, _EPISODES_PER_POOL)
        part, place = divmod(self._lanes.index(lane), _LANES_PER_POOL)
        pool = self._pools.get((key, era, part))
        if pool is None or pool.episodes_begun[place] > earlier:
            lanes = self._lanes[part * _LANES_PER_POOL :][:_LANES_PER_POOL]
            seeds = [_mixed(key, era, each) for each in lanes]
            pool = self._pools[key, era, part] = _Pool(self.game, self.levels, seeds)
        while pool.episodes_begun[place] < earlier:
            pool.begin(place)
        return pool, place, *pool.begin(place)


def _mixed(*numbers: int) -> int:
    """A seed of 31 bits."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0]) // 2
