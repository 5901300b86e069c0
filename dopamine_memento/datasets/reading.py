"""Reads our exports and RL Unplugged's Atari files as trajectories.

All hold an episode a record, as a `tf.train.Example`. Only the container and the names differ.
"""

import contextlib
import gzip
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from dopamine_memento.datasets.trajectories import Trajectory
from dopamine_memento.interfaces import EnvSpec, Step
from dopamine_memento.messages import UserError
from dopamine_memento.store import storage

INFO = "dataset_info.json"
METADATA = "metadata.json"


def _checked(data: bytes, file: io.BufferedIOBase) -> bytes:
    crc = google_crc32c.value(data)
    if file.read(4) != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF):
        raise ValueError("a record's checksum does not match")
    return data


def _records(path: Path) -> Iterator[bytes]:
    if ".array_record" in path.name:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        with ArrayRecordDataSource(str(path)) as source:
            yield from (source[number] for number in range(len(source)))
        return
    # TFRecord: each record's length, then its bytes, both with a checksum.
    with (open if ".tfrecord" in path.name else gzip.open)(path, "rb") as file:
        while header := file.read(8):
            (length,) = struct.unpack("<Q", _checked(header, file))
            yield _checked(file.read(length), file)


def _columns(record: bytes) -> dict[str, list[Any]]:
    # Importing tensorflow-datasets takes seconds, which only those who read a dataset should pay.
    from tensorflow_datasets.proto import tf_example_pb2

    features = tf_example_pb2.Example.FromString(record).features.feature
    return {
        name: [*feature.bytes_list.value, *feature.int64_list.value, *feature.float_list.value]
        for name, feature in features.items()
    }


def _trajectory(columns: dict[str, list[Any]]) -> Trajectory:
    if "observations" in columns:  # One of RL Unplugged's original files.
        frames, actions, rewards = (
            columns[name] for name in ("observations", "actions", "clipped_rewards")
        )
        terminated = columns["discounts"][-1] == 0
    else:
        frames, actions, rewards, terminal = (
            columns[f"steps/{name}"] for name in ("observation", "action", "reward", "is_terminal")
        )
        terminated = bool(terminal[-1])
    if not len(frames) == len(actions) == len(rewards):
        raise ValueError("an episode's columns differ in length")
    start = {name: values[0] for name, values in columns.items() if name.startswith("start_")}
    earlier = columns.get("earlier_frames/observation", [])
    return Trajectory(frames, actions[:-1], rewards[:-1], terminated, earlier, **start)


class Dataset:
    """`path` is a directory that tensorflow-datasets can open, or an original RL Unplugged file."""

    def __init__(self, path: str | Path, spec: EnvSpec) -> None:
        self._path, self._spec = Path(path).expanduser().absolute(), spec
        # RL Unplugged was recorded from agents' clipped rewards, whatever its fields are called.
        self.rewards_are_clipped = True
        self.num_steps: int | None = None  # Final frames included.
        if self._path.is_file():
            self._files, game = [self._path], self._path.parent.name
        elif (self._path / INFO).is_file():
            game = self._open_directory()
        else:
            raise UserError(f"{self._path} is neither a file nor holds a dataset_info.json.")
        if game.lower() != spec.game.lower() and not spec.is_called(game):
            raise UserError(f"{self._path} is of {game}, but this run plays {spec.game}.")

    def steps(self, stack_size: int, limit: int) -> Iterator[Step]:
        """One lane, through as many of the first episodes as fit into `limit` steps."""
        for path in self._files:
            with self._reading(path):
                for record in _records(path):
                    episode = _trajectory(_columns(record))
                    if (limit := limit - len(episode.frames)) < 0:
                        return
                    if not set(episode.actions) <= set(range(self._spec.num_actions)):
                        raise ValueError(f"{self._spec.game} has {self._spec.num_actions} actions")
                    yield from episode.steps(self._spec, stack_size)

    def _open_directory(self) -> str:
        import tensorflow_datasets as tfds

        with self._reading(self._path):
            info = tfds.builder_from_directory(self._path).info
            # RL Unplugged's checkpoint datasets have `checkpoint_00` onwards in place of `train`.
            names = [name for name in info.splits if name.startswith("checkpoint_")] or ["train"]
            self._files = [
                self._path / file for name in sorted(names) for file in info.splits[name].filenames
            ]
        if info.name.startswith("rlu_atari"):
            return info.config_name.partition("_run_")[0]
        if not (self._path / METADATA).is_file():
            raise UserError(f"{self._path} is neither an export of ours nor RL Unplugged's Atari.")
        metadata = storage.read_json(self._path / METADATA)
        with self._reading(self._path):
            self.rewards_are_clipped = False
            self.num_steps = metadata["transitions"] + metadata["episodes"]
            return metadata["game"]

    @contextlib.contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Gzip, protobuf, zlib and ArrayRecord each have their own.
            raise UserError(f"{path} is damaged, or does not suit this run: {error!r}") from error
