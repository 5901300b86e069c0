"""Atari 2600 games through ALE, with the preprocessing of Machado et al. (2018)."""

import dataclasses
import functools
import hashlib
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import ale_py
import cv2
import gin
import numpy as np
from ale_py import roms
from annotated_types import Ge, Le

from dopamine_memento.envs.history import ActionHistory
from dopamine_memento.interfaces import CountOrZero, EnvSpec, Outcome, SmallCount, State
from dopamine_memento.messages import UserError, suggest

_EMULATOR = f"ale-py {ale_py.__version__}"
_STICKY_PROBABILITY = 0.25
_NOOP = 0
_WARM_UP_FRAMES = 10
_NUM_CONSOLE_STATES = 64
_EARLIER_STATE_PERIOD = 16  # Frames.
# The end of one of Gymnasium's ids, such as `-ramNoFrameskip-v4`.
_ID_SUFFIX = re.compile(r"(-ram)?(noframeskip|deterministic)?(-v\d+)?$", re.IGNORECASE)


class Flavour(NamedTuple):
    """A game's mode and difficulty, each `None` at its default."""

    mode: int | None = None
    difficulty: int | None = None


@gin.configurable(module="atari_lib")
@dataclasses.dataclass(frozen=True)
class AtariPreprocessing:
    """How frames become observations.

    Args:
        frame_skip: The frames for which an action is held.
        terminal_on_life_loss: Whether the learner takes a lost life for the end of an episode.
        screen_size: The side of an observation, in pixels.
    """

    frame_skip: SmallCount = 4
    terminal_on_life_loss: bool = False
    screen_size: Annotated[int, Ge(8), Le(256)] = 84


@dataclasses.dataclass(frozen=True)
class AtariGame:
    rom: Path
    sticky_actions: bool
    preprocessing: AtariPreprocessing
    flavour: Flavour

    @functools.cached_property
    def spec(self) -> EnvSpec:
        return EnvSpec(
            suite="atari",
            game=_title(self.rom.stem),
            emulator=_EMULATOR,
            frame_shape=(self.preprocessing.screen_size,) * 2,
            frame_dtype="uint8",
            num_actions=_num_actions(self.rom, self.flavour),
            frames_per_step=self.preprocessing.frame_skip,
        )

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> "AtariEmulator":
        return AtariEmulator(self, rng)


@gin.configurable(module="atari_lib")
def create_atari_environment(
    game_name: str | None = None,
    sticky_actions: bool = True,
    mode: CountOrZero | None = None,
    difficulty: CountOrZero | None = None,
) -> AtariGame:
    """Finds `game_name` by any usual spelling: `breakout`, `Breakout` or `ALE/Breakout-v5`.

    With `sticky_actions`, each frame repeats the last action a quarter of the time.
    `mode` and `difficulty` are the console's switches, as ALE numbers them (Machado et al. 2018).
    """
    binding = "create_atari_environment.game_name"
    if game_name is None:
        raise UserError(f"{binding} is not set. Give a gin file such as atari/rainbow.gin.")
    if (plain := plain_game_name(game_name)) != game_name:
        sticky = not game_name.endswith("4")
        raise UserError(
            f"{binding}: {game_name!r} also fixes the frame skip, the sticky actions and the "
            f"observations, which have bindings of their own here. Bind game_name = {plain!r} and "
            f"sticky_actions = {sticky}, or play that very id with create_gym_environment."
        )
    rom_ids = {_title(rom_id).lower(): rom_id for rom_id in roms.get_all_rom_ids()}
    key = re.sub(r"^ale/|-v5$|[^a-z0-9]", "", game_name.lower())
    if key not in rom_ids:
        nearest = suggest(key, map(_title, rom_ids.values()))
        raise UserError(f"{binding}: there is no Atari game {game_name!r}.{nearest}")
    rom = roms.get_rom_path(rom_ids[key])
    # Loading an unsupported ROM would end the process.
    if ale_py.ALEInterface.isSupportedROM(rom) is None:
        raise UserError(f"{binding}: ALE has no single-player support for {game_name!r}.")
    return AtariGame(rom, sticky_actions, AtariPreprocessing(), _flavour(rom, mode, difficulty))


def plain_game_name(name: str) -> str:
    """`Breakout` for `BreakoutNoFrameskip-v4` and its kin. A name that is accepted stays as it is.

    Format 1 took such a name for the plain game, whatever its suffix said.
    """
    suffix = _ID_SUFFIX.search(name)
    assert suffix
    return name if suffix[0].lower() == "-v5" else name[: suffix.start()]


def _flavour(rom: Path, mode: int | None, difficulty: int | None) -> Flavour:
    if mode is None and difficulty is None:
        return Flavour()
    ale = _load_rom(rom, Flavour())
    modes, difficulties = ale.getAvailableModes(), ale.getAvailableDifficulties()
    for name, value, choices in (("mode", mode, modes), ("difficulty", difficulty, difficulties)):
        if value is not None and value not in choices:
            raise UserError(
                f"create_atari_environment.{name}: {_title(rom.stem)} has {choices}, not {value}."
            )
    default = ale.cloneState()
    return Flavour(
        None if mode == default.getCurrentMode() else mode,
        None if difficulty == default.getDifficulty() else difficulty,
    )


def _title(rom_id: str) -> str:
    return rom_id.title().replace("_", "")


def _load_rom(rom: Path, flavour: Flavour) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    ale = ale_py.ALEInterface()
    # ALE's own held action is not part of its saved state, so stickiness is applied here.
    ale.setFloat("repeat_action_probability", 0.0)
    ale.setInt("random_seed", 0)
    ale.loadROM(str(rom))
    # Each takes effect at the next reset.
    if flavour.mode is not None:
        ale.setMode(flavour.mode)
    if flavour.difficulty is not None:
        ale.setDifficulty(flavour.difficulty)
    for _ in range(_WARM_UP_FRAMES):
        ale.act(_NOOP)
    return ale


@functools.cache
def _num_actions(rom: Path, flavour: Flavour) -> int:
    return len(_load_rom(rom, flavour).getMinimalActionSet())


@functools.cache
def _console_states(rom: Path, flavour: Flavour) -> list[ale_py.ALEState]:
    """The console after 0, 1, 2, ... resets, each of which advances its own random generator."""
    ale = _load_rom(rom, flavour)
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

    A few frames leave something in the emulator that ALE does not save and that changes the next
    one: the last of a reset in Q*bert and Tetris, and about one in 2,000 in Yars' Revenge. So a
    restore plays the last frames again, from a slightly earlier state.
    """

    def __init__(self, game: AtariGame, rng: np.random.Generator) -> None:
        self._game = game
        self._rng = rng
        self._rom_digest = hashlib.sha256(game.rom.read_bytes()).hexdigest()
        self._ale = _load_rom(game.rom, game.flavour)
        self._actions = [action.value for action in self._ale.getMinimalActionSet()]
        self._console_states = _console_states(game.rom, game.flavour)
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
        held = int(self._executed.view()[-1]) if self._executed else _NOOP
        wanted = self._actions[action]
        stickiness = _STICKY_PROBABILITY if self._game.sticky_actions else 0.0
        reward = screens_taken = 0
        for frame, draw in enumerate(self._rng.random(settings.frame_skip).tolist()):
            held = held if draw < stickiness else wanted
            reward += self._act(held)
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
            "flavour": list(self._game.flavour),
            "ale": self._ale.cloneState().serialize(),
            "earlier": [self._earlier[0].serialize(), self._earlier[1]],
            "ram_digest": self._ram_digest(),
            "reset": self._reset,
            "executed_actions": self._executed.view(),  # The last is the held sticky action.
            "score_counter": self._counter,
        }

    def load(self, state: State, fresh_noise: bool) -> None:
        if state["rom_digest"] != self._rom_digest:
            raise UserError("The snapshot was taken with another ROM.")
        if (flavour := Flavour(*state.get("flavour", ()))) != self._game.flavour:
            raise UserError(
                f"The snapshot was taken with create_atari_environment.mode = {flavour.mode} and "
                f"difficulty = {flavour.difficulty}, unlike this run."
            )
        executed = np.frombuffer(state["executed_actions"], np.uint8)
        is_readable = state["emulator"] == _EMULATOR
        # Format 1 kept no earlier state.
        earlier, frame = state.get("earlier", (state["ale"], len(executed)))
        if is_readable and frame:
            self._earlier = (ale_py.ALEState(earlier), frame)
            self._restore_afresh(self._earlier[0])
            self._executed = ActionHistory(executed[:frame])
        else:
            self._reset_with(**state["reset"])
        for action in executed[len(self._executed) :].tolist():
            self._act(action)
        if is_readable:
            self._ale.restoreState(ale_py.ALEState(state["ale"]))
        if self._ram_digest() != state["ram_digest"]:
            raise UserError(f"{_EMULATOR} cannot reproduce a state saved by {state['emulator']}.")
        self._reset = state["reset"]
        self._counter = state["score_counter"]

    def info(self) -> State:
        return {"lives": self._ale.lives(), "ram": self._ale.getRAM()}

    def screenshot(self) -> np.ndarray:
        return self._ale.getScreenRGB()

    def _act(self, action: int) -> int:
        if len(self._executed) % _EARLIER_STATE_PERIOD == 0:
            self._earlier = (self._ale.cloneState(), len(self._executed))
        self._executed.append(action)
        return self._ale.act(action)

    def _restore_afresh(self, state: ale_py.ALEState) -> None:
        """An ordinary frame comes first, so that nothing is left of what this emulator did."""
        self._ale.restoreState(self._console_states[0])
        self._ale.act(_NOOP)
        self._ale.restoreState(state)

    def _reset_with(self, console_state: int, ram: bytes) -> None:
        self._restore_afresh(self._console_states[console_state])
        for address, value in enumerate(ram):
            self._ale.setRAM(address, value)
        self._ale.reset_game()
        self._reset = {"console_state": console_state, "ram": ram}
        self._executed = ActionHistory(np.zeros(0, np.uint8))
        self._earlier = (self._console_states[console_state], 0)  # Frame 0 is restored by a reset.
        self._counter = 0

    def _ram_digest(self) -> str:
        return hashlib.sha256(self._ale.getRAM().tobytes()).hexdigest()

    def _resize(self, screen: np.ndarray) -> np.ndarray:
        size = self._game.preprocessing.screen_size
        return cv2.resize(screen, (size, size), interpolation=cv2.INTER_AREA)
