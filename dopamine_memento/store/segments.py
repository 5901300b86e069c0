"""Replay on disk: compressed files that each hold a stretch of its rows."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zstandard

from dopamine_memento.interfaces import ReadInto, RowLog
from dopamine_memento.store import storage


def _bytes_of(buffer: np.ndarray) -> memoryview:
    return buffer.reshape(-1).view(np.uint8).data


def _compressed(buffers: list[np.ndarray]) -> Iterator[bytes]:
    chunker = zstandard.ZstdCompressor(level=1, threads=-1, write_checksum=True).chunker()
    for buffer in buffers:
        yield from chunker.compress(_bytes_of(buffer))
    yield from chunker.finish()


def write(path: Path, experience: RowLog, rows: range) -> None:
    """Reads the file back too. Its bytes are compared, as unpacking them would take far longer."""
    path.parent.mkdir(exist_ok=True)
    written = hashlib.sha256()
    with storage.replace_file(path) as file:
        for chunk in _compressed(experience.row_buffers(rows)):
            written.update(chunk)
            file.write(chunk)
    storage.sync(path.parent)
    with path.open("rb") as stored:
        if hashlib.file_digest(stored, "sha256").digest() != written.digest():
            raise storage.DamagedFileError(path, "it does not read back as it was written")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[ReadInto]:
    """The file must be read to its end."""

    def read_into(buffer: np.ndarray) -> None:
        view = _bytes_of(buffer)
        while view and (count := reader.readinto(view)):
            view = view[count:]
        if view:
            raise storage.DamagedFileError(path, "it ends early")

    try:
        with path.open("rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as reader:
            yield read_into
            # Reading on past the end is what checks the checksum.
            if reader.read(1):
                raise storage.DamagedFileError(path, "it is too long")
    # Damaged rows can trip their reader before the checksum is reached.
    except (OSError, IndexError, zstandard.ZstdError) as error:
        raise storage.DamagedFileError(path, error) from None
