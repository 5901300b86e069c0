"""Finds and parses gin files, with errors that name the line."""

import importlib
import inspect
import re
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gin import config as gin_config
from gin import config_parser

from dopamine_memento import storage
from dopamine_memento.messages import UserError, suggest

SHIPPED = storage.shipped_folder("gin", "configs")
# Any command may open any run, so all gin names are registered before the first file is read.
_REGISTERING_MODULES = (
    "memento.inheritance",
    "memento.stages",
    "interference.settings",
    "sweeps.grid",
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


class Import(NamedTuple):
    module: str


class Macro(NamedTuple):
    name: str
    value: Any
    preset: Path | None  # The shipped file that sets it, if one does.


class Binding(NamedTuple):
    key: Key
    value: Any
    beside: Path = Path()  # The folder of the file that holds it.

    @property
    def is_preset(self) -> bool:
        return self.beside.is_relative_to(SHIPPED.resolve())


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
    return gin_config._REGISTRY.get_match(selector).wrapped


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


def parse(files: Sequence[str | Path], bindings: Sequence[str]) -> Iterator[Statement]:
    """Gin files, then bindings."""
    for module in _REGISTERING_MODULES:
        importlib.import_module(f"dopamine_memento.{module}")
    for name in _as_list(files):
        yield from _parse_file(find(name))
    for text in _as_list(bindings):
        yield from parse_text(text.strip())


def _as_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | Path) else list(items)


def _parse_file(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Statement]:
    if path in including:
        raise UserError(f"{path} includes itself.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as UTF-8 text ({error}).") from None
    return parse_text(text, path.parent, (*including, path))


def parse_text(
    text: str, beside: Path = Path(), including: tuple[Path, ...] = ()
) -> Iterator[Statement]:
    """Includes are looked for `beside` first. The last file of `including` holds the text."""

    def error_at(line: int | None, problem: str) -> UserError:
        where = f"{including[-1]}, line {line}" if including else f"Binding {text!r}"
        return UserError(f"{where}: {problem}")

    line = None
    try:
        for statement in config_parser.ConfigParser(text, gin_config.ParserDelegate()):
            line = statement.location.line_num
            yield from _interpret(statement, beside, including)
    except SyntaxError as error:
        hint = "Gin cannot parse this. Is a string missing its quotes?"
        raise error_at(error.lineno, f"{hint} ({str(error.msg).splitlines()[0]})") from None
    except tokenize.TokenError as error:
        raise error_at(error.args[1][0], "a bracket or a quote is left open.") from None
    except (ValueError, KeyError, TypeError, ImportError) as error:
        located = re.search(r"line (\d+)", str(error))
        raise error_at(int(located[1]) if located else line, _explain(error)) from None


def _interpret(statement: Any, beside: Path, including: tuple[Path, ...]) -> Iterator[Statement]:
    if isinstance(statement, config_parser.IncludeStatement):
        yield from _parse_file(find(statement.filename, beside), including)
    elif isinstance(statement, config_parser.ImportStatement):
        # Dopamine's own files import its modules for names that this library provides.
        if statement.module.partition(".")[0] != "dopamine":
            importlib.import_module(statement.module)
            yield Import(statement.module)
    elif isinstance(statement, config_parser.BindingStatement):
        scope, selector, parameter, value, _ = statement
        if parameter:
            yield Binding(parse_key((scope, selector, parameter)), value, beside)
        else:
            shipped = including and including[-1].is_relative_to(SHIPPED.resolve())
            name = f"{scope}/{selector}".removeprefix("/")
            yield Macro(name, value, including[-1] if shipped else None)


def _explain(error: Exception) -> str:
    """Gin's first line, with the nearest names to one that it does not know."""
    message = str(error).partition("\n")[0]
    if match := re.match(r"Configurable '(.+)' doesn't have a parameter named '(.+)'", message):
        return message + suggest(match[2], parameters(match[1]))
    if match := re.match(r"No configurable matching (?:reference )?'@?([\w./]+)", message):
        names = (configurable.name for _, configurable in gin_config._REGISTRY.items())
        return message + suggest(match[1].rpartition(".")[2], names)
    return message
