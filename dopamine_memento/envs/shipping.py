"""Carries a user's function to a worker, with the gin bindings that its code may read."""

import copy
import dataclasses
import inspect
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
from gin import config as gin_config

from dopamine_memento import user_code
from dopamine_memento.messages import UserError

# By scope and selector, then by parameter, as gin keeps them.
_Bindings = dict[tuple[str, str], dict[str, Any]]


def _environment_bindings() -> _Bindings:
    """The active bindings of the user's code, and of this package's environments."""

    def is_wanted(selector: str) -> bool:
        known = gin_config._REGISTRY.get(selector)  # A worker does not know a notebook's.
        module = known.wrapped.__module__ if known else ""
        return not module.startswith("dopamine_memento.") or ".envs." in module

    return {key: dict(values) for key, values in gin_config._CONFIG.items() if is_wanted(key[1])}


def _install(bindings: _Bindings) -> None:
    for key in _environment_bindings():
        del gin_config._CONFIG[key]
    gin_config._CONFIG.update(bindings)


class WithBindings:
    """Calls a function under the bindings of the moment at which it was handed over."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._bindings = _environment_bindings()

    def __call__(self, *arguments: Any) -> Any:
        active = _environment_bindings()
        _install(self._bindings)
        try:
            return self._function(*arguments)
        finally:
            _install(active)


@dataclasses.dataclass
class _Reference:
    """A binding's `@name` or `@name()`. Gin resolves one by copying it, anew for each call."""

    function: Callable[..., Any]
    evaluate: bool

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.function() if self.evaluate else self.function


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, gin_config.ConfigurableReference):
            if value.selector == "gin.constant":
                return copy.copy, (copy.deepcopy(value),)
            return _Reference, (value.scoped_configurable_fn, value.evaluate)
        reduced = super().reducer_override(value)
        is_wrapper = inspect.isfunction(value) and value.__code__.co_name == "gin_wrapper"
        if is_wrapper and reduced is not NotImplemented:
            # A worker cannot import this configurable, so it wraps the bare function again.
            enclosed = inspect.getclosurevars(value).nonlocals
            arguments = (enclosed[name] for name in ("fn", "signature_fn", "name", "selector"))
            return gin_config._make_gin_wrapper, (*arguments, None, None)
        return reduced


def pack(value: Any, with_bindings: bool) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump((_environment_bindings() if with_bindings else {}, value))
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"The environment's function cannot be sent to a worker ({error}). Define it in a "
            "module that can be imported, or bind Runner.num_workers to 0."
        ) from None
    return pickle.dumps(
        (sys.path if with_bindings else [], user_code.own_modules, buffer.getvalue())
    )


def unpack(packed: bytes) -> Any:
    search_path, own_modules, content = pickle.loads(packed)
    user_code.admit(own_modules)
    sys.path += [folder for folder in search_path if folder not in sys.path]
    bindings, value = pickle.loads(content)
    _install(bindings)
    return value
