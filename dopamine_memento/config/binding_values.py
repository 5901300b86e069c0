"""Holds the value of a gin binding to the annotation of its parameter."""

import collections.abc
import copy
import functools
import inspect
import types
import typing
from collections.abc import Iterator
from typing import Any, get_protocol_members, is_protocol

import pydantic
from gin import config as gin_config

from dopamine_memento.config import gin_files
from dopamine_memento.config.gin_files import Key
from dopamine_memento.messages import UserError

_STRICT = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True, allow_inf_nan=False)


def check_value(key: Key, value: Any) -> Any:
    """Returns the value to bind: whole floats, such as 1e6, may count."""
    target = gin_files.target_of(key.selector)
    # A user's subclass inherits the checks with the fields.
    owners = (
        c for c in getattr(target, "__mro__", ()) if key.parameter in inspect.get_annotations(c)
    )
    if not _is_ours(next(owners, target)):
        return value
    references = list(gin_config.iterate_references(value))
    for reference in references:
        if fault := _fault_of_part(reference, _hint(key.selector, key.parameter)):
            raise UserError(f"{key} = {value!r}: {fault}.")
    if any(reference.evaluate for reference in references):
        return value
    adapter = _adapter(key.selector, key.parameter)
    for candidate in (value, _whole_floats_to_ints(value)):
        try:
            adapter.validate_python(copy.deepcopy(candidate))  # The copy resolves references.
            return candidate
        except pydantic.ValidationError as error:
            reasons = dict.fromkeys(e["msg"].removeprefix("Input ") for e in error.errors())
    explanation = ", or ".join(reasons).replace("should be callable", "should be a @reference")
    raise UserError(f"{key} = {value!r}: it {explanation}.")


def _fault_of_part(reference: gin_config.ConfigurableReference, hint: Any) -> str | None:
    """Judges this package's parts and their subclasses; a user's function may return anything."""
    part, wanted = reference.configurable.wrapped, list(_results_wanted(hint))
    if not wanted or not any(map(_is_ours, getattr(part, "__mro__", [part]))):
        return None
    result = part if inspect.isclass(part) else typing.get_type_hints(part)["return"]
    if not any(_is_a(result, kind) for kind in wanted):
        return f"{reference.configurable.name} is another kind of part"
    return "leave out the parentheses" if reference.evaluate else None


def _results_wanted(hint: Any) -> Iterator[Any]:
    """What the functions that `hint` admits must return."""
    if typing.get_origin(hint) is collections.abc.Callable:
        result = typing.get_args(hint)[-1]
        is_union = typing.get_origin(result) in (typing.Union, types.UnionType)
        yield from typing.get_args(result) if is_union else [result]
    else:
        for inner in typing.get_args(hint):
            yield from _results_wanted(inner)


def _is_a(result: Any, kind: Any) -> bool:
    result, kind = (typing.get_origin(hint) or hint for hint in (result, kind))
    if is_protocol(kind):
        methods = (name for name in get_protocol_members(kind) if callable(getattr(kind, name, 0)))
        return all(hasattr(result, name) for name in methods)
    return inspect.isclass(result) and issubclass(result, kind)


def _is_ours(target: Any) -> bool:
    return target.__module__.startswith("dopamine_memento.")


def _hint(selector: str, parameter: str) -> Any:
    hint = gin_files.parameters(selector)[parameter].annotation
    return Any if hint is inspect.Parameter.empty else hint


@functools.cache
def _adapter(selector: str, parameter: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_hint(selector, parameter), config=_STRICT)


def _whole_floats_to_ints(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_whole_floats_to_ints, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
