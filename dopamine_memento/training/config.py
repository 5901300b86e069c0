"""A gin configuration as a value: checked, comparable, and active only for a while."""

import collections
import contextlib
import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
from gin import config as gin_config

from dopamine_memento.messages import UserError, suggest
from dopamine_memento.training import gin_files
from dopamine_memento.training.binding_values import check_value
from dopamine_memento.training.gin_files import Binding, Import, Key, Macro, Statement

# Dopamine's files bind this even where replay is uniform.
_MAY_BE_UNUSED = "PrioritizedSamplingDistribution.max_capacity"

_active: list["Config"] = []


@dataclasses.dataclass(frozen=True)
class Config:
    """Bindings with their macros resolved, and the user's modules that they need."""

    imports: tuple[str, ...] = ()
    bindings: Mapping[Key, Any] = dataclasses.field(default_factory=dict)

    def extend(self, files: Sequence[str | Path] = (), bindings: Sequence[str] = ()) -> "Config":
        """Adds gin files, then bindings. Later ones win."""
        return self.add(gin_files.parse(files, bindings))

    def add(self, statements: Iterable[Statement], allow_unused_macros: bool = False) -> "Config":
        imports, added = _resolve(statements, allow_unused_macros)
        checked = {key: check_value(key, value) for key, value in added.items()}
        return Config(tuple(dict.fromkeys([*self.imports, *imports])), {**self.bindings, **checked})

    def set(self, values: Mapping[str, Any]) -> "Config":
        """Binds Python values to names such as `Runner.seed`."""
        added = {gin_files.parse_key(name): value for name, value in values.items()}
        return Config(self.imports, {**self.bindings, **added})

    def get(self, name: str) -> Any:
        return self.bindings.get(gin_files.parse_key(name))

    def arguments(self, configurable: str, scope: str = "") -> dict[str, Any]:
        """Its bindings by parameter, with their references unresolved."""
        return {
            key.parameter: value
            for key, value in self.bindings.items()
            if (key.scope, key.configurable) == (scope, configurable)
        }

    def without(self, *configurables: str) -> "Config":
        kept = {k: v for k, v in self.bindings.items() if k.configurable not in configurables}
        return Config(self.imports, kept)

    def binds(self, configurable: str) -> bool:
        return any(key.configurable == configurable for key in self.bindings)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this gin's global configuration, and then the one before it again."""
        _active.append(self)
        try:
            self._install()
            yield
        finally:
            _active.pop()
            (_active[-1] if _active else Config())._install()

    def operative(self) -> "Config":
        """What has taken effect since this became active, defaults included.

        Bindings of a function that one of those refers to count too: it may be called later.
        """
        _, used = _resolve(gin_files.parse_text(gin.operative_config_str()))
        while referred := {
            key: value
            for reference in gin_config.iterate_references(list(used.values()))
            for key, value in self.bindings.items()
            if key not in used
            and key.selector == reference.configurable.selector
            and key.scope in ("", "/".join(reference.scopes))
        }:
            used |= referred
        return Config(self.imports, used)

    def check_all_used(self) -> None:
        """Refuses a binding that gin would silently ignore. Call it once everything is built."""
        used = self.operative().bindings
        for key in self.bindings:
            if key not in used and str(key) != _MAY_BE_UNUSED:
                twins = [str(other) for other in used if other.parameter == key.parameter]
                cause = f"the scope {key.scope!r}" if key.scope else key.configurable
                hint = f" Did you mean {' or '.join(twins)}?" if twins else ""
                raise UserError(
                    f"{key} would have no effect: nothing in this command uses {cause}.{hint}"
                )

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
            and self.bindings.get(key, ...) != stored.bindings.get(key, ...)
            and (key in stored.bindings or self.bindings[key] != _default(key))
        ]

    def to_text(self) -> str:
        with self.active():
            return "".join(f"import {module}\n" for module in self.imports) + gin.config_str()

    def _install(self) -> None:
        gin.clear_config()
        for key, value in self.bindings.items():
            gin.bind_parameter(tuple(key), value)


def _resolve(
    statements: Iterable[Statement], allow_unused_macros: bool = False
) -> tuple[list[str], dict[Key, Any]]:
    imports: list[str] = []
    macros: dict[str, Any] = {}
    bindings: dict[Key, Any] = {}
    origins: list[tuple[str, Path | None]] = []
    readers: dict[str, dict[Key, Any]] = collections.defaultdict(dict)
    mentioned: set[str] = set()
    presets: dict[Key, bool] = {}
    referred: set[str] = set()
    for statement in statements:
        referred |= _referred_to(getattr(statement, "value", None))
        match statement:
            case Import(module):
                imports.append(module)
            case Macro(name, value, preset):
                # Later ones win, also over a direct binding that had taken the macro's place.
                bindings |= readers[name] if name in macros else {}
                macros[name] = value
                origins.append((name, preset))
                mentioned |= _macros_in(value)
            case Binding(key, value):
                bindings[key], presets[key] = value, statement.is_preset
                mentioned |= _macros_in(value)
                for name in _macros_in(value):
                    readers[name][key] = value
    # A shipped preset serves several agents, each of which reads only some of its macros.
    presets_in_use = {preset for name, preset in origins if preset and name in mentioned}
    for name, preset in origins:
        if name not in mentioned and preset not in presets_in_use and not allow_unused_macros:
            nearest = suggest(name, mentioned)
            raise UserError(f"The macro {name} would have no effect: nothing uses it.{nearest}")
    bindings = {key: _substitute(value, macros) for key, value in bindings.items()}
    # A preset's sizes go with the network that it named, unless a function may still call that.
    networks = _referred_to([v for key, v in bindings.items() if key.parameter == "network"])
    are_classes = all(inspect.isclass(gin_files.target_of(selector)) for selector in networks)
    gone = {
        s for s in referred - networks if are_classes and gin_files.module_of(s).endswith(".torsos")
    }
    return imports, {k: v for k, v in bindings.items() if not (presets[k] and k.selector in gone)}


def _referred_to(value: Any) -> set[str]:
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


def _default(key: Key) -> Any:
    parameter = gin_files.parameters(key.selector).get(key.parameter)
    return parameter.default if parameter else ...
