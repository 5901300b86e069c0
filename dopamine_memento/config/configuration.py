"""A gin configuration as a value: checked, comparable, and active only for a while."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
from gin import config as gin_config

from dopamine_memento.config import gin_files
from dopamine_memento.config.binding_values import check_value
from dopamine_memento.config.gin_files import Binding, Import, Key, Macro, Origin, Statement
from dopamine_memento.messages import UserError, ignored_parameters, suggest

# Dopamine's files bind this even where replay is uniform.
_MAY_BE_UNUSED = "PrioritizedSamplingDistribution.max_capacity"
_OF_A_SWEEP = ("Axis", "Sweep", "Resources")

# The shipped files gained or changed these after format 1. A resumed run keeps its own value.
_GAINED = ("acting_rounds", "terminal_on_time_out", "initial_temperature", "target_entropy_share")
# Each active configuration, with what had taken effect before another was activated within it.
_active: list[tuple["Config", list[str]]] = []


@dataclasses.dataclass(frozen=True)
class Config:
    """Bindings with their macros resolved, and the user's modules that they need."""

    imports: tuple[str, ...] = ()
    bindings: Mapping[Key, Any] = dataclasses.field(default_factory=dict)
    origins: Mapping[Key, Origin] = dataclasses.field(default_factory=dict, compare=False)

    def extend(self, files: Sequence[str | Path] = (), bindings: Sequence[str] = ()) -> "Config":
        """Adds gin files, then bindings. Later ones win."""
        return self.add(gin_files.parse(files, bindings))

    def add(self, statements: Iterable[Statement], allow_unused_macros: bool = False) -> "Config":
        added = _resolve(statements, allow_unused_macros)
        checked = {key: check_value(key, value) for key, value in added.bindings.items()}
        return self.merge(dataclasses.replace(added, bindings=checked))

    def merge(self, later: "Config") -> "Config":
        origins = {key: later.origins.get(key, Origin.BINDING) for key in later.bindings}
        return Config(
            tuple(dict.fromkeys([*self.imports, *later.imports])),
            {**self.bindings, **later.bindings},
            {**self.origins, **origins},
        )

    def resuming(self, stored: "Config") -> "Config":
        """What a run was started with is not held against it later.

        Nor does it take on a parameter that its shipped file has gained since.
        """
        known = {key.selector for key in stored.bindings}
        kept = {
            key: value
            for key, value in self.bindings.items()
            if key in stored.bindings
            or key.selector not in known
            or self.origins.get(key) is not Origin.COMPLETE
        }
        for key in stored.bindings.keys() & kept.keys():
            if key.parameter in _GAINED and self.origins.get(key) is Origin.COMPLETE:
                kept[key] = stored.bindings[key]
        same = [key for key, value in kept.items() if stored.bindings.get(key, ...) == value]
        return Config(self.imports, kept, {**self.origins, **dict.fromkeys(same, Origin.STORED)})

    def set(self, values: Mapping[str, Any]) -> "Config":
        """Binds Python values to names such as `Runner.seed`."""
        added = {gin_files.parse_key(name): value for name, value in values.items()}
        return dataclasses.replace(self, bindings={**self.bindings, **added})

    def get(self, name: str) -> Any:
        return self.bindings.get(gin_files.parse_key(name))

    def arguments(self, configurable: str, scope: str = "") -> dict[str, Any]:
        """Its bindings by parameter, with their references unresolved."""
        return {
            key.parameter: value
            for key, value in self.bindings.items()
            if (key.scope, key.configurable) == (scope, configurable)
        }

    def filter(self, keeps: Callable[[Key], bool]) -> "Config":
        kept = {key: value for key, value in self.bindings.items() if keeps(key)}
        return dataclasses.replace(self, bindings=kept)

    def without(self, *configurables: str) -> "Config":
        return self.filter(lambda key: key.configurable not in configurables)

    def binds(self, configurable: str) -> bool:
        return any(key.configurable == configurable for key in self.bindings)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this gin's global configuration, and then the one before it again."""
        ignored = dict(ignored_parameters)
        if _active:
            _active[-1][1].append(gin.operative_config_str())
        _active.append((self, []))
        try:
            self._install()
            yield
        finally:
            _active.pop()
            (_active[-1][0] if _active else Config())._install()
            ignored_parameters.update(ignored)

    def operative(self) -> "Config":
        """What has taken effect since this became active, defaults included.

        Bindings of a function that one of those refers to count too: it may be called later.
        """
        text = "\n".join([*_active[-1][1], gin.operative_config_str()])
        used = dict(_resolve(gin_files.parse_text(text)).bindings)
        while referred := {
            key: value
            for reference in gin_config.iterate_references(list(used.values()))
            for key, value in self.bindings.items()
            if key not in used
            and key.selector == reference.configurable.selector
            and key.scope in ("", "/".join(reference.scopes))
        }:
            used |= referred
        return Config(self.imports, used, dict.fromkeys(used, Origin.STORED))

    def check_all_used(self) -> None:
        """Refuses a binding that gin would silently ignore. Call it once everything is built."""
        used = self.operative().bindings
        for key, value in self.bindings.items():
            origin = self.origins.get(key, Origin.BINDING)
            twins = [other for other in used if other.parameter == key.parameter]
            if key in used:
                # Dopamine's own files spell out defaults that their schedule does not read.
                is_meant = origin is Origin.BINDING or (
                    origin is Origin.FILE and not _is_default(key, value)
                )
                if is_meant and (reason := ignored_parameters.get(str(key))):
                    raise UserError(f"{key} would have no effect: {reason}.")
            elif origin in (Origin.COMPLETE, Origin.STORED) and key.configurable not in _OF_A_SWEEP:
                # Such a binding only lost its use, unless a whole agent's settings are left out.
                if key.parameter == "network" and not any(k in self.bindings for k in twins):
                    raise UserError(
                        f"The gin file sets up {key.configurable}, but create_agent.agent_name "
                        "chooses another agent. Use that agent's gin file, or bind its network."
                    )
            elif str(key) != _MAY_BE_UNUSED:
                cause = f"the scope {key.scope!r}" if key.scope else key.configurable
                hint = f" Did you mean {' or '.join(map(str, twins))}?" if twins else ""
                raise UserError(
                    f"{key} would have no effect: nothing in this command uses {cause}.{hint}"
                )

    def at_default(self) -> list[str]:
        """The names of the bindings that only repeat a Python default."""
        return [str(key) for key, value in self.bindings.items() if _is_default(key, value)]

    def differences(self, stored: "Config", ignoring: Iterable[str]) -> list[str]:
        """How this operative configuration departs from a stored one.

        A parameter that the stored one lacks, at its default here, came with a newer release.
        """

        def show(config: Config, key: Key) -> str:
            return repr(config.bindings[key]) if key in config.bindings else "unset"

        return [
            f"{key} was {show(stored, key)} and is now {show(self, key)}"
            for key in sorted({*self.bindings, *stored.bindings})
            if str(key) not in ignoring
            and _plain(self.bindings.get(key, ...)) != _plain(stored.bindings.get(key, ...))
            and (key in stored.bindings or not _is_default(key, self.bindings[key]))
        ]

    def to_text(self) -> str:
        with self.active():
            return "".join(f"import {module}\n" for module in self.imports) + gin.config_str()

    def _install(self) -> None:
        gin.clear_config()
        ignored_parameters.clear()
        for key, value in self.bindings.items():
            gin.bind_parameter(tuple(key), value)


def _resolve(statements: Iterable[Statement], allow_unused_macros: bool = False) -> Config:
    imports: list[str] = []
    macros: dict[str, Any] = {}
    bindings: dict[Key, Any] = {}
    setters: list[tuple[str, Path | None]] = []
    readers: dict[str, dict[Key, Any]] = collections.defaultdict(dict)
    mentioned: set[str] = set()
    origins: dict[Key, Origin] = {}
    referred: set[str] = set()
    for statement in statements:
        referred |= referred_to(getattr(statement, "value", None))
        match statement:
            case Import(module):
                imports.append(module)
            case Macro(name, value, preset):
                # Later ones win, also over a direct binding that had taken the macro's place.
                bindings |= readers[name] if name in macros else {}
                macros[name] = value
                origins |= {} if preset else dict.fromkeys(readers[name], Origin.BINDING)
                setters.append((name, preset))
                mentioned |= _macros_in(value)
            case Binding(key, value):
                bindings[key], origins[key] = value, statement.origin
                mentioned |= _macros_in(value)
                for name in _macros_in(value):
                    readers[name][key] = value
    # A shipped preset serves several agents, each of which reads only some of its macros.
    presets_in_use = {preset for name, preset in setters if preset and name in mentioned}
    for name, preset in setters:
        if name not in mentioned and preset not in presets_in_use and not allow_unused_macros:
            nearest = suggest(name, mentioned)
            raise UserError(f"The macro {name} would have no effect: nothing uses it.{nearest}")
    bindings = {key: _substitute(value, macros) for key, value in bindings.items()}
    # An override's settings of a part go with that part, should something else take its place.
    replaced = referred - referred_to(list(bindings.values()))
    for key, origin in origins.items():
        if origin is Origin.OVERRIDE and key.selector in replaced:
            origins[key] = Origin.COMPLETE
    return Config(tuple(imports), bindings, origins)


def referred_to(value: Any) -> set[str]:
    return {reference.configurable.selector for reference in gin_config.iterate_references(value)}


def _macros_in(value: Any) -> set[str]:
    return {name for item in gin_config.iterate_references(value) if (name := _macro_name(item))}


def _macro_name(value: Any) -> str | None:
    is_reference = isinstance(value, gin_config.ConfigurableReference)
    return "/".join(value.scopes) if is_reference and value.selector == "gin.macro" else None


def _substitute(value: Any, macros: Mapping[str, Any]) -> Any:
    if name := _macro_name(value):
        if name not in macros:
            raise UserError(f"The macro %{name} has no value.{suggest(name, macros)}")
        return _substitute(macros[name], {key: macros[key] for key in macros if key != name})
    if isinstance(value, list | tuple):
        return type(value)(_substitute(item, macros) for item in value)
    if isinstance(value, dict):
        return {key: _substitute(item, macros) for key, item in value.items()}
    return value


def _plain(value: Any) -> Any:
    """A list and a tuple say the same."""
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def _is_default(key: Key, value: Any) -> bool:
    parameter = gin_files.parameters(key.selector).get(key.parameter)
    if not parameter or any(item.evaluate for item in gin_config.iterate_references(value)):
        return False
    # The copy resolves references.
    return bool(np.all(_plain(copy.deepcopy(value)) == _plain(parameter.default)))
