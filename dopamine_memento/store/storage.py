"""Files that survive a crash and hold no pickles."""

import codecs
import contextlib
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from dopamine_memento.interfaces import Snapshot, State
from dopamine_memento.messages import UserError

# Of run directories, checkpoints and snapshots alike.
FORMAT_VERSION = 2


class DamagedFileError(UserError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"{path} is missing or damaged ({reason}).")


def shipped_folder(in_checkout: str, in_wheel: str) -> Path:
    """A wheel holds its data inside the package; a checkout holds it beside the package."""
    package = Path(__file__).parents[1]
    return package / in_wheel if (package / in_wheel).is_dir() else package.parent / in_checkout


def check_format(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise DamagedFileError(path, "it names no format version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, but this dopamine_memento reads up to format "
            f"{FORMAT_VERSION}. Upgrade the package."
        )


def sync(path: Path) -> None:
    """Waits until a file or a directory's listing is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes the place of `path` only once it is whole."""
    partial = path.with_name(path.name + ".partial")
    partial.unlink(missing_ok=True)  # What a kill left, which in a copy may be a link.
    try:
        with partial.open("xb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_behind_link(path: Path, folder: Path) -> bool:
    """Whether a link lies on the way from `folder` down to `path`."""
    return path.parent.resolve() != folder.resolve() / path.parent.relative_to(folder)


def remove_files(folder: Path, patterns: Iterable[str]) -> None:
    """Removes the matching files, links and empty folders, and nothing behind a link."""
    for pattern in patterns:
        for path in list(folder.glob(pattern)):
            if is_behind_link(path, folder):
                continue
            if path.is_symlink() or not path.is_dir():
                path.unlink()
            elif not any(path.iterdir()):
                path.rmdir()


@contextlib.contextmanager
def plain_path(path: Path) -> Iterator[Path]:
    """A link to `path`, for libraries that read meaning into a name's brackets or backslashes."""
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder) / "link").symlink_to(path.absolute())
        yield link


def write_text(path: Path, text: str) -> None:
    with replace_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: State) -> None:
    versioned = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, indent=1, allow_nan=False) + "\n")


def without_mark(text: bytes) -> bytes:
    """Windows editors begin UTF-8 with a byte-order mark."""
    return text.removeprefix(codecs.BOM_UTF8)


def read_json(path: Path) -> State:
    try:
        content = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DamagedFileError(path, error) from None
    check_format(content.pop("format_version", None), path)
    content.pop("checksum", None)  # Format 1 had one.
    return content


def save_tree(path: Path, tree: State, compress: bool = False) -> None:
    """Writes an .npz file: the arrays and bytes of `tree`, and its other values as JSON."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        match value:
            case None | str() | int() | float():
                return value
            case np.generic():
                return value.item()
            case list() | tuple():
                return [encode(item) for item in value]
            case dict() if all(isinstance(key, str) for key in value):
                return {key: encode(item) for key, item in value.items()}
            case dict():  # JSON would turn its keys into strings.
                return {"__items__": encode(list(value.items()))}
            case Snapshot():
                return {"__snapshot__": encode(vars(value))}
        is_bytes = isinstance(value, bytes)
        array = np.frombuffer(value, np.uint8) if is_bytes else np.asarray(value)
        if not is_bytes and (array.dtype.hasobject or not hasattr(value, "__array__")):
            raise UserError(
                f"A {type(value).__name__} cannot be saved. Use dicts, lists and arrays."
            )
        arrays[name := str(len(arrays))] = array
        return {"__bytes__" if is_bytes else "__array__": name}

    text = json.dumps({"format_version": FORMAT_VERSION, "tree": encode(tree)})
    with replace_file(path) as file:
        save = np.savez_compressed if compress else np.savez
        save(file, json=np.frombuffer(text.encode(), np.uint8), **arrays)


def load_tree(path: Path) -> State:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            # NumPy stops short of an array's checksum if damage to its header has shrunk it.
            if damaged := arrays.zip.testzip():
                raise zipfile.BadZipFile(f"the checksum of {damaged} does not match")

            def put_back(node: State) -> Any:
                if "__items__" in node:
                    return {tuple(k) if type(k) is list else k: v for k, v in node["__items__"]}
                if "__snapshot__" in node:
                    return Snapshot(**node["__snapshot__"])
                if "__bytes__" in node:
                    return arrays[node["__bytes__"]].tobytes()
                return arrays[node["__array__"]] if "__array__" in node else node

            content = json.loads(arrays["json"].tobytes(), object_hook=put_back)
    except (ValueError, TypeError, LookupError, EOFError, RuntimeError) as error:
        raise DamagedFileError(path, "not a file that this library wrote") from error
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise DamagedFileError(path, error) from None
    check_format(content.get("format_version"), path)
    return content["tree"]
