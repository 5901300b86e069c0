"""Carries a user's environment to a worker, with the gin bindings that its code may read."""

import copy
import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import gin
from gin import config as gin_config

from dopamine_memento.messages import UserError


def _with_bindings(function: Callable[..., Any], bindings: dict[str, Any]) -> Callable[..., Any]:
    names = list(inspect.signature(function).parameters)

    def call(*args: Any, **kwargs: Any) -> Any:
        open_bindings = {k: v for k, v in bindings.items() if k not in names[: len(args)]}
        return function(*args, **open_bindings | kwargs)

    return call


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A worker cannot import a notebook's configurable, so it gets one with its values built in.
        is_wrapper = inspect.isfunction(value) and value.__code__.co_name == "gin_wrapper"
        if is_wrapper and value.__module__ == "__main__":
            enclosed = inspect.getclosurevars(value).nonlocals
            return _with_bindings, (enclosed["fn"], gin.get_bindings(enclosed["selector"]))
        return super().reducer_override(value)


def _importable_bindings() -> list[tuple[str, tuple[str, str, str], Any]]:
    """The active bindings of the user's modules, and of this package's environments."""
    found = []
    for (scope, selector), values in gin_config._CONFIG.items():
        module = gin_config._REGISTRY[selector].wrapped.__module__
        if module.partition(".")[0] not in ("dopamine_memento", "__main__") or ".envs." in module:
            found += [(module, (scope, selector, k), copy.deepcopy(v)) for k, v in values.items()]
    return found


def pack(value: Any, with_bindings: bool) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump((_importable_bindings() if with_bindings else [], value))
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"The environment cannot be sent to a worker ({error}). Register it with Gymnasium "
            "and use create_gym_environment, or bind Runner.num_workers to 0."
        ) from None
    return pickle.dumps((sys.path if with_bindings else [], buffer.getvalue()))


def unpack(packed: bytes) -> Any:
    search_path, content = pickle.loads(packed)
    sys.path += [folder for folder in search_path if folder not in sys.path]
    bindings, value = pickle.loads(content)
    for module, key, bound in bindings:
        importlib.import_module(module)
        gin.bind_parameter(key, bound)
    return value
