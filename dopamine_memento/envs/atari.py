"""Atari 2600 games through ALE, with the preprocessing of Machado et al. (2018)."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Annotated

import ale_py
import cv2
import gin
import numpy as np
from ale_py import roms
from annotated_types import Ge, Le

from dopamine_memento.interfaces import EnvSpec, Outcome, SmallCount, State
from dopamine_memento.messages import UserError, suggest

_EMULATOR = f"ale-py {ale_py.__version__}"
_STICKY_PROBABILITY = 0.25
_NOOP = 0
# Q*bert and Tetris diverge when restored into an emulator that has not run yet.
_WARM_UP_FRAMES = 10
_NUM_CONSOLE_STATES = 64


@gin.configurable(module="atari_lib")
@dataclasses.dataclass(frozen=True)
class AtariPreprocessing:
    frame_skip: SmallCount = 4
    terminal_on_life_loss: bool = False
    screen_size: Annotated[int, Ge(8), Le(256)] = 84


@dataclasses.dataclass(frozen=True)
class AtariGame:
    rom: Path
    sticky_actions: bool
    preprocessing: AtariPreprocessing

    @functools.cached_property
    def spec(self) -> EnvSpec:
        return EnvSpec(
            suite="atari",
            game=_title(self.rom.stem),
            emulator=_EMULATOR,
            frame_shape=(self.preprocessing.screen_size,) * 2,
            frame_dtype="uint8",
            num_actions=len(_load_rom(self.rom).getMinimalActionSet()),
            frames_per_step=self.preprocessing.frame_skip,
        )

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> "AtariEmulator":
        return AtariEmulator(self, rng)


@gin.configurable(module="atari_lib")
def create_atari_environment(
    game_name: str | None = None, sticky_actions: bool = True
) -> AtariGame:
    """Finds a game by any usual spelling: `breakout`, `Breakout` or `ALE/Breakout-v5`."""
    binding = "create_atari_environment.game_name"
    if game_name is None:
        raise UserError(f"{binding} is not set. Give a gin file such as atari/rainbow.gin.")
    rom_ids = {_title(rom_id).lower(): rom_id for rom_id in roms.get_all_rom_ids()}
    key = re.sub(r"^ale/|(noframeskip)?-v\d+$|[^a-z0-9]", "", game_name.lower())
    if key not in rom_ids:
        nearest = suggest(key, map(_title, rom_ids.values()))
        raise UserError(f"{binding}: there is no Atari game {game_name!r}.{nearest}")
    rom = roms.get_rom_path(rom_ids[key])
    # Loading an unsupported ROM would end the process.
    if ale_py.ALEInterface.isSupportedROM(rom) is None:
        raise UserError(f"{binding}: ALE has no single-player support for {game_name!r}.")
    return AtariGame(rom, sticky_actions, AtariPreprocessing())


def _title(rom_id: str) -> str:
    return rom_id.title().replace("_", "")


def _load_rom(rom: Path) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    # ALE's own held action is not part of its saved state, so stickiness is applied here.
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("random_seed", 0)
    ale.loadROM(str(rom))
    for _ in range(_WARM_UP_FRAMES):
        ale.act(_NOOP)
    return ale


@functools.cache
def _console_states(rom: Path) -> list[ale_py.ALEState]:
    """The console after 0, 1, 2, ... resets, each of which advances its own random generator."""
    ale = _load_rom(rom)
    states = []
    for _ in range(_NUM_CONSOLE_STATES):
        states.append(ale.cloneState())
        ale.reset_game()
    return states


def unwrap_reward(reward: int, counter: int) -> int:
    """The true reward, given ALE's and the score on the game's own counter before it.

    A counter that rolls over at a power of ten shows as a loss of nearly that power. Real
    penalties of that size, such as Skiing's, take the counter below zero instead.
    """
    modulus = 10 ** len(str(counter))
    rolled_over = modulus >= 10_000 and -counter <= reward <= -0.9 * modulus
    return reward + modulus if rolled_over else reward


class AtariEmulator:
    """An episode is a function of a numbered console state, the RAM, and the executed actions.

    Some games vary their start with the RAM that the last game left (Ice Hockey) or with the
    console's generator (Assault). Resets keep both kinds of variety, in a form from which another
    version of ALE can rebuild a saved state.
    """

    def __init__(self, game: AtariGame, rng: np.random.Generator) -> None:
        self._game = game
        self._rng = rng
        self._rom_digest = hashlib.sha256(game.rom.read_bytes()).hexdigest()
        self._ale = _load_rom(game.rom)
        self._actions = [action.value for action in self._ale.getMinimalActionSet()]
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._power_on_ram = self._ale.getRAM().tobytes()

    def reset(self, power_on: bool) -> np.ndarray:
        ram = self._power_on_ram if power_on else self._ale.getRAM().tobytes()
        self._reset_with(int(self._rng.integers(_NUM_CONSOLE_STATES)), ram)
        self._ale.getScreenGrayscale(self._screens[0])
        return self._resize(self._screens[0])

    def step(self, action: int) -> Outcome:
        ale, settings = self._ale, self._game.preprocessing
        lives = ale.lives()
        held, wanted = self._executed[-1] if self._executed else _NOOP, self._actions[action]
        stickiness = _STICKY_PROBABILITY if self._game.sticky_actions else 0.0
        reward = screens_taken = 0
        for frame, draw in enumerate(self._rng.random(settings.frame_skip).tolist()):
            held = held if draw < stickiness else wanted
            self._executed.append(held)
            reward += ale.act(held)
            game_over = ale.game_over()
            life_lost = settings.terminal_on_life_loss and ale.lives() < lives
            if game_over or life_lost or frame >= settings.frame_skip - 2:
                ale.getScreenGrayscale(self._screens[screens_taken])
                screens_taken += 1
            if game_over or life_lost:
                break
        if screens_taken == 2:
            np.maximum(self._screens[0], self._screens[1], out=self._screens[0])
        true_reward = unwrap_reward(reward, self._counter) if reward < 0 else reward
        self._counter += reward
        return Outcome(
            self._resize(self._screens[0]),
            true_reward,
            game_over,
            life_lost=life_lost,
            score_wrapped=true_reward != reward,
        )

    def save(self) -> State:
        return {
            "emulator": _EMULATOR,
            "rom_digest": self._rom_digest,
            "ale": self._ale.cloneState().serialize(),
            "ram_digest": self._ram_digest(),
            "reset": self._reset,
            "executed_actions": bytes(self._executed),  # The last is the held sticky action.
            "score_counter": self._counter,
        }

    def load(self, state: State, fresh_noise: bool) -> None:
        if state["rom_digest"] != self._rom_digest:
            raise UserError("The snapshot was taken with another ROM.")
        if state["emulator"] == _EMULATOR:
            self._ale.restoreState(ale_py.ALEState(state["ale"]))
        else:
            self._reset_with(**state["reset"])
            for action in state["executed_actions"]:
                self._ale.act(action)
        if self._ram_digest() != state["ram_digest"]:
            raise UserError(f"{_EMULATOR} cannot reproduce a state saved by {state['emulator']}.")
        self._reset = state["reset"]
        self._executed = bytearray(state["executed_actions"])
        self._counter = state["score_counter"]

    def lives(self) -> int:
        return self._ale.lives()

    def level(self) -> None:
        return None

    def screenshot(self) -> np.ndarray:
        return self._ale.getScreenRGB()

    def _reset_with(self, console_state: int, ram: bytes) -> None:
        self._ale.restoreState(_console_states(self._game.rom)[console_state])
        for address, value in enumerate(ram):
            self._ale.setRAM(address, value)
        self._ale.reset_game()
        self._reset = {"console_state": console_state, "ram": ram}
        self._executed = bytearray()
        self._counter = 0

    def _ram_digest(self) -> str:
        return hashlib.sha256(self._ale.getRAM().tobytes()).hexdigest()

    def _resize(self, screen: np.ndarray) -> np.ndarray:
        size = self._game.preprocessing.screen_size
        return cv2.resize(screen, (size, size), interpolation=cv2.INTER_AREA)
