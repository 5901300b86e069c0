"""What the JSON files of a run must hold for them to be read. They may hold more."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pydantic
from annotated_types import Interval, Len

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


class _ForkOrigin(TypedDict):
    parent_id: str
    parent_steps: int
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
    # Of a run that went on from another's checkpoint. Its own logs count from 0.
    fork: NotRequired[_ForkOrigin | None]
    settings: NotRequired[dict[str, str]]
    at_default: NotRequired[list[str]]  # The settings whose value was their Python default.


class _PlayedScores(TypedDict):
    play_steps: int
    before: list[_Numbers]  # By context and episode.
    control: list[_Numbers]
    after: list[list[_Numbers]]


class Measurement(TypedDict):
    contexts: list[str]
    relative_change: list[_Numbers]
    scores: NotRequired[_PlayedScores]


PROBE_MATRICES = "probe_matrices"


class MetricsRow(TypedDict):
    iteration: int
    agent_steps: int
    frames: int
    train_average_return: float | None
    train_max_return: float | None
    eval_average_return: NotRequired[float | None]
    probe_matrices: NotRequired[Measurement]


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


_Episodes = Annotated[list[float], Len(1)]


class _Replicate(TypedDict):
    late: Annotated[list[_Episodes], Len(1)]  # For each late checkpoint, oldest first.
    plain: _Episodes
    averaged: _Episodes


class _Gain(TypedDict):
    baseline: float
    gain: float
    gain_low: float
    gain_high: float
    gain_percent: float | None  # None over a baseline that is negative or near 0.


class _Fork(_Gain):
    cause: str
    compared_with: str
    gin: list[str]
    replicates: Annotated[list[_Replicate], Len(2)]
    returns: list[float]
    plain_returns: list[float]
    averaged_returns: list[float]
    verdict: Literal["named", "too_small", "open", "ruled_out", "worse"]
    least_gain: float  # That would matter.
    largest_gain_allowed: float | None  # None if it was named, or if no return varied.
    replicates_needed: int | None  # To settle an open gain, if any number would.


class _Best(_Gain):
    fork: str
    replicate: int
    weights: Literal["plain", "averaged"]
    episodes: _Episodes
    mean: float


class _Averaging(_Gain):
    helped: bool


class _Parent(TypedDict):
    id: str
    steps: int
    episodes: _Episodes  # With its plain weights.
    averages: NotRequired[bool]


class _Frames(TypedDict):
    parent: int
    fork: int  # Of one replicate.
    search: int  # Of all forks.


class DiagnosisRecord(TypedDict):
    game: str
    agent: str
    min_gain: float
    frames: _Frames
    parent: _Parent
    forks: dict[str, _Fork]
    untested: dict[str, str]  # Why, by cause.
    causes: list[str]
    confidence: float  # Of each fork's interval.
    averaging: _Averaging
    best: _Best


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
