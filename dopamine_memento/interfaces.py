"""The records and protocols through which the parts of the library meet."""

import dataclasses
from collections.abc import Callable, Sequence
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
    previous_action: np.ndarray
    reward: np.ndarray  # Raw, for the previous action.
    score: np.ndarray  # Raw, from the game's start.
    score_events: np.ndarray  # Non-zero rewards since the game's start.
    episode_step: np.ndarray  # Since the reset or launch.
    frame_digest: np.ndarray  # A checksum of the newest frame, for noticing repeats.
    is_first: np.ndarray
    is_last: np.ndarray
    is_terminal: np.ndarray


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


class Episode(NamedTuple):
    """A finished episode."""

    lane: int
    score: float  # Raw, including `start_score`.
    start_score: float
    length: int
    terminated: bool
    score_wraps: int
    level: int | None
    plateau: Snapshot | None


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

    def lives(self) -> int | None: ...

    def level(self) -> int | None: ...

    def screenshot(self) -> np.ndarray | None: ...


class Game(Protocol):
    """A recipe for emulators, small enough to send to worker processes."""

    @property
    def spec(self) -> EnvSpec: ...

    def open(self, rng: np.random.Generator, for_evaluation: bool = False) -> Emulator: ...


class Stateful(Protocol):
    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


class VectorEnv(Stateful, Protocol):
    """Many lanes of one game. Sending and receiving are apart, so that learning can overlap."""

    @property
    def num_lanes(self) -> int: ...

    def restart(self, seed: Sequence[int], start_states: Sequence[Snapshot] = ()) -> Step:
        """Begins anew. Each episode starts at a uniform draw from `start_states`, if any."""

    def send(self, actions: np.ndarray) -> None: ...

    def receive(self) -> tuple[Step, list[Episode]]: ...

    def current_step(self) -> Step: ...

    def screenshot(self, lane: int) -> np.ndarray | None: ...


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


@dataclasses.dataclass(frozen=True)
class AgentContext:
    """What an agent needs to know of its run."""

    spec: EnvSpec
    num_lanes: int
    seed: Sequence[int]
    skip_exploration: bool = False


class Actor(Protocol):
    """What the rollout loop drives."""

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        """Takes in a step, with the transformed rewards that led to it."""

    def act(self, step: Step) -> np.ndarray: ...

    def learn(self) -> None:
        """Does the work that may overlap emulation."""


class Agent(Actor, Stateful, Protocol):
    """A learner on many lanes. `get_state` holds all but `weights` and `experience`."""

    stack_size: int
    first_update: tuple[int, str]  # After how many steps, and the bindings that decide it.

    @property
    def weights(self) -> Tree: ...

    @weights.setter
    def weights(self, weights: Tree) -> None: ...

    @property
    def updates(self) -> int: ...

    @property
    def experience(self) -> RowLog: ...

    @property
    def experience_steps(self) -> int:
        """How many steps `experience` will hold."""

    def allocate(self, num_start_states: int) -> None:
        """Reserves the memory for training, which evaluation alone does not need."""

    def pop_summary(self) -> State:
        """Statistics since the last call."""

    def policy(self, seed: Sequence[int]) -> Policy:
        """The evaluation policy, frozen at the current weights."""

    def frozen_problem(self, sources: Any) -> Any:
        """From `agents.frozen.Sources` to the `FrozenProblem` on which interference is measured."""
