"""Runs that earlier versions stored, and files that something has damaged."""

import codecs
import contextlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.setting_kinds import RESUMABLE
from dopamine_memento.reports.study import Study
from dopamine_memento.store import snapshots, storage
from dopamine_memento.store.log_reading import read_metrics, read_rows
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.store.weights import read_arrays
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import ROOT, fingerprint, results

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

STORED = sorted(ROOT.glob("tests/stored/format_*"))
NEWEST = ROOT / f"tests/stored/format_{storage.FORMAT_VERSION}"
PARENT = NEWEST / "experiment/parent"
WEIGHTS = NEWEST / "experiment/memento_1/inherited/weights/arrays.npz"


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_every_stored_format_opens_resumes_and_is_reported_on(stored, tmp_path):
    root = shutil.copytree(stored, tmp_path / "copy")
    scores = json.loads((root / "experiment/experiment.json").read_text())["scores"]
    assert dm.run_experiment(root / "experiment").stages[0].returns == scores[0]["returns"]
    plateau = root / "experiment/parent/best_plateau.npz"
    launched = dm.evaluate(root / "experiment/parent", num_episodes=1, snapshot=plateau)
    assert launched["start_score"][0] == snapshots.load(plateau).score
    for name in ("experiment/memento_1", "ppg"):
        dm.train(root / name, [], ["Runner.num_iterations = 2"])
        first, second = results(root / name)[0]
        assert first == results(stored / name)[0][0] and second["updates"] > first["updates"] > 0
    assert len(dm.load_results(root)) == 1 + 2 + 2 + 2
    # Memento has trained on, so its scores and its control are out of date.
    study = Study(root)
    assert not study.experiments[0].stages and [r.finished for r in study.forked_from] == [False]


@pytest.mark.parametrize("name", ["experiment/parent", "experiment/memento_1", "ppg"])
def test_format_1_evaluates_and_resumes_as_in_the_version_that_wrote_it(name, tmp_path):
    expected = json.loads((ROOT / "tests/stored/results_of_format_1.json").read_text())[name]
    run = shutil.copytree(ROOT / "tests/stored/format_1" / name, tmp_path / "seeds[0-4]" / "a\\b")
    played = dm.evaluate(run, num_episodes=3)
    assert played[["return", "length"]].to_numpy().tolist() == expected["evaluation"]
    dm.train(run, [], ["Runner.num_iterations = 2"])
    metrics, episodes = results(run)
    resumed = [[row["return"], row["length"]] for row in episodes if row["iteration"] == 1]
    assert resumed == expected["episodes"] and metrics[1]["updates"] == expected["updates"]
    assert metrics[1]["train_loss"] == pytest.approx(expected["loss"], rel=1e-3)


def test_a_newer_format_is_refused_everywhere(tmp_path, monkeypatch):
    run = shutil.copytree(PARENT, tmp_path / "run")
    before = fingerprint(run)
    monkeypatch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION - 1)
    for open_it in (dm.train, dm.evaluate, dm.write_report, dm.export_dataset):
        with pytest.raises(UserError, match="Upgrade the package"):
            open_it(run)
    for path in (run / "best_plateau.npz", *run.glob("checkpoints/*/agent.npz")):
        with pytest.raises(UserError, match="Upgrade the package"):
            storage.load_tree(path)
    assert fingerprint(run) == before


@st.composite
def damaged(draw, original):
    """With a stretch of it cut out, overwritten or repeated, or with its end cut off."""
    start = draw(st.randoms(use_true_random=False)).randrange(len(original))
    stop = start + draw(st.sampled_from([0, 1, 1, 2, 9, 100, len(original)]))
    text = st.text("0123456789.-e\"'[]{}(),:=@%/ \nabc", max_size=3).map(str.encode)
    middle = draw(text | st.binary(max_size=3) | st.just(original[start:stop] * 2))
    return original[:start] + middle + original[stop:]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return shutil.copytree(NEWEST / "experiment", tmp_path_factory.mktemp("damage") / "experiment")


@contextlib.contextmanager
def holding(path, content, refusal=""):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    except UserError as error:
        assert refusal in str(error)
    finally:
        path.write_bytes(original)


@settings(max_examples=400)
@given(damaged((PARENT / "operative_config.gin").read_bytes()))
def test_a_damaged_gin_file_is_refused_or_is_another_valid_one(scratch, content):
    with holding(path := scratch / "parent/operative_config.gin", content):
        config = Config().extend([path])
        assert all(key.parameter.encode() in content for key in config.bindings)


@settings(max_examples=300)
@given(damaged((PARENT / "best_plateau.npz").read_bytes()))
def test_a_damaged_snapshot_is_refused_or_is_the_same(scratch, content):
    with holding(path := scratch / "parent/best_plateau.npz", content):
        original = vars(snapshots.load(PARENT / "best_plateau.npz"))
        np.testing.assert_equal(vars(snapshots.load(path)), original)


@pytest.mark.parametrize("log", ["metrics", "episodes", "sampling"])
@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_log_is_read_or_is_refused_by_name(scratch, log, data):
    path = getattr(RunDirectory(scratch / "continued_1"), log)
    with holding(path, data.draw(damaged(path.read_bytes())), refusal=path.name):
        assert all(isinstance(row["iteration"], int) for row in read_rows(path))


@pytest.mark.parametrize(
    "name", ["experiment.json", "memento_1/manifest.json", "parent/interference.json"]
)
def test_an_unreadable_record_is_refused_by_name(name, tmp_path):
    path = shutil.copytree(NEWEST / "experiment", tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        dm.write_report(tmp_path / "copy")


@settings(max_examples=200)
@given(damaged(WEIGHTS.read_bytes()))
def test_damaged_weights_are_refused_or_are_the_same(scratch, content):
    with holding(path := scratch / WEIGHTS.relative_to(NEWEST / "experiment"), content):
        np.testing.assert_equal(read_arrays(path.parent), read_arrays(WEIGHTS.parent))


@settings(max_examples=200)
@given(damaged((PARENT / "operative_config.gin").read_bytes()))
def test_a_runs_damaged_configuration_is_refused_or_is_the_same(scratch, content):
    with holding(scratch / "parent/operative_config.gin", content):
        found = StoredRun(scratch / "parent").config()
        assert not found.differences(StoredRun(PARENT).config(), RESUMABLE)


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_users_edits_and_windows_line_endings_are_accepted(stored, tmp_path):
    run = shutil.copytree(stored / "ppg", tmp_path / "run")
    manifest = run / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"note": "mine"}, indent=2))
    for path in run.glob("*.json*"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert results(run) == results(stored / "ppg")
    assert len(dm.train(run, [], ["Runner.num_iterations = 2"])) == 2


def test_logs_cut_off_anywhere_in_their_writing_are_intact(tmp_path):
    run = RunDirectory(shutil.copytree(NEWEST / "experiment/continued_1", tmp_path / "run"))
    whole = {log: log.read_bytes() for log in reversed(run.logs)}
    shutil.rmtree(max(run.checkpoints.glob("iteration-*")))
    for log in whole:
        log.write_bytes((PARENT / log.name).read_bytes())
    for log, content in whole.items():
        for size in range(log.stat().st_size, len(content) + 1):
            log.write_bytes(content[:size])
            assert len(read_metrics(run)) == 1 + (log == run.metrics and size >= len(content) - 1)


@pytest.mark.parametrize("saved", sorted(ROOT.glob("tests/stored/format_*/relay.npz")))
def test_a_stored_policy_plays_as_its_experiment_does(saved):
    frame, _ = dm.make_environment(saved).reset()
    policies = [dm.load_policy(path) for path in (saved, saved.with_name("experiment"))]
    assert policies[0](frame) == policies[1](frame) and len(policies[0].stages) == 2
    np.testing.assert_array_equal(*(policy.outputs["q_values"] for policy in policies))
