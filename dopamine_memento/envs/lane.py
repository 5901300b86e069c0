"""One environment of a vector: its frame stack, score, time limit, launches and plateau."""

import dataclasses
import math
import zlib
from collections.abc import Sequence

import numpy as np

from dopamine_memento.envs import snapshots
from dopamine_memento.interfaces import NO_ACTION, Episode, Game, Snapshot, State
from dopamine_memento.messages import UserError

# The fields of a `Step` other than its observation.
STATUS_DTYPE = np.dtype(
    [
        ("previous_action", np.int32),
        ("reward", np.float64),
        ("score", np.float64),
        ("score_events", np.int32),
        ("episode_step", np.int32),
        ("frame_digest", np.uint32),
        ("is_first", np.bool_),
        ("is_last", np.bool_),
        ("is_terminal", np.bool_),
    ],
    align=True,
)


@dataclasses.dataclass(frozen=True)
class LaneSettings:
    game: Game
    stack_size: int
    max_episode_steps: int
    capture_plateaus: bool = False
    for_evaluation: bool = False


@dataclasses.dataclass
class _Progress:
    """How far the current episode has come."""

    score: float = 0.0
    score_events: int = 0
    previous_action: int = NO_ACTION
    start_score: float = 0.0
    start_step: int = 0
    length: int = 0
    score_wraps: int = 0
    life_ended: bool = False
    ended: bool = False
    score_trace: list[tuple[int, float]] = dataclasses.field(default_factory=list)


class Lane:
    """Plays episode after episode, and writes each step into the arrays that it is given."""

    def __init__(
        self, index: int, settings: LaneSettings, stack: np.ndarray, status: np.ndarray
    ) -> None:
        """`stack` is [stack, *frame], and `status` holds one `STATUS_DTYPE` item."""
        self.index = index
        self._settings = settings
        self._spec = settings.game.spec
        self._time_limit = min(settings.max_episode_steps, self._spec.max_episode_steps or np.inf)
        self._stack = stack
        self._status = status
        self._rng = np.random.default_rng(0)
        self._emulator = settings.game.open(self._rng, settings.for_evaluation)
        self._start_states: Sequence[Snapshot] = ()
        self._launched_from: Snapshot | None = None
        self._plateau: Snapshot | None = None

    def restart(self, seed: Sequence[int], start_states: Sequence[Snapshot]) -> None:
        self._rng.bit_generator.state = np.random.PCG64([*seed, self.index]).state
        self._start_states = start_states
        self._begin_episode(power_on=True)

    def step(self, action: int) -> Episode | None:
        progress = self._progress
        if progress.ended:
            self._begin_episode(power_on=False)
            return None
        if progress.life_ended:
            progress.life_ended = False
            self._stack[:-1] = 0
            self._publish(is_first=True)
            return None

        outcome = self._emulator.step(action)
        self._stack[:-1] = self._stack[1:]
        self._stack[-1] = outcome.frame
        progress.length += 1
        progress.previous_action = action
        progress.score_wraps += outcome.score_wrapped
        game_ended = outcome.terminated or outcome.truncated
        progress.ended = game_ended or progress.length >= self._time_limit
        progress.life_ended = outcome.life_lost
        if outcome.reward:
            if not math.isfinite(outcome.reward):
                raise UserError(f"{self._spec.game} gave a reward of {outcome.reward}.")
            progress.score += outcome.reward
            progress.score_events += 1
            self._note_score(can_continue=not game_ended)
        self._publish(outcome.reward, is_terminal=outcome.terminated or outcome.life_lost)
        return self._finish_episode(outcome.terminated) if progress.ended else None

    def snapshot(self) -> Snapshot:
        progress = self._progress
        return Snapshot(
            suite=self._spec.suite,
            game=self._spec.game,
            emulator=self._spec.emulator,
            emulator_state=self._emulator.save(),
            frames=self._stack.copy(),
            screenshot=self.screenshot(),
            score=float(progress.score),
            score_events=progress.score_events,
            lives=self._emulator.lives(),
            step=progress.start_step + progress.length,
            previous_action=progress.previous_action,
        )

    def screenshot(self) -> np.ndarray | None:
        # An emulator's screen can be stale until the first step after a restore.
        if self._launched_from and self._progress.length == 0:
            return self._launched_from.screenshot
        return self._emulator.screenshot()

    def get_state(self) -> State:
        return {
            "rng": self._rng.bit_generator.state,
            "emulator": self._emulator.save(),
            "stack": self._stack.copy(),
            "status": self._status.item(),
            "progress": vars(self._progress) | {"score_trace": list(self._progress.score_trace)},
            "plateau": self._plateau and snapshots.to_state(self._plateau),
        }

    def set_state(self, state: State) -> bool:
        """Returns whether the episode can go on. If not, the lane's next step begins another."""
        self._rng.bit_generator.state = state["rng"]
        self._stack[:] = state["stack"]
        self._status[0] = tuple(state["status"])
        self._progress = _Progress(**state["progress"])
        self._plateau = state["plateau"] and Snapshot(**state["plateau"])
        self._launched_from = None
        try:
            self._emulator.load(state["emulator"], fresh_noise=False)
        except UserError:
            self._progress.ended = True
            return False
        return True

    def _begin_episode(self, power_on: bool) -> None:
        if self._start_states:
            start = self._start_states[int(self._rng.integers(len(self._start_states)))]
            self._emulator.load(start.emulator_state, fresh_noise=True)
            self._stack[:] = start.frames
            self._progress = _Progress(
                start.score, start.score_events, start.previous_action, start.score, start.step
            )
        else:
            start = None
            self._stack[:-1] = 0
            self._stack[-1] = self._emulator.reset(power_on)
            self._progress = _Progress()
        self._launched_from = start
        if self._settings.capture_plateaus:
            self._plateau = start or self.snapshot()
            self._note_score(can_continue=False)
        self._publish(is_first=True)

    def _note_score(self, can_continue: bool) -> None:
        """The plateau is the earliest state with the highest score from which play can go on."""
        if self._plateau is None:
            return
        progress = self._progress
        progress.score_trace.append((progress.start_step + progress.length, progress.score))
        if can_continue and progress.score > self._plateau.score:
            self._plateau = self.snapshot()

    def _finish_episode(self, terminated: bool) -> Episode:
        progress = self._progress
        self._note_score(can_continue=False)
        trace = np.array(progress.score_trace, np.float64)
        return Episode(
            lane=self.index,
            score=float(progress.score),
            start_score=progress.start_score,
            length=progress.length,
            terminated=terminated,
            score_wraps=progress.score_wraps,
            level=self._emulator.level(),
            plateau=self._plateau and dataclasses.replace(self._plateau, score_trace=trace),
        )

    def _publish(
        self, reward: float = 0.0, is_first: bool = False, is_terminal: bool = False
    ) -> None:
        progress = self._progress
        self._status[0] = (
            progress.previous_action,
            reward,
            progress.score,
            progress.score_events,
            progress.length,
            zlib.crc32(self._stack[-1].data),
            is_first,
            progress.ended or progress.life_ended,
            is_terminal,
        )
