"""The records and protocols through which the parts of the library meet."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from annotated_types import Ge, Gt, Le

# Ranges of gin parameters; the config loader enforces them.
Count = Annotated[int, Gt(0)]
CountOrZero = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Fraction = Annotated[float, Ge(0), Le(1)]
BatchSize = Annotated[int, Ge(1), Le(65_536)]
# For what is allocated or unrolled by its count.
SmallCount = Annotated[int, Ge(1), Le(10_000)]
StackSize = Annotated[int, Ge(1), Le(64)]

# Nested dicts and lists of arrays, bytes and JSON scalars: what `storage.save_tree` can write.
State = dict[str, Any]
# Any JAX pytree.
Tree = Any

# The action that leaves a lane untouched.
IDLE = -1
# The previous action at the start of a game.
NO_ACTION = -1


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """What an environment is, known without running it."""

    suite: str
    game: str
    emulator: str  # Name and version.
    frame_shape: tuple[int, ...]
    frame_dtype: str
    num_actions: int
    frames_per_step: int = 1
    max_episode_steps: int | None = None  # The environment's own limit, where it is known.
    class_name: str | None = None  # Of a Gymnasium environment.

    def is_called(self, stored_name: str) -> bool:
        """Whether a stored run, snapshot or dataset that names this game may be of it.

        Format 1 knew some registered environments only by their class, such as `AtariEnv`.
        """
        return stored_name in (self.game, self.class_name)


class Step(NamedTuple):
    """Where each lane stands, and what brought it there. Lanes are on the first axis.

    The flags follow RLDS. The action taken at an `is_last` step is ignored, and the lane's next
    step `is_first`. So a step ends a real transition exactly when it is not `is_first`.
    """

    observation: np.ndarray  # [lanes, stack, *frame], newest last, zeros before the start.
    previous_action: Annotated[np.ndarray, "<i4"]
    reward: Annotated[np.ndarray, "<f8"]  # Raw, for the previous action.
    score: Annotated[np.ndarray, "<f8"]  # Raw, from the game's start.
    score_events: Annotated[np.ndarray, "<i4"]  # Non-zero rewards since the game's start.
    episode_step: Annotated[np.ndarray, "<i4"]  # Since the reset or launch.
    frame_digest: Annotated[np.ndarray, "<u4"]  # A checksum of the newest frame.
    is_first: Annotated[np.ndarray, "?"]
    is_last: Annotated[np.ndarray, "?"]
    is_terminal: Annotated[np.ndarray, "?"]
    context: Annotated[np.ndarray, "<f8"]  # The score, or the value of `Runner.context_fn`.


# One lane of a `Step`, without its observation.
STEP_DTYPE: Any = np.dtype(
    [(name, Step.__annotations__[name].__metadata__[0]) for name in Step._fields[1:]], align=True
)


class Moment(NamedTuple):
    """What `Runner.context_fn` sees of one lane. Counts are from the game's start."""

    observation: np.ndarray  # The newest frame.
    info: Mapping[str, Any]  # Gymnasium's; on Atari, `lives` and `ram`.
    score: float
    score_events: int
    step: int


ContextFunction = Callable[[Moment], float]


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """A moment of a game from which episodes can be launched."""

    suite: str
    game: str
    emulator: str
    emulator_state: State
    frames: np.ndarray  # [stack, *frame]
    screenshot: np.ndarray | None
    score: float
    score_events: int
    lives: int | None
    step: int  # Agent steps since the game's start.
    previous_action: int
    # [changes, 2]: step and score over the whole episode that this moment came from.
    score_trace: np.ndarray | None = None
    context: Any = None  # By default, the score.

    def __post_init__(self) -> None:
        if self.context is None:
            object.__setattr__(self, "context", self.score)


class Episode(NamedTuple):
    """A finished episode."""

    lane: int
    score: float  # Raw, including `start_score`.
    start_score: float
    length: int
    terminated: bool
    score_wraps: int
    level: int | None
    plateau: Snapshot | None  # Its earliest state with the highest context.
    added_start: bool = False  # Whether it began at a state that a hook added.
    late_state: Snapshot | None = None  # From shortly before its end; see `keep_late_states`.


class Outcome(NamedTuple):
    """What one action did in one emulator."""

    frame: np.ndarray
    reward: float
    terminated: bool
    truncated: bool = False
    life_lost: bool = False  # Terminal for the learner, though the episode goes on.
    score_wrapped: bool = False


class Emulator(Protocol):
    """One copy of a game. It draws all its noise from the generator that it was opened with."""

    def reset(self, power_on: bool) -> np.ndarray:
        """Starts a game. With `power_on`, nothing carries over from earlier ones."""

    def step(self, action: int) -> Outcome: ...

    def save(self) -> State: ...

    def load(self, state: State, fresh_noise: bool) -> None:
        """Returns to a saved state, or raises `UserError` if that cannot be verified."""

    def info(self) -> dict[str, Any]:
        """Of the present state. The library reads `lives` and `level`, where they are built in."""

    def screenshot(self) -> np.ndarray | None: ...


class Game(Protocol):
    """A recipe for emulators, small enough to send to worker processes."""

    @property
    def spec(self) -> EnvSpec: ...

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> Emulator: ...


class Batch(Protocol):
    """The emulators of some lanes, which a game's `open_batch` gives if they move best together."""

    def open(self, lane: int, rng: np.random.Generator) -> Emulator: ...

    def restart(self, lane: int, seed: Sequence[int]) -> None:
        """All lanes get the same seed."""

    def advance(self, actions: Mapping[int, int]) -> None:
        """Begins the steps for which these lanes' emulators will be asked next."""


class Stateful:
    """A part of a checkpoint, which saves the attributes named in `saved`."""

    saved: tuple[str, ...] = ()

    def get_state(self) -> State:
        return {name.lstrip("_"): copy.copy(getattr(self, name)) for name in self.saved}

    def set_state(self, state: State) -> None:
        vars(self).update({name: state[name.lstrip("_")] for name in self.saved})


class RowLog(Protocol):
    """The newest rows of an append-only table, which checkpoints store piece by piece."""

    @property
    def rows(self) -> range:
        """The numbers of the rows that are held."""

    def row_buffers(self, rows: range) -> list[np.ndarray]:
        """Writable, contiguous views that together hold `rows`."""


# Fills an array with the next bytes of a file.
ReadInto = Callable[[np.ndarray], None]
Policy = Callable[[Step], np.ndarray]
