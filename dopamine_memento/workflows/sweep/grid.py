"""A named cross product of gin bindings, expanded into a configuration for each run."""

import copy
import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gin
from annotated_types import MinLen

from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.gin_files import Binding, Macro, Statement
from dopamine_memento.envs.games import ATARI_GAMES, PROCGEN_GAMES
from dopamine_memento.interfaces import Count, CountOrZero
from dopamine_memento.messages import UserError
from dopamine_memento.store.run_directory import SweepLayout

_MAX_RUNS = 20_000
_MAX_LABEL = 40
# File systems allow 255 bytes, and a job's files add a suffix.
_MAX_NAME = 200


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Axis:
    """One dimension of a sweep, named by its gin scope, as in `seed/Axis.values`.

    Args:
        binding: The gin parameter or macro that the axis varies.
        values: The values that `binding` takes, one in each run.
        groups: Named lists of gin files and bindings, of which each run gets one. They take the
            place of `binding` and `values`.
    """

    binding: str | None = None
    values: Annotated[Sequence[Any], MinLen(1)] | None = None
    groups: Annotated[dict[str, list[str]], MinLen(1)] | None = None


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a sweep does at each point of its grid. An axis's group may bind these too.

    Args:
        command: Whether each point trains one agent, or runs a whole experiment or diagnosis.
        drop_replay: Whether a run's replay is deleted once it has finished. The run can then be
            evaluated and be a parent, but cannot be trained further.
    """

    command: Literal["train", "experiment", "diagnose"] = "train"
    drop_replay: bool = False


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Resources:
    """What each run of a sweep gets of the machine or the cluster.

    Args:
        cores_per_run: How many CPU cores a run uses. By default it gets a fair share, or one core
            on a Ray cluster without accelerators.
        use_gpus: Whether each run gets a GPU or TPU of its own. By default, if there are any.
        retries: How often a run is restarted after it is killed or its Ray node dies. A run that
            fails by itself is not restarted.
    """

    cores_per_run: Count | None = None
    use_gpus: bool | None = None
    retries: CountOrZero = 3


@gin.configurable
def atari_games() -> list[str]:
    return list(ATARI_GAMES)


@gin.configurable
def procgen_games() -> list[str]:
    return list(PROCGEN_GAMES)


class Point(NamedTuple):
    """One run of a grid."""

    name: str
    choices: dict[str, Any]  # By axis: a group's name, or the value as JSON can hold it.
    config: Config
    sweep: Sweep


class Grid(NamedTuple):
    points: list[Point]
    resources: Resources


class _Option(NamedTuple):
    choice: Any
    label: str
    statements: list[Statement]
    direct: list[Statement]  # Those that it states itself, and does not include.


def expand(files: Sequence[str | Path], bindings: Sequence[str]) -> Grid:
    """A choice takes effect where its axis is first mentioned, so later lines win as ever."""
    statements = list(gin_files.parse(files, bindings))
    places: dict[str, int] = {}
    for place, statement in enumerate(statements):
        if isinstance(statement, Binding) and statement.key.configurable == "Axis":
            places.setdefault(statement.key.scope, place)
    if not places or "" in places:
        raise UserError("A sweep needs named axes, such as seed/Axis.values; see docs/sweeps.md.")
    own = [s for s in statements if isinstance(s, Macro) or _configures_the_grid(s)]
    settings = Config().add(own, allow_unused_macros=True)
    axes = [list(_options(name, settings, statements[place])) for name, place in places.items()]
    if (count := math.prod(map(len, axes))) > _MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {_MAX_RUNS:,}.")

    points = []
    for options in itertools.product(*axes):
        chosen = dict(zip(places, options, strict=True))
        spliced = list(statements)
        for name, option in reversed(chosen.items()):
            spliced[places[name] : places[name]] = option.statements
        points.append(_point(chosen, spliced))
    _check_distinct(points)
    return Grid(points, Resources(**settings.arguments("Resources")))


def read_job(layout: SweepLayout, name: str) -> Config:
    config = Config().extend([layout.config(name)])
    return config.resuming(config)  # It was checked before, with knowledge of who bound what.


def _configures_the_grid(statement: Statement) -> bool:
    return isinstance(statement, Binding) and statement.key.configurable in ("Axis", "Resources")


def _options(name: str, settings: Config, mention: Statement) -> Iterator[_Option]:
    axis = Axis(**settings.arguments("Axis", scope=name))
    # Only a call, such as @atari_games(), is evaluated: other references are the run's to resolve.
    values = copy.deepcopy(axis.values) if hasattr(axis.values, "evaluate") else axis.values
    if axis.binding and values and not axis.groups:
        for value in values:
            is_plain = isinstance(value, str | int | float | None)
            statements = list(gin_files.parse_text(f"{axis.binding} = {value!r}"))
            yield _Option(value if is_plain else repr(value), _label(value), statements, statements)
    elif axis.groups and not (axis.binding or values):
        assert isinstance(mention, Binding)
        for group, lines in axis.groups.items():
            parsed = gin_files.parse_lines(lines, mention.beside)
            if any(map(_configures_the_grid, parsed)):
                raise UserError(f"The group {group!r} of {name}/Axis binds an Axis or Resources.")
            direct = gin_files.parse([], [x for x in lines if not gin_files.is_file_name(x)])
            yield _Option(group, _label(group), parsed, list(direct))
    else:
        raise UserError(f"{name}/Axis needs either a binding and values, or groups.")


def _label(value: Any) -> str:
    """Safe in a path. It depends on this value alone, so adding others renames no directory."""
    text = value if isinstance(value, str) else repr(value).removeprefix("@")
    safe = re.sub(r"[^A-Za-z0-9.+_-]+", "_", text)
    return text if safe == text and len(text) <= _MAX_LABEL else _marked(safe, _MAX_LABEL, text)


def _marked(readable: str, length: int, original: str) -> str:
    return f"{readable[:length].strip('_')}-{hashlib.sha256(original.encode()).hexdigest()[:8]}"


def _point(chosen: Mapping[str, _Option], statements: Sequence[Statement]) -> Point:
    name = ",".join(f"{_label(axis)}={option.label}" for axis, option in chosen.items())
    name = name if len(name) <= _MAX_NAME else _marked(name, _MAX_NAME, name)
    config = Config().add(statements)
    meant = Config().add([*statements, *(s for option in chosen.values() for s in option.direct)])
    for key in config.bindings:
        if config.bindings[key] != meant.bindings.get(key):
            raise UserError(f"{name} would be misnamed: a later file or binding overrides {key}.")
        if key.scope and key.configurable in ("Sweep", "Resources"):
            raise UserError(f"{key} would have no effect: only an Axis takes a scope.")
    sweep = Sweep(**config.arguments("Sweep"))
    choices = {axis: option.choice for axis, option in chosen.items()}
    return Point(name, choices, config.without("Axis", "Sweep", "Resources"), sweep)


def _check_distinct(points: Sequence[Point]) -> None:
    names: set[str] = set()
    by_settings: dict[object, str] = {}
    for point in points:
        # Some file systems ignore case.
        if point.name.casefold() in names:
            raise UserError(f"Two runs would share {point.name}: an axis lists a value twice.")
        names.add(point.name.casefold())
        settings = (point.sweep.command, repr(sorted(point.config.bindings.items())))
        if (twin := by_settings.setdefault(settings, point.name)) != point.name:
            raise UserError(
                f"{twin} and {point.name} would be the same run. Does a later file, binding or "
                "axis override the axis in which they differ?"
            )
