"""Which Python files may run: the user's own, and never those that came with a stored run.

A module in the working directory looks the same whether the user wrote it or it was downloaded
beside a run. So a stored run may import one only after the user has named it.
"""

import contextlib
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# The top-level modules that the user has named, and those that they have imported from beside them.
own_modules: set[str] = set()


class _OwnModuleFinder:
    """Serves the working directory to the user's own code alone.

    On `sys.path`, a file there could pass for any optional import of a library.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        callers = (
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_stack(sys._getframe(1))
        )
        importer = next((caller for caller in callers if "importlib" not in caller), "")
        # Gymnasium imports the entry point of an environment that the user has registered.
        registered = getattr(sys.modules.get("gymnasium"), "registry", {}).values()
        entry_points = (re.split("[.:]", str(env.entry_point))[0] for env in registered)
        if path or not ({name, importer.partition(".")[0]} & own_modules or name in entry_points):
            return None
        if spec := PathFinder.find_spec(name, [os.getcwd()]):
            own_modules.add(name)
        return spec


def admit(modules: Iterable[str]) -> None:
    """Lets these modules be imported from the working directory."""
    own_modules.update(modules)
    if own_modules and _OwnModuleFinder not in sys.meta_path:
        sys.meta_path.append(_OwnModuleFinder)


@contextlib.contextmanager
def libraries_only(applies: bool = True) -> Iterator[None]:
    """Hides the working directory from imports, unless the caller's code already comes from it."""
    original = list(sys.path)
    specs = (getattr(module, "__spec__", None) for module in list(sys.modules.values()))
    tops = (
        spec for spec in specs if spec and "." not in spec.name and spec.name not in own_modules
    )
    if applies and Path.cwd() not in map(_folder_of, tops):
        sys.path[:] = [folder for folder in original if os.path.realpath(folder) != os.getcwd()]
    try:
        yield
    finally:
        sys.path[:] = [*original, *(folder for folder in sys.path if folder not in original)]


def import_named(module: str) -> None:
    """Imports a module that the user has named, and remembers that it is theirs."""
    spec = _find(module)
    if spec and _folder_of(spec) == Path.cwd():
        admit([spec.name])
    importlib.import_module(module)
    # Without a home to write to, the module must be named again whenever its run is opened.
    with contextlib.suppress(OSError):
        if spec:
            (record := _record(module, spec)).parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def may_import(module: str, run: Path) -> bool:
    """Whether a stored run's module is known to be the user's, or an installed library."""
    if module in sys.modules or not (spec := _find(module)):
        return True
    if _record(module, spec).exists():
        return True
    folder, run = _folder_of(spec), run.resolve()
    if not folder or not spec.has_location or "__main__" in module:
        return False
    if folder.joinpath(*module.split(".")).is_relative_to(run):
        return False
    on_python_path = map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    return folder in on_python_path or folder not in (Path.cwd(), *run.parents)


def _find(module: str) -> ModuleSpec | None:
    """Its top-level package, without running any of it."""
    top = module.partition(".")[0]
    if top == "__main__":
        return None
    return importlib.util.find_spec(top) or PathFinder.find_spec(top, [os.getcwd()])


def _folder_of(spec: ModuleSpec) -> Path | None:
    """The entry of the search path that holds a top-level module."""
    places = spec.submodule_search_locations or [str(spec.origin)] * spec.has_location
    return next((Path(place).parent.resolve() for place in places), None)


def _record(module: str, spec: ModuleSpec) -> Path:
    import platformdirs  # Not before the working directory has been hidden.

    digest = hashlib.sha256(f"{module} {_folder_of(spec)}".encode(errors="replace")).hexdigest()
    return platformdirs.user_state_path("dopamine_memento") / "own_modules" / digest
