"""Finds and parses gin files, with errors that name the line."""

import contextlib
import enum
import importlib
import inspect
import re
import tokenize
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
from gin import config as gin_config
from gin import config_parser

from dopamine_memento import user_code
from dopamine_memento.messages import UserError, suggest
from dopamine_memento.store import storage

SHIPPED = storage.shipped_folder("gin", "configs")
# Any command may open any run, so all gin names are registered before the first file is read.
_REGISTERING_MODULES = (
    "memento.forks",
    "memento.inheritance",
    "memento.stages",
    "interference.settings",
    "workflows.sweep.grid",
    "workflows.diagnosis.settings",
    "workflows.diagnosis.late_weights",
)
_WRITTEN_BY_GIN = "# Parameters for "  # As in a copy of a run's operative_config.gin.
_GYMNASIUM_NAME = "create_gym_environment.environment_name"
_OLDER_DOPAMINE = re.compile(
    r"\b(gin\.tf|tf\.(train|compat)\.|(OutOfGraph|Wrapped)\w*Buffer|(DQN|Rainbow)Agent\.)"
)


class Key(NamedTuple):
    scope: str
    selector: str  # With its module.
    parameter: str

    @property
    def configurable(self) -> str:
        return self.selector.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.scope}/{self.configurable}.{self.parameter}".removeprefix("/")


class Origin(enum.Enum):
    """Who stated a binding, which decides whether it may go unused."""

    BINDING = enum.auto()  # The user, directly.
    FILE = enum.auto()  # The user's own file.
    COMPLETE = enum.auto()  # A shipped file that describes a whole run.
    OVERRIDE = enum.auto()  # Any other file of this library's.
    STORED = enum.auto()  # A run's own record.


class Import(NamedTuple):
    module: str


class Macro(NamedTuple):
    name: str
    value: Any
    preset: Path | None  # The shipped file that sets it, if one does.


class Binding(NamedTuple):
    key: Key
    value: Any
    beside: Path  # The folder of the file that holds it.
    origin: Origin


Statement = Import | Macro | Binding


def find(name: str | Path, first_place: Path = Path()) -> Path:
    for place in (first_place, Path(), SHIPPED):
        if (path := place / Path(name).expanduser()).is_file():
            return path.resolve()
    shipped = (path.relative_to(SHIPPED).as_posix() for path in SHIPPED.rglob("*.gin"))
    raise UserError(f"There is no gin file {str(name)!r}.{suggest(str(name), shipped)}")


def parse_key(name: str | tuple[str, str, str]) -> Key:
    return Key(*gin_config.ParsedBindingKey.parse(name).scope_selector_arg)


def target_of(selector: str) -> Any:
    """The function or class behind a configurable."""
    return inspect.unwrap(gin.get_configurable(selector))


def module_of(selector: str) -> str:
    """The Python module that defines a configurable."""
    return target_of(selector).__module__


def may_shape_the_environment(key: Key) -> bool:
    """The bindings of this package's environments do, and those of a user's modules may."""
    module = module_of(key.selector)
    is_ours = module.startswith("dopamine_memento.")
    return ".envs." in module or not is_ours or key.parameter == "create_environment_fn"


def parameters(selector: str) -> Mapping[str, inspect.Parameter]:
    target = target_of(selector)
    return inspect.signature(target.__init__ if inspect.isclass(target) else target).parameters


def _register_our_names() -> None:
    for module in _REGISTERING_MODULES:
        importlib.import_module(f"dopamine_memento.{module}")


def parse(files: Sequence[str | Path], bindings: Sequence[str]) -> Iterator[Statement]:
    """Gin files, then bindings."""
    _register_our_names()
    for name in _as_list(files):
        yield from _parse_file(find(name))
    for text in _as_list(bindings):
        yield from parse_text(text.strip())


def is_file_name(line: str) -> bool:
    return line.lower().endswith(".gin")


def parse_lines(lines: Sequence[str], beside: Path = Path()) -> list[Statement]:
    """Each is a binding or the name of a gin file."""
    texts = [f"include {line!r}" if is_file_name(line) else line.strip() for line in lines]
    return [statement for text in texts for statement in parse_text(text, beside)]


def import_named(files: Sequence[str | Path], bindings: Sequence[str]) -> None:
    """Imports the modules that these name, so that a stored run may use them too."""
    texts = [*(_read(find(name)) for name in _as_list(files)), *_as_list(bindings)]
    for line in re.findall(r"^ *import [\w.]+", "\n".join(texts), re.MULTILINE):
        with contextlib.suppress(UserError):  # Parsing the whole file will name the line.
            list(parse_text(line.strip()))


def _as_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | Path) else list(items)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as UTF-8 text ({error}).") from None


def _is_shipped(path: Path) -> bool:
    return path.is_relative_to(SHIPPED.resolve())


def _parse_file(path: Path, including: tuple[Path, ...] = ()) -> list[Statement]:
    if path in including:
        raise UserError(f"{path} includes itself.")
    statements = list(parse_text(_read(path), path.parent, (*including, path)))
    keys = [str(statement.key) for statement in statements if isinstance(statement, Binding)]
    if _is_shipped(path) and "create_agent.agent_name" in keys:
        return [
            s._replace(origin=Origin.COMPLETE) if isinstance(s, Binding) else s for s in statements
        ]
    return statements


def parse_stored(path: Path, text: str = "", was_written_here: bool = False) -> Iterator[Statement]:
    """A run's own configuration, which imports only what is known to be the user's."""

    def check(module: str) -> None:
        if not was_written_here and not user_code.may_import(module, path.parent):
            raise UserError(
                f"{path} imports {module}, which may have come with the run. If you trust that "
                f'code, name it once, as with evaluate --gin_bindings="import {module}"'
            )

    _register_our_names()
    return parse_text(text or _read(path), path.parent, (path,), check)


def parse_text(
    text: str,
    beside: Path = Path(),
    including: tuple[Path, ...] = (),
    check_import: Callable[[str], None] | None = None,
) -> Iterator[Statement]:
    """Includes are looked for `beside` first. The last file of `including` holds the text."""
    file = including[-1] if including else None
    if not file:
        origin = Origin.BINDING
    elif check_import:
        origin = Origin.STORED
    else:
        origin = Origin.OVERRIDE if _is_shipped(file) or _WRITTEN_BY_GIN in text else Origin.FILE

    def load(module: str) -> None:
        if check_import:
            check_import(module)
        user_code.import_named(module)

    def interpret(statement: Any) -> Iterator[Statement]:
        if isinstance(statement, config_parser.IncludeStatement):
            if check_import:
                raise ValueError("a run's configuration includes no other file.")
            yield from _parse_file(find(statement.filename, beside), including)
        elif isinstance(statement, config_parser.ImportStatement):
            # Dopamine's own files import its modules for names that this library provides.
            if statement.module.partition(".")[0] != "dopamine":
                load(statement.module)
                yield Import(statement.module)
        elif isinstance(statement, config_parser.BindingStatement):
            scope, selector, parameter, value, _ = statement
            if parameter:
                key = parse_key((scope, selector, parameter))
                is_gymnasium_name = str(key).endswith(_GYMNASIUM_NAME)
                if is_gymnasium_name and check_import and not isinstance(value, str):
                    raise ValueError(f"{key} must be a string.")
                # Gymnasium imports the module of a name such as `module:Env-v0`.
                if is_gymnasium_name and isinstance(value, str) and ":" in value:
                    load(value.partition(":")[0])
                yield Binding(key, value, beside, origin)
            else:
                name = f"{scope}/{selector}".removeprefix("/")
                yield Macro(name, value, file if origin is Origin.OVERRIDE else None)

    def error_at(line: int | None, problem: str) -> UserError:
        where = f"{file}, line {line}" if file else f"Binding {text!r}"
        if older := _OLDER_DOPAMINE.search(text):
            problem = (
                f"{older[0].rstrip('.')} belongs to Dopamine's older agents. Use our "
                f"atari/{'rainbow' if re.search('Rainbow|Prioritized', text) else 'dqn'}.gin, "
                "which has the same settings under the names of its JAX agents."
            )
        return UserError(f"{where}: {problem}")

    line = None
    try:
        for statement in config_parser.ConfigParser(text, gin_config.ParserDelegate()):
            line = statement.location.line_num
            yield from interpret(statement)
    except SyntaxError as error:
        hint = "Gin cannot parse this. Is a string missing its quotes?"
        raise error_at(error.lineno, f"{hint} ({str(error.msg).splitlines()[0]})") from None
    except tokenize.TokenError as error:
        raise error_at(error.args[1][0], "a bracket or a quote is left open.") from None
    except (ValueError, KeyError, TypeError, ImportError) as error:
        located = re.search(r"line (\d+)", str(error))
        raise error_at(int(located[1]) if located else line, _explain(error)) from None


def _explain(error: Exception) -> str:
    """Gin's first line, with the nearest names to one that it does not know."""
    message = str(error).partition("\n")[0]
    if match := re.match(r"Configurable '(.+)' doesn't have a parameter named '(.+)'", message):
        return message + suggest(match[2], parameters(match[1]))
    if match := re.match(r"No configurable matching (?:reference )?'@?([\w./]+)", message):
        names = (configurable.name for _, configurable in gin_config._REGISTRY.items())
        return message + suggest(match[1].rpartition(".")[2], names)
    return message
