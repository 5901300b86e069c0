"""One environment of a vector: its frame stack, score, time limit, launches and plateau."""

import dataclasses
import math
import numbers
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from dopamine_memento.interfaces import (
    NO_ACTION,
    STEP_DTYPE,
    Batch,
    ContextFunction,
    Episode,
    Game,
    Moment,
    Snapshot,
    State,
)
from dopamine_memento.messages import UserError

# Writes one `STEP_DTYPE` item several times faster than NumPy does.
_write_status = struct.Struct("".join(STEP_DTYPE[name].char for name in STEP_DTYPE.names)).pack_into


@dataclasses.dataclass(frozen=True)
class LaneSettings:
    game: Game
    stack_size: int
    max_episode_steps: int
    context_fn: ContextFunction | None = None
    capture_plateaus: bool = False
    for_evaluation: bool = False

    def open_batch(self, lanes: Sequence[int]) -> Batch | None:
        create = getattr(self.game, "open_batch", None)
        return create(lanes, self.for_evaluation) if create else None


class Starts(NamedTuple):
    """Where episodes begin. `None` is the game's start, as is having no states at all."""

    states: Sequence[Snapshot | None] = ()
    probabilities: Sequence[float] | None = None  # By default, equal.
    added: Sequence[int] = ()  # The positions of those that are not the run's own.
    lanes: Sequence[int] | None = None  # Those that begin here; by default, all.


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
    added_start: bool = False
    score_trace: list[tuple[int, float]] = dataclasses.field(default_factory=list)


class Lane:
    """Plays episode after episode, and writes each step into the arrays that it is given."""

    def __init__(
        self,
        index: int,
        settings: LaneSettings,
        stack: np.ndarray,
        status: np.ndarray,
        batch: Batch | None,
    ) -> None:
        """`stack` is [stack, *frame], and `status` holds one `STEP_DTYPE` item."""
        self.index = index
        self._settings = settings
        self.spec = settings.game.spec
        self._time_limit = min(settings.max_episode_steps, self.spec.max_episode_steps or np.inf)
        self._stack = stack
        self._newest = stack[-1]
        self._status = status
        # As bytes, frames move up the stack in one pass, where NumPy would copy them aside first.
        stack_bytes, size = stack.data.cast("B"), self._newest.nbytes
        self._earlier_bytes, self._later_bytes = stack_bytes[:-size], stack_bytes[size:]
        self._newest_bytes, self._status_bytes = stack_bytes[-size:], status.view(np.uint8).data
        self._rng = np.random.default_rng(0)
        self._batch = batch
        self._emulator = (
            batch.open(index, self._rng)
            if batch
            else settings.game.open(self._rng, settings.for_evaluation)
        )
        self.starts = self._own_starts = Starts()
        # Unless it is 0, an episode reports a state from one or two such periods before its end.
        self.late_period = 0
        self._recent: list[Snapshot] = []
        self._launched_from: Snapshot | None = None
        self._plateau: Snapshot | None = None

    def restart(self, seed: Sequence[int], start_states: Sequence[Snapshot]) -> None:
        self._rng.bit_generator.state = np.random.PCG64([*seed, self.index]).state
        if self._batch:
            self._batch.restart(self.index, seed)
        self.starts = self._own_starts = Starts(start_states)
        self.begin_episode(power_on=True)

    def set_starts(self, starts: Starts) -> None:
        is_meant = starts.lanes is None or self.index in starts.lanes
        self.starts = starts if is_meant else self._own_starts

    @property
    def takes_action(self) -> bool:
        return not (self._progress.ended or self._progress.life_ended)

    def step(self, action: int) -> Episode | None:
        progress = self._progress
        if progress.ended:
            self.begin_episode()
            return None
        if progress.life_ended:
            progress.life_ended = False
            self._stack[:-1] = 0
            self._publish(is_first=True)
            return None

        frame, reward, terminated, truncated, life_lost, wrapped = self._emulator.step(action)
        self._earlier_bytes[:] = self._later_bytes
        self._newest[...] = frame
        progress.length += 1
        progress.previous_action = action
        progress.score_wraps += wrapped
        game_ended = terminated or truncated
        progress.ended = game_ended or progress.length >= self._time_limit
        progress.life_ended = life_lost
        if reward:
            if not math.isfinite(reward):
                raise UserError(f"{self.spec.game} gave a reward of {reward}.")
            progress.score += reward
            progress.score_events += 1
            self._trace_score()
        context = self._publish(reward, is_terminal=terminated or life_lost)
        # The plateau is the earliest state with the highest context from which play can go on.
        if self._plateau and not game_ended and context > self._plateau.context:
            self._plateau = self.snapshot()
        if progress.ended:
            return self._finish_episode(terminated)
        if self.late_period and not (progress.length % self.late_period or progress.added_start):
            self._recent = [*self._recent[-1:], self.snapshot(with_picture=False)]
        return None

    def snapshot(self, with_picture: bool = True) -> Snapshot:
        progress = self._progress
        return Snapshot(
            suite=self.spec.suite,
            game=self.spec.game,
            emulator=self.spec.emulator,
            emulator_state=self._emulator.save(),
            frames=self._stack.copy(),
            screenshot=self.screenshot() if with_picture else None,
            score=float(progress.score),
            score_events=progress.score_events,
            lives=self._built_in("lives"),
            step=progress.start_step + progress.length,
            previous_action=progress.previous_action,
            context=float(self._status["context"][0]),
        )

    def info(self) -> dict[str, Any]:
        return self._emulator.info()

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
            "plateau": self._plateau and vars(self._plateau),
            "recent": self._recent,
        }

    def set_state(self, state: State, fresh_noise: bool = False) -> bool:
        """Returns whether the episode can go on. If not, the lane's next step begins another."""
        if not fresh_noise:
            self._rng.bit_generator.state = state["rng"]
        self._recent = state.get("recent", [])
        self._stack[:] = state["stack"]
        # Format 1 had no context but the score.
        self._status[0] = (*state["status"], state["progress"]["score"])[: len(STEP_DTYPE)]
        self._progress = _Progress(**state["progress"])
        self._plateau = state["plateau"] and Snapshot(**state["plateau"])
        self._launched_from = None
        try:
            self._emulator.load(state["emulator"], fresh_noise)
        except UserError:
            self._progress.ended = True
            return False
        return True

    def begin_episode(self, power_on: bool = False) -> None:
        (states, probabilities, added, _), rng = self.starts, self._rng
        self._recent = []
        position = int(rng.choice(len(states), p=probabilities)) if states else None
        if start := None if position is None else states[position]:
            self._emulator.load(start.emulator_state, fresh_noise=True)
            self._stack[:] = start.frames
            self._progress = _Progress(
                start.score, start.score_events, start.previous_action, start.score, start.step
            )
        else:
            self._stack[:-1] = 0
            self._stack[-1] = self._emulator.reset(power_on)
            self._progress = _Progress()
        self._launched_from, self._progress.added_start = start, position in added
        context = self._publish(is_first=True)
        if self._settings.capture_plateaus:
            self._plateau = (
                dataclasses.replace(start, context=context) if start else self.snapshot()
            )
            self._trace_score()

    def _trace_score(self) -> None:
        if self._plateau:
            progress = self._progress
            progress.score_trace.append((progress.start_step + progress.length, progress.score))

    def _finish_episode(self, terminated: bool) -> Episode:
        progress = self._progress
        self._trace_score()
        trace = np.array(progress.score_trace, np.float64)
        return Episode(
            lane=self.index,
            score=float(progress.score),
            start_score=progress.start_score,
            length=progress.length,
            terminated=terminated,
            score_wraps=progress.score_wraps,
            level=self._built_in("level"),
            plateau=self._plateau and dataclasses.replace(self._plateau, score_trace=trace),
            added_start=progress.added_start,
            late_state=self._recent[0] if len(self._recent) == 2 else None,
        )

    def _publish(
        self, reward: float = 0.0, is_first: bool = False, is_terminal: bool = False
    ) -> float:
        """Returns the context."""
        progress = self._progress
        context = self._own_context() if self._settings.context_fn else progress.score
        _write_status(
            self._status_bytes,
            0,
            progress.previous_action,
            reward,
            progress.score,
            progress.score_events,
            progress.length,
            zlib_ng.crc32(self._newest_bytes),
            is_first,
            progress.ended or progress.life_ended,
            is_terminal,
            context,
        )
        return context

    def _own_context(self) -> float:
        progress, function = self._progress, self._settings.context_fn
        counts = progress.score, progress.score_events, progress.start_step + progress.length
        context = function and function(Moment(self._stack[-1], self.info(), *counts))
        if not isinstance(context, numbers.Real | np.bool_) or not math.isfinite(context):
            raise UserError(f"Runner.context_fn must return a finite number, not {context!r}.")
        return float(context)

    def _built_in(self, name: str) -> int | None:
        """A user's own `info` may mean anything by the same name."""
        return None if self.spec.suite == "gymnasium" else self.info().get(name)
