"""What the JSON files of a run must hold for them to be read. They may hold more."""

import functools
from pathlib import Path
from typing import Any, NotRequired

import pydantic
from typing_extensions import TypedDict

from dopamine_memento import storage
from dopamine_memento.interfaces import State

_Numbers = list[float | None]


class _Origin(TypedDict):
    stage: int
    weights: str
    num_start_states: int
    start_score: float
    starts_at_game_start: bool
    parent_id: str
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
    sampled: list[tuple[float, int]]
    stored: list[tuple[float, int]]


class _Returns(TypedDict):
    parent: list[float]
    memento: list[float]
    frozen_parent: list[float]
    continued_parent: list[float]
    continued_parent_own_start: list[float]
    relay: list[float] | None


class _Scores(TypedDict):
    scored: str
    returns: _Returns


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


def fault_in(text: bytes, shape: type) -> str | None:
    try:
        _adapter(shape).validate_json(text, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    return None


def read(path: Path, shape: type) -> State:
    content = storage.read_json(path)
    if fault := fault_in(storage.without_mark(path.read_bytes()), shape):
        raise storage.DamagedFileError(path, fault)
    return content
