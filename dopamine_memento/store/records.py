"""What the JSON files of a run must hold for them to be read. They may hold more."""

import functools
from pathlib import Path
from typing import Annotated, Any, NotRequired

import pydantic
from annotated_types import Interval, Len
from typing_extensions import TypedDict

from dopamine_memento.interfaces import State
from dopamine_memento.store import storage

_Numbers = list[float | None]
_Pair = Annotated[list[float], Len(2, 2)]


class _Origin(TypedDict):
    stage: int
    weights: str
    num_start_states: int
    start_score: float
    starts_at_game_start: bool
    parent_id: str
    parent_steps: int
    parent_score: float | None
    frames_before: int


class Manifest(TypedDict):
    id: str
    suite: str
    game: str
    agent: str
    seed: int
    num_iterations: int
    finished: bool
    memento: _Origin | None
    settings: NotRequired[dict[str, str]]
    at_default: NotRequired[list[str]]  # The settings whose value was their Python default.


class MetricsRow(TypedDict):
    iteration: int
    agent_steps: int
    frames: int
    train_average_return: float | None
    train_max_return: float | None
    eval_average_return: NotRequired[float | None]


EpisodeRow = TypedDict("EpisodeRow", {"phase": str, "iteration": int, "return": float})


class SamplingRow(TypedDict):
    iteration: int
    frames: int
    sampled: list[_Pair]
    stored: list[_Pair]


class _Returns(TypedDict):
    parent: list[float]
    memento: list[float]
    frozen_parent: list[float]
    continued_parent: list[float]
    continued_parent_own_start: list[float]
    relay: list[float] | None


class _Scores(TypedDict):
    num_episodes: int
    versions: list[list[str | int]]  # Each stage's id and steps, and last the continued parent's.
    returns: _Returns
    # The share of the relay's episodes in which this stage acted.
    handed_over: NotRequired[Annotated[float, Interval(ge=0, le=1)] | None]


class ExperimentRecord(TypedDict):
    num_stages: int
    scores: list[_Scores]
    earlier_scores: list[_Scores]


class SweepRecord(TypedDict):
    runs: dict[str, dict[str, Any]]


class Measurement(TypedDict):
    contexts: list[str]
    relative_change: list[_Numbers]


@functools.cache
def _adapter(shape: type) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(shape)


def check(content: Any, shape: type) -> State:
    """Returns `content` as it is, or raises a `ValueError` that names its first fault."""
    try:
        _adapter(shape).validate_python(content, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise ValueError(fault.removeprefix(": ")) from None
    return content


def read(path: Path, shape: type) -> State:
    try:
        return check(storage.read_json(path), shape)
    except ValueError as fault:
        raise storage.DamagedFileError(path, fault) from None
