"""Runs under odd paths, copied over each other, behind links, read while training, or read-only."""

import json
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.datasets import export
from dopamine_memento.datasets.reading import Dataset
from dopamine_memento.store import storage
from dopamine_memento.store.checkpoints import Checkpoints
from dopamine_memento.store.copies import copy_run
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.store.weights import arrange, read_arrays, save_weights
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import ROOT, fingerprint, results, task_bindings
from tests.isolation import isolated
from tests.test_policy_agents import flat

FORMAT_1 = ROOT / "tests/stored/format_1"


def train(path, iterations, **overrides):
    """Its replay wraps every two iterations, so that pieces of it are pruned too."""
    settings = {"Runner__keep_policy_period": 1, "ReplayBuffer__max_capacity": 800} | overrides
    dm.train(path, [], task_bindings("Chain", Runner__num_iterations=iterations, **settings))
    return path


def extend(path, iterations):
    dm.train(path, [], [f"Runner.num_iterations = {iterations}"])
    return path


def weights(path):
    with StoredRun(path).restored() as (setup, _):
        return flat(setup.weights).tobytes()


def copy(source, target):
    """As `cp -r` does: links stay links, and files that are only in the target stay there."""
    return shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)


def link_away(path, scratch):
    path.symlink_to(path.rename(scratch))
    return scratch


def stored_files(path):
    return {name: digest for name, digest in fingerprint(path).items() if "/" in name}


def metadata(dataset):
    return json.loads((dataset / "metadata.json").read_text())


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return train(tmp_path_factory.mktemp("short"), 2)


@pytest.fixture(scope="module")
def long(short, tmp_path_factory):
    """The same run, extended."""
    return extend(copy(short, tmp_path_factory.mktemp("long")), 5)


@pytest.fixture
def run(short, tmp_path):
    return copy(short, tmp_path / "run")


@pytest.mark.parametrize("name", ["seeds[0-4]", "a\\b *?%41#{x}@2 é日"])
def test_any_path_works(short, long, name, tmp_path):
    parent = extend(copy(short, tmp_path / name / name), 5)
    assert weights(parent) == weights(long)
    assert len(dm.evaluate(parent, num_episodes=1, iteration=3)) == 1
    child = train(tmp_path / name / "child", 1, Memento__parent_dir=str(parent))
    dataset = dm.export_dataset(child)
    with StoredRun(child).restored() as (setup, _):
        steps = list(Dataset(dataset, setup.game.spec).steps(1, 1000))
    assert len(steps) == metadata(dataset)["transitions"] + metadata(dataset)["episodes"]
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("spoilt", ["arrays.npz", "envs.npz", ".zst"])
def test_nothing_is_pruned_until_its_successor_has_been_read_back(run, spoilt, monkeypatch):
    sync, before = storage.sync, fingerprint(run / "checkpoints")

    def lose_the_end(path):
        if "checkpoints" in path.parts and path.name.endswith(f"{spoilt}.partial"):
            path.write_bytes(path.read_bytes()[:-30])
        sync(path)

    monkeypatch.setattr(storage, "sync", lose_the_end)
    with pytest.raises(UserError, match="damaged"):
        extend(run, 5)
    assert fingerprint(run / "checkpoints") == before


def test_weights_keep_their_types(tmp_path):
    tree = {"a": jnp.arange(3, dtype=jnp.bfloat16) / 3, "b": {"count": np.array(7)}}
    save_weights(tmp_path / "weights", tree)
    read = arrange(read_arrays(tmp_path / "weights"), tree, tmp_path / "weights")
    assert read["a"].dtype == jnp.bfloat16 and (read["a"] == tree["a"]).all()
    assert read["b"]["count"] == 7


def test_a_run_copied_over_another_uses_and_deletes_only_its_own(short, long, tmp_path):
    backup = train(tmp_path / "backup", 4, Runner__seed=1)
    RunDirectory(backup).drop_replay()
    others = stored_files(backup)
    copy(short, backup)
    assert weights(backup) == weights(short)
    assert RunDirectory(backup).kept_policies() == [0, 1]
    ours = metadata(dm.export_dataset(short, tmp_path / "out"))
    assert metadata(dm.export_dataset(backup)) == ours
    assert weights(extend(backup, 5)) == weights(long)
    assert others.items() <= stored_files(backup).items()


def test_a_run_copied_over_its_own_longer_history_stays_as_it_was(short, long, tmp_path):
    backup = copy(short, copy(long, tmp_path / "backup"))
    assert weights(backup) == weights(short) and RunDirectory(backup).kept_policies() == [0, 1]
    later = stored_files(long).items() - stored_files(short).items()
    assert results(extend(backup, 5)) == results(long) and weights(backup) == weights(long)
    assert later <= stored_files(backup).items()


def test_format_1_copied_over_a_longer_or_another_run_of_format_1(tmp_path):
    parent = FORMAT_1 / "experiment/parent"
    backup = copy(parent, copy(FORMAT_1 / "experiment/continued_1", tmp_path / "backup"))
    copy(FORMAT_1 / "ppg/checkpoints", backup / "checkpoints")
    others = stored_files(backup).items() - stored_files(parent).items()
    assert weights(backup) == weights(parent)
    unbroken = extend(copy(parent, tmp_path / "unbroken"), 4)
    # The second start reads replay of both formats.
    assert weights(extend(extend(backup, 2), 4)) == weights(unbroken)
    assert others <= stored_files(backup).items()
    assert len(list(unbroken.glob("checkpoints/iteration-*"))) == 2


def test_formats_1_and_2_copied_over_each_other(short, tmp_path):
    old = FORMAT_1 / "experiment/memento_1"
    new = train(tmp_path / "new", 1, Memento__parent_dir=str(short))
    for below, above in ((old, new), (new, old)):
        both = copy(above, copy(below, tmp_path / f"under_{above.name}"))
        assert weights(both) == weights(above)
        assert len(results(extend(both, 2))[0]) == 2  # That reads the inherited weights.


def test_another_runs_checkpoint_or_weights_under_our_name_are_not_used(run, tmp_path, capsys):
    other = max(train(tmp_path / "other", 1, Runner__seed=1).glob("checkpoints/iteration-*"))
    older, newer = sorted(run.glob("checkpoints/iteration-*"))
    copy(other, newer)
    assert StoredRun(run).progress().iterations == 1
    assert "belongs to run" in capsys.readouterr().err
    copy(other / "weights", older / "weights")
    with pytest.raises(UserError, match="belongs to run"):
        weights(run)


@pytest.mark.parametrize(
    "linked", ["checkpoints", "checkpoints/experience", "checkpoints/iteration-000002*", "policies"]
)
def test_copies_that_share_a_link_never_harm_each_other(run, long, linked, tmp_path):
    scratch = link_away(next(run.glob(linked)), tmp_path / "scratch")
    (scratch / "notes.txt").write_text("mine")
    twin, before = copy(run, tmp_path / "twin"), fingerprint(scratch)
    for each in (run, twin):
        assert weights(extend(each, 5)) == weights(long)
        assert before.items() <= fingerprint(scratch).items()
        RunDirectory(each).drop_replay()
    assert before.items() <= fingerprint(scratch).items()


def test_a_link_to_scratch_may_come_first_and_is_pruned_and_forked(long, tmp_path):
    for name in ("run", "scratch"):
        (tmp_path / name).mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "scratch")
    before = fingerprint(train(tmp_path / "run", 4) / "checkpoints")
    assert len(list(tmp_path.glob("scratch/iteration-*"))) == 2
    assert len(list(tmp_path.glob("scratch/experience/*"))) == 3
    (tmp_path / "fork.partial").mkdir()
    (notes := tmp_path / "fork.partial/notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt"):
        copy_run(tmp_path / "run", tmp_path / "fork")
    notes.unlink()
    copy_run(tmp_path / "run", tmp_path / "fork")
    assert weights(extend(tmp_path / "fork", 5)) == weights(long)
    assert fingerprint(tmp_path / "scratch") == before


def test_a_users_files_among_the_checkpoints_stay(run):
    older, newer = sorted(run.glob("checkpoints/iteration-*"))
    (newer / "agent.npz").write_bytes(b"damaged")
    folders = [older, older / "weights", newer.with_suffix(".damaged")]
    folders += [run / "checkpoints" / name for name in ("", "partial", "experience")]
    for folder in folders:
        folder.mkdir(exist_ok=True)
        (folder / "notes.zst").write_text("mine")
    RunDirectory(extend(run, 4)).drop_replay()
    assert sorted(path.parent for path in run.rglob("*.zst")) == sorted(folders)
    assert not list(older.rglob("*.npz"))


def test_a_manifest_cannot_name_files_outside_its_run(run):
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["inventory"]["replay"].append("../../../notes.txt")
    (run / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=r"manifest\.json is missing or damaged"):
        extend(run, 3)


def test_an_export_outlasts_the_pruning_of_its_checkpoint(run, short, tmp_path, monkeypatch):
    expected, write = metadata(dm.export_dataset(short, tmp_path / "out")), export.write_dataset

    def train_on_and_write(*arguments):
        extend(run, 6)
        return write(*arguments)

    monkeypatch.setattr(export, "write_dataset", train_on_and_write)
    assert metadata(dm.export_dataset(run)) == expected
    assert len(list(extend(run, 7).glob("checkpoints/iteration-*"))) == 2


def test_a_reader_moves_on_if_all_that_it_found_was_pruned(run, capsys):
    checkpoints = StoredRun(run).checkpoints

    def read(checkpoint):
        if checkpoint.path.name.startswith("iteration-000002"):
            extend(run, 4)
            shutil.rmtree(checkpoint.path, ignore_errors=True)  # As where locks do not reach.
        return checkpoint.state("progress")["iterations"]

    assert checkpoints.read_newest(read) == 4 and "Falling back" not in capsys.readouterr().err


def test_export_falls_back_from_a_damaged_replay(run, capsys):
    newest = max(run.glob("checkpoints/experience/*"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    assert metadata(dm.export_dataset(run))["agent_steps"] == results(run)[0][0]["agent_steps"]
    assert "Falling back" in capsys.readouterr().err


def test_a_missing_newest_checkpoint_is_named(run, capsys):
    shutil.rmtree(newest := max(run.glob("checkpoints/iteration-*")))
    assert StoredRun(run).progress().iterations == 1
    assert f"{newest} is missing" in capsys.readouterr().err


READ_ONLY = """
import subprocess, sys
from pathlib import Path
import pytest
import dopamine_memento as dm

root, out = map(Path, sys.argv[1:])
subprocess.run(["mount", "--bind", "-o", "ro", root, root], check=True)
for run in root.iterdir():
    assert len(dm.evaluate(run, num_episodes=1)) == 1
    dm.export_dataset(run, out / run.name, play_episodes=1 if run.name == "old" else None)
    with pytest.raises(dm.UserError, match="rlds is read-only .* --output_dir"):
        dm.export_dataset(run)
    with pytest.raises(dm.UserError, match="is read-only .* copy"):
        dm.train(run, [], ["Runner.num_iterations = 3"])
assert "orbax" not in sys.modules
"""


def test_a_read_only_run_is_read_and_otherwise_names_the_cause(short, tmp_path):
    copy(short, tmp_path / "runs/new")
    copy(FORMAT_1 / "ppg", tmp_path / "runs/old")
    command = [sys.executable, "-c", READ_ONLY, tmp_path / "runs", tmp_path / "out"]
    subprocess.run(isolated(*command), check=True, timeout=300)


def test_weights_of_format_1_import_nothing_that_they_name(tmp_path, monkeypatch):
    run = copy(FORMAT_1 / "ppg", tmp_path / "run")
    (tmp_path / "came_with_it.py").write_text("class Handler: ...")
    monkeypatch.syspath_prepend(tmp_path)
    (record,) = run.rglob("_CHECKPOINT_METADATA")
    record.write_text(json.dumps({"item_handlers": "came_with_it.Handler"}))
    assert weights(run) == weights(FORMAT_1 / "ppg") and "came_with_it" not in sys.modules


def test_the_checkpoint_with_most_steps_is_the_newest(tmp_path):
    class NoRows:
        rows = range(0)

    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for position in ([3, 1190], [2, 1195], [2, 1200], [3, 1200]):
        checkpoints.save(*position, {"w": np.ones(1)}, {"progress": {"at": position}}, NoRows())
        assert checkpoints.read_newest(lambda saved: saved.state("progress"))["at"] == position
