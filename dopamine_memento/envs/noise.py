"""Finds and seeds the random generators of a user's environment."""

import collections
import functools
import random
import re
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import ale_py
import gymnasium
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, ale_py.ALEInterface)
_LEAVES = (int, float, str, bytes, np.ndarray, np.generic, type, types.ModuleType, types.NoneType)
# These packages never draw from the `random` and `np.random` modules.
_OWN_NOISE = ("builtins", "collections", "numpy", "gymnasium", "dopamine_memento")
# A Mersenne Twister, as C++ writes it.
_TWISTER_WORDS = re.compile(rb"(?<!\d)(?:\d+ ){624}")


class Noise:
    """Inside `with`, the `random` and `np.random` modules draw from this environment's own streams.

    Each generator's seed depends on the path of attributes that leads to it, so it is the same in
    any instance and any process.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        self._python_state = random.getstate()
        self._numpy_bits: np.random.BitGenerator = np.random.MT19937(0)
        self.find_generators()

    def __enter__(self) -> None:
        if "random" not in self._generators:
            return
        python_state, numpy_bits = random.getstate(), get_bit_generator()
        random.setstate(self._python_state)
        set_bit_generator(self._numpy_bits)
        self._python_state, self._numpy_bits = python_state, numpy_bits

    def __exit__(self, *exception: object) -> None:
        self.__enter__()  # Exchanges them back.

    def find_generators(self) -> None:
        held = dict(_walk(self._env))
        self._generators = {path: x for path, x in held.items() if isinstance(x, _GENERATORS)}
        # Exchanging the modules' streams takes longer than a small environment's step.
        owners = (x if isinstance(x, types.FunctionType) else type(x) for x in held.values())
        if any(str(owner.__module__).partition(".")[0] not in _OWN_NOISE for owner in owners):
            self._generators |= {"random": random, "np.random": np.random}

    def seed(self, seed: int) -> None:
        """Seeds each generator in place, since the environment may know it by several names."""
        with self:
            for path, generator in self._generators.items():
                _seed(generator, [seed, zlib.crc32(path.encode())])

    def other_states(self) -> list[str]:
        """The states of all generators but Gymnasium's `np_random`."""
        self.find_generators()
        own = self._env.unwrapped.np_random
        with self:
            return [state_of(g) for g in self._generators.values() if g is not own]


def state_of(generator: Any) -> str:
    if isinstance(generator, ale_py.ALEInterface):
        return repr(generator.cloneState(include_rng=True).serialize())
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    is_python = generator is random or isinstance(generator, random.Random)
    return repr(generator.getstate() if is_python else generator.get_state(legacy=False)["state"])


def _seed(generator: Any, words: list[int]) -> None:
    if isinstance(generator, ale_py.ALEInterface):
        _shuffle_sticky_noise(generator, np.random.default_rng(words))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(words).state
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(kind(words).state)
    else:
        generator.seed(words if generator is np.random else repr(words))


def _shuffle_sticky_noise(ale: ale_py.ALEInterface, rng: np.random.Generator) -> None:
    """ALE takes a seed only with a ROM, but its generator is the last one in a saved state."""
    state = ale.cloneState(include_rng=True).serialize()
    *_, found = _TWISTER_WORDS.finditer(state)
    words = b"".join(word + b" " for word in rng.permutation(found[0].split()))
    ale.restoreState(ale_py.ALEState(state[: found.start()] + words + state[found.end() :]))


def _walk(env: gymnasium.Env) -> Iterator[tuple[str, Any]]:
    seen: dict[int, Any] = {}
    queue: collections.deque[tuple[str, Any]] = collections.deque([("env", env)])
    while queue:
        path, value = queue.popleft()
        if id(value) in seen or isinstance(value, random.SystemRandom):
            continue
        seen[id(value)] = value
        yield path, value
        if isinstance(value, _GENERATORS):
            continue
        parts = ((name, part) for name, part in _parts(value) if not isinstance(part, _LEAVES))
        queue.extend((f"{path}.{name}", part) for name, part in parts)


def _parts(value: Any) -> Iterable[tuple[object, Any]]:
    """What an object holds, by attribute name or by position."""
    match value:
        case dict():
            return enumerate(value.values())
        case list() | tuple() | collections.deque():
            return enumerate(value)
        case types.FunctionType():
            return enumerate([value.__closure__, value.__defaults__, value.__kwdefaults__])
        case types.CellType() if value != types.CellType():  # An empty one cannot be read.
            return [("cell", value.cell_contents)]
        case types.MethodType() | types.BuiltinMethodType():
            return [("self", value.__self__)]
        case types.GeneratorType(gi_frame=types.FrameType() as frame):
            return frame.f_locals.items()
        case functools.partial():
            return enumerate([value.func, value.args, value.keywords])
        case gymnasium.Env() | gymnasium.Space():
            _ = value.np_random  # Otherwise it is made at its first use, without a seed.
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    names = (name for name in slots if not name.startswith("__"))
    return [*getattr(value, "__dict__", {}).items(), *((n, getattr(value, n, 0)) for n in names)]
