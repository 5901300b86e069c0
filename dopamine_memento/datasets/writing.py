"""Writes trajectories as the `train` split of an RLDS dataset.

The builders of tensorflow-datasets hold a gigabyte of examples or all of them, and encode step by
step. So episodes go straight to its serialiser and file writer, one at a time.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import example_serializer, file_adapters

from dopamine_memento.datasets.trajectories import Trajectory, is_image
from dopamine_memento.interfaces import EnvSpec, State

DATASET_NAME = "dopamine_memento"


def _features(spec: EnvSpec) -> Any:
    if is_image(spec):
        shape = (*spec.frame_shape, 1)[:3]
        frame = tfds.features.Image(shape=shape, dtype=np.uint8, encoding_format="png")
    else:
        dtype = np.dtype(spec.frame_dtype).type
        frame = tfds.features.Tensor(shape=spec.frame_shape, dtype=dtype, encoding="zlib")
    step = {"observation": frame, "action": np.int64, "reward": np.float32, "discount": np.float32}
    flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    return tfds.features.FeaturesDict(
        {
            "steps": tfds.features.Dataset(step | flags),
            "episode_id": np.int64,
            "episode_return": np.float32,
            "start_score": np.float32,
            "start_score_events": np.int64,
            "start_previous_action": np.int64,
            "earlier_frames": tfds.features.Dataset({"observation": frame}),
        }
    )


def _encoded_example(number: int, episode: Trajectory) -> State:
    times = np.arange(len(episode.frames))
    is_last = times == times[-1]
    # RLDS leaves the final step's action, reward and discount without meaning.
    discounts = ~is_last & ~((times == times[-1] - 1) & episode.terminated)
    return {
        "steps": {
            "observation": np.array(episode.frames, object),
            "action": np.array([*episode.actions, 0]),
            "reward": np.array([*episode.rewards, 0], np.float32),
            "discount": discounts.astype(np.float32),
            "is_first": times == 0,
            "is_last": is_last,
            "is_terminal": is_last & episode.terminated,
        },
        "episode_id": number,
        "episode_return": episode.start_score + sum(episode.rewards),
        "start_score": episode.start_score,
        "start_score_events": episode.start_score_events,
        "start_previous_action": episode.start_previous_action,
        "earlier_frames": {"observation": np.array(episode.earlier_frames, object)},
    }


def write_dataset(directory: Path, episodes: Iterable[Trajectory], spec: EnvSpec) -> list[int]:
    """Returns each episode's number of transitions."""
    features, lengths = _features(spec), []
    serializer = example_serializer.ExampleSerializer(features.get_serialized_info())

    def records() -> Iterator[tuple[int, bytes]]:
        for number, episode in enumerate(episodes):
            lengths.append(len(episode.actions))
            yield number, serializer.serialize_example(_encoded_example(number, episode))

    shard = directory / f"{DATASET_NAME}-train.array_record-00000-of-00001"
    try:
        file_adapters.ArrayRecordFileAdapter.write_examples(shard, records())
    except RuntimeError as error:  # How its writer reports a full disk.
        raise OSError(f"Cannot write {shard}: {error}") from error
    tfds.folder_dataset.write_metadata(
        data_dir=directory,
        features=features,
        split_infos=[tfds.core.SplitInfo("train", [len(lengths)], shard.stat().st_size)],
        check_data=False,  # That would need TensorFlow.
        description=f"Episodes of {spec.game}, with raw rewards.",
    )
    return lengths
