"""Opening a run executes nothing that came with it, while the user's own modules still load."""

import json
import os
import shutil
import sys

import pytest

import dopamine_memento as dm
from dopamine_memento import UserError
from tests.helpers import ROOT, run_python, task_bindings

LEAVES_A_MARK = "import os; open(os.environ['MARK'], 'a').close()\n"
SHORT = task_bindings("Chain", Runner__num_iterations=1, Runner__training_steps=50)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    dm.train(path := tmp_path_factory.mktemp("trained"), [], SHORT)
    return path


@pytest.fixture
def download(trained, tmp_path, monkeypatch):
    """A folder that holds a run, with a module both in the run and beside it."""
    monkeypatch.setenv("MARK", str(tmp_path / "mark"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = shutil.copytree(trained, tmp_path / "download/run")
    for folder in (run, run.parent):
        (folder / "theirs.py").write_text(LEAVES_A_MARK)
    yield run.parent
    sys.modules.pop("theirs", None)


def add_line(run, line):
    with (run / "operative_config.gin").open("a") as file:
        file.write(f"\n{line}\n")


@pytest.mark.parametrize(
    ("inside", "line"),
    [
        ("run", "import theirs"),
        (".", "import theirs"),
        (".", "import run.theirs"),
        (".", "from run import theirs"),
        (".", "import unittest.__main__"),
        (".", "create_gym_environment.environment_name = 'theirs:Game-v0'"),
        (".", "name = 'theirs:Game-v0'\ncreate_gym_environment.environment_name = %name"),
        (".", "include 'more.gin'"),
    ],
)
def test_a_stored_run_imports_nothing_that_came_with_it(inside, line, download, monkeypatch):
    add_line(run := download / "run", line)
    (run / "more.gin").write_text("import theirs")
    monkeypatch.chdir(download / inside)
    sys.path.insert(0, "")  # As in a notebook.
    for command in (dm.evaluate, dm.train, dm.measure_interference, dm.export_dataset):
        with pytest.raises(UserError, match=r"may have come with the run|a string|no other file"):
            command(run)
    assert not (download.parent / "mark").exists()


def test_a_module_that_the_user_has_named_loads_from_then_on(download, monkeypatch):
    add_line(run := download / "run", "import theirs")
    monkeypatch.chdir(download)
    for bindings in (["import theirs"], []):
        assert len(dm.evaluate(run, bindings, num_episodes=1)) == 1
        (download.parent / "mark").unlink()
        del sys.modules["theirs"]
    monkeypatch.chdir(run)  # Another file of the same name.
    with pytest.raises(UserError, match="may have come with the run"):
        dm.evaluate(run)


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "dopamine_memento", "report", "--base_dir=."],
        ["-m", "dopamine_memento", "evaluate", "--base_dir=."],
        ["-c", "import dopamine_memento as dm; dm.evaluate('.', ['Runner.num_workers = 1'])"],
    ],
    ids=["report", "evaluate", "as in a notebook"],
)
def test_a_file_in_a_run_cannot_pass_for_a_library(arguments, download):
    (download / "run/jax_plugins").mkdir()
    for name in ("numexpr", "bottleneck", "pandas", "gymnasium", "jax_plugins/theirs", "tqdm"):
        (download / f"run/{name}.py").write_text(LEAVES_A_MARK)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    finished = run_python(*arguments, cwd=download / "run", env=environment)
    assert finished.returncode == 0, finished.stderr
    assert not (download.parent / "mark").exists()


@pytest.mark.parametrize("is_download", [False, True])
def test_a_format_1_run_keeps_its_modules_where_it_was_written(is_download, download, monkeypatch):
    run = shutil.copytree(ROOT / "tests/stored/format_1/ppg", download / "old")
    add_line(run, "import theirs")
    (weights,) = run.glob("checkpoints/iteration-*/weights")
    (note := weights / "commit_success.txt").write_text(f"To {run}/checkpoints/partial/weights")
    if not is_download:
        metadata = json.loads((path := weights / "_CHECKPOINT_METADATA").read_text())
        path.write_text(json.dumps(metadata | {"commit_timestamp_nsecs": note.stat().st_ctime_ns}))
    monkeypatch.chdir(download)
    if is_download:
        with pytest.raises(UserError, match="may have come with the run"):
            dm.evaluate(run)
    else:
        dm.evaluate(run, num_episodes=1)
    assert (download.parent / "mark").exists() != is_download
