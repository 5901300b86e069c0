import functools
import gzip
import io
import json
import struct
import sys
import tracemalloc

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorboardX.record_writer import masked_crc32c
from tensorflow_datasets.proto import tf_example_pb2
from tensorflow_datasets.rl_unplugged import atari_utils

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.datasets.reading import Dataset
from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.interference.measure import gather
from dopamine_memento.interference.settings import Interference
from dopamine_memento.launchers import main
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import (
    SMALL_RAINBOW,
    TINY_ATARI,
    command_line,
    fingerprint,
    policy_bindings,
    run_python,
    task_bindings,
)

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

# Its rewards are worth 10, so clipping would show.
PACMAN = [
    *TINY_ATARI,
    "create_atari_environment.game_name = 'MsPacman'",
    "create_runner.schedule = 'continuous_train'",
    "Runner.num_envs = 3",
    "Runner.num_iterations = 3",
    "Runner.max_steps_per_episode = 110",
]
QUICK = [
    "Interference.num_updates = 4",
    "Interference.num_repeats = 1",
    "Interference.trace_points = 1",
    "Interference.min_transitions = 2",
    "Interference.min_probes = 2",
    "Interference.num_episodes = 2",
    "Interference.play_steps = 5",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    dm.train(root / "parent", SMALL_RAINBOW, PACMAN)
    launch = [f"Memento.parent_dir = '{root / 'parent'}'", "Memento.start_states = 'all'"]
    dm.train(root / "memento", SMALL_RAINBOW, [*PACMAN, *launch])
    return root


def read_plainly(directory):
    source = tfds.builder_from_directory(directory).as_data_source("train")
    return [episode | {"steps": list(episode["steps"])} for episode in source]


def column(episode, name):
    return np.array([step[name] for step in episode["steps"]])


def ring_of(path, **settings):
    run = StoredRun(path)
    with run.restored() as (setup, checkpoint):
        return gather(run, setup, checkpoint, Interference(**settings)).ring


def episodes_in(ring):
    """The ids of each whole episode, by a plain walk along each lane."""
    found = []
    for lane in ring.ids(ring.rows).reshape(-1, ring.num_lanes).T:
        begun = None
        for position, step in enumerate(lane):
            begun = position if ring.read("is_first", step) else begun
            if begun is not None and position > begun and ring.read("is_last", step):
                found.append(lane[begun : position + 1])
    return sorted(found, key=lambda ids: ids[-1])


@pytest.mark.parametrize("name", ["parent", "memento"])
def test_an_export_equals_the_replay_and_reads_back_as_it(runs, tmp_path, name):
    arguments = [*command_line("export", runs / name), f"--output_dir={tmp_path / 'out'}"]
    printed = run_python("-m", "dopamine_memento", *arguments, check=True).stderr
    exported, ring = read_plainly(tmp_path / "out"), ring_of(runs / name)
    expected = episodes_in(ring)
    assert ring.rows.start > 0 and len(exported) == len(expected) > 2
    for episode, ids in zip(exported, expected, strict=True):
        frames = ring.inputs(ids).frames[:, -1, ..., None]
        np.testing.assert_array_equal(column(episode, "observation"), frames)
        assert list(column(episode, "action")[:-1]) == list(ring.read("previous_action", ids[1:]))
        assert list(column(episode, "reward")[:-1]) == list(ring.read("reward", ids[1:]))
        for flag in ("is_first", "is_last", "is_terminal"):
            assert list(column(episode, flag)) == list(ring.read(flag, ids))
        assert episode["episode_return"] == ring.read("score", ids[-1])
    assert max(column(episode, "reward").max() for episode in exported) >= 10
    assert any(episode["start_score"] > 0 for episode in exported) == (name == "memento")
    left_out = len(ring.transition_ids(ring.rows[:-1])) - sum(len(ids) - 1 for ids in expected)
    assert f"Left out {left_out} transitions" in printed
    assert "tensorflow" not in sys.modules

    read = ring_of(runs / name, dataset=str(tmp_path / "out"))
    ours = read.transition_ids(read.rows[:-1])
    theirs = np.concatenate([ids[:-1] for ids in expected])
    np.testing.assert_equal(read.transitions(ours, 3, 0.9), ring.transitions(theirs, 3, 0.9))
    for field in ("score", "score_events", "previous_action"):
        np.testing.assert_array_equal(read.read(field, ours), ring.read(field, theirs))


def test_a_second_export_never_keeps_old_data_or_harms_other_files(runs, tmp_path):
    out = dm.export_dataset(runs / "parent", tmp_path / "out")
    before = fingerprint(out)
    with pytest.raises(UserError, match="earlier export"):
        dm.export_dataset(runs / "parent", out, play_episodes=2)
    assert fingerprint(out) == before
    (out / ".export/new").mkdir(parents=True)
    (out / ".export/new/left_by_a_kill").touch()
    dm.export_dataset(runs / "parent", out, play_episodes=3, overwrite=True)
    assert fingerprint(out).keys() == before.keys()
    returns = [episode["episode_return"] for episode in read_plainly(out)]
    assert returns == list(dm.evaluate(runs / "parent", num_episodes=3)["return"])
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt"):
        dm.export_dataset(runs / "parent", out, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_export_holds_no_more_than_its_episodes_under_way(tmp_path):
    filling = ["AtariPreprocessing.screen_size = 84", "ReplayBuffer.max_capacity = 6000"]
    filling += ["Runner.training_steps = 2000", "JaxRainbowAgent.min_replay_history = 1e9"]
    dm.train(tmp_path, SMALL_RAINBOW, [*PACMAN, *filling, "SmallTorso.dense_units = 1"])
    dm.export_dataset(tmp_path)  # Imports and compiles.
    tracemalloc.start()
    dm.export_dataset(tmp_path, overwrite=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 84 * 84 / 5


def test_vectors_terminal_steps_and_agents_without_replay(tmp_path):
    dm.train(tmp_path, [], policy_bindings("Chain"))
    with pytest.raises(UserError, match="ppo keeps no replay"):
        dm.export_dataset(tmp_path)
    episodes = read_plainly(dm.export_dataset(tmp_path, play_episodes=40))
    won = next(episode for episode in episodes if episode["episode_return"] == 1)
    assert list(won["steps"][0]["observation"]) == [1, 0, 0, 0]
    assert list(column(won, "discount")[-3:]) == [1, 0, 0]
    assert list(column(won, "reward")[-2:]) == [1, 0]
    assert list(column(won, "is_terminal")[-2:]) == [False, True]
    measured = dm.measure_interference(
        tmp_path, [], [*QUICK, f"Interference.dataset = '{tmp_path / 'rlds'}'"]
    )
    transitions = sum(measured["training_transitions"] + measured["held_out_transitions"])
    assert transitions == sum(len(episode["steps"]) - 1 for episode in episodes)
    assert measured["clipped_rewards"] is False


def test_colours_keep_their_order(tmp_path):
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 30", "Runner.num_envs = 2"]
    short += ["Runner.max_steps_per_episode = 5", "Runner.num_workers = 0", "replay_capacity = 99"]
    short += ["JaxDQNAgent.network = @SmallTorso", "Runner.evaluation_steps = 0"]
    dm.train(tmp_path, ["procgen/dqn.gin"], short)
    ring, out = ring_of(tmp_path), dm.export_dataset(tmp_path)
    frames = ring.inputs(episodes_in(ring)[0]).frames
    np.testing.assert_array_equal(column(read_plainly(out)[0], "observation"), frames[:, 0])
    np.testing.assert_array_equal(
        ring_of(tmp_path, dataset=out).inputs(np.arange(6)).frames, frames
    )


def png(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "png")
    return buffer.getvalue()


def tfrecord(records):
    def checked(data):
        return data + struct.pack("<I", masked_crc32c(data))

    return b"".join(checked(struct.pack("<Q", len(r))) + checked(r) for r in records)


FRAMES = np.arange(12, dtype=np.uint8)[:, None, None] + np.eye(84, dtype=np.uint8) * 100
ACTIONS, REWARDS = [*range(6)] * 2, [0, 0, 0, 1, 0, 0, 0, -1, 0, 0, 0, 0]


def prepared_rlu(root, name="rlu_atari", splits=("train",)):
    """With the features and the serialiser of tensorflow-datasets' own `rlu_atari`."""
    features, last = atari_utils.features_dict(), np.arange(12) == 11
    steps = {
        "observation": [png(frame) for frame in FRAMES],
        "action": ACTIONS,
        "reward": np.float32(REWARDS),
        "discount": np.float32(~last),
        "is_first": last[::-1],
        "is_last": last,
        "is_terminal": last,
    }
    example = {"steps": steps, "checkpoint_id": 0, "episode_id": 0, "episode_return": 0.0}
    (directory := root / name / "Pong_run_1/1.3.0").mkdir(parents=True)
    shards = 2 // len(splits)
    for split in splits:
        for shard in range(shards):
            path = directory / f"{name}-{split}.tfrecord-0000{shard}-of-0000{shards}"
            path.write_bytes(tfrecord([features.serialize_example(example)] * 5))
    infos = [tfds.core.SplitInfo(split, [5] * shards, 1) for split in splits]
    tfds.folder_dataset.write_metadata(
        data_dir=directory, features=features, split_infos=infos, check_data=False
    )
    info = directory / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"configName": "Pong_run_1"}))
    return directory, path


def original_rlu(root):
    example = tf_example_pb2.Example()
    fields = example.features.feature
    fields["observations"].bytes_list.value.extend(map(png, FRAMES))
    fields["actions"].int64_list.value.extend(ACTIONS)
    for name in ("clipped_rewards", "unclipped_rewards"):
        fields[name].float_list.value.extend(REWARDS)
    fields["discounts"].float_list.value.extend([1] * 11 + [0])
    (path := root / "Pong/run_1-00000-of-00050").parent.mkdir()
    path.write_bytes(gzip.compress(tfrecord([example.SerializeToString()] * 10)))
    return path, path


CHECKPOINT_DATASETS = [
    functools.partial(prepared_rlu, name=name, splits=["checkpoint_00", "checkpoint_01"])
    for name in ("rlu_atari_checkpoints", "rlu_atari_checkpoints_ordered")
]


@pytest.mark.parametrize("write", [prepared_rlu, original_rlu, *CHECKPOINT_DATASETS])
def test_rl_unplugged_is_read_and_damage_is_named(tmp_path, write):
    path, shard = write(tmp_path)
    pong = create_atari_environment("Pong").spec
    steps = list(Dataset(path, pong).steps(stack_size=2, limit=1000))
    assert len(steps) == 120 and len(list(Dataset(path, pong).steps(2, limit=35))) == 24
    np.testing.assert_array_equal(steps[5].observation[0], FRAMES[4:6])
    assert not steps[12].observation[0, 0].any()
    assert [step.previous_action[0] for step in steps[1:12]] == ACTIONS[:-1]
    assert [step.score[0] for step in steps[:12]] == [0] * 4 + [1] * 4 + [0] * 4
    assert [step.is_terminal[0] for step in steps[10:13]] == [False, True, False]
    with pytest.raises(UserError, match="is of Pong, but this run plays Qbert"):
        Dataset(path, create_atari_environment("Qbert").spec)
    damaged = bytearray(shard.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    shard.write_bytes(damaged)
    with pytest.raises(UserError, match="is damaged"):
        list(Dataset(path, pong).steps(2, 1000))


def test_contexts_from_clipped_rewards_are_labelled(tmp_path, capsys):
    pong = ["create_atari_environment.game_name = 'Pong'", "AtariPreprocessing.screen_size = 84"]
    pong += [
        "Runner.num_iterations = 1",
        "Runner.training_steps = 8",
        "Runner.evaluation_steps = 0",
    ]
    dm.train(tmp_path / "run", SMALL_RAINBOW, [*TINY_ATARI, *pong])
    dataset = f"Interference.dataset = '{prepared_rlu(tmp_path)[0]}'"
    for name in ("interference.json", "interference.replaced.json"):
        (tmp_path / "run" / name).write_text(name)
    main.run(command_line("interference", tmp_path / "run", [], [*QUICK, dataset]))
    kept = {path.read_text() for path in tmp_path.glob("run/interference.replaced*")}
    assert kept == {"interference.json", "interference.replaced.json"}
    assert "not game scores" in capsys.readouterr().out
    assert "score of clipped rewards" in dm.write_report(tmp_path / "run").read_text()


def test_a_dataset_of_another_game_or_none_is_refused(runs, tmp_path):
    dm.train(tmp_path, [], task_bindings("Chain"))
    out = dm.export_dataset(runs / "parent", tmp_path / "other")
    for path, message in ((out, "is of MsPacman"), (tmp_path / "absent", "neither a file")):
        with pytest.raises(UserError, match=message):
            dm.measure_interference(tmp_path, [], [f"Interference.dataset = '{path}'"])
