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
from dopamine_memento import UserError, storage
from dopamine_memento.envs import snapshots
from dopamine_memento.reports import contents
from dopamine_memento.reports.comparisons import compare
from dopamine_memento.reports.study import Study
from dopamine_memento.training.config import Config
from dopamine_memento.training.log_reading import read_metrics, read_rows
from dopamine_memento.training.run_directory import RunDirectory
from dopamine_memento.training.setup import RESUMABLE_BINDINGS
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import ROOT, fingerprint, results

STORED = sorted(ROOT.glob("tests/stored/format_*"))
NEWEST = ROOT / f"tests/stored/format_{storage.FORMAT_VERSION}"
PARENT = NEWEST / "experiment/parent"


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
def holding(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        with contextlib.suppress(UserError):
            yield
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


@pytest.mark.parametrize("log", ["metrics", "episodes", "sampling", "checksums"])
@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_log_is_refused_or_is_the_same(scratch, log, data):
    directory = RunDirectory(scratch / "continued_1")
    path = getattr(directory, log)
    original = {each: read_rows(each) for each in directory.logs}
    with holding(path, data.draw(damaged(path.read_bytes()))):
        read_metrics(directory)
        assert {each: read_rows(each) for each in directory.logs} == original


@pytest.mark.parametrize(
    "name", ["experiment.json", "memento_1/manifest.json", "parent/interference.json"]
)
@given(data=st.data())
def test_a_damaged_record_is_refused_or_tells_the_same(scratch, name, data):
    def finding():
        return contents.opening(study := Study(scratch), compare(study))

    original = finding()
    with holding(scratch / name, data.draw(damaged((scratch / name).read_bytes()))):
        assert finding() == original


@settings(max_examples=200)
@given(damaged((PARENT / "operative_config.gin").read_bytes()))
def test_a_runs_damaged_configuration_is_refused_or_is_the_same(scratch, content):
    with holding(scratch / "parent/operative_config.gin", content):
        found = StoredRun(scratch / "parent").config()
        assert not found.differences(StoredRun(PARENT).config(), RESUMABLE_BINDINGS)


def test_a_changed_digit_is_refused_until_it_is_owned_but_windows_line_endings_are_not(tmp_path):
    run = shutil.copytree(NEWEST / "ppg", tmp_path / "run")
    for path in run.glob("*.json*"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert results(run) == results(NEWEST / "ppg")
    episodes = run / "episodes.jsonl"
    episodes.write_bytes(episodes.read_bytes().replace(b'"return": 1', b'"return": 7', 1))
    before = fingerprint(run)
    for open_it in (dm.train, dm.write_report, dm.load_results):
        with pytest.raises(UserError, match=r"episodes\.jsonl is not as the run wrote it"):
            open_it(run)
    assert fingerprint(run) == before
    (run / "checksums.jsonl").unlink()
    dm.train(run, [], ["Runner.num_iterations = 2"])
    assert 7 in dm.load_results(run, "episodes")["return"].tolist()
    episodes.write_bytes(episodes.read_bytes().replace(b'"return": 7', b'"return": 1'))
    with pytest.raises(UserError, match="not as the run wrote it"):
        dm.load_results(run)


def test_logs_cut_off_anywhere_in_their_writing_are_intact(tmp_path):
    run = RunDirectory(shutil.copytree(NEWEST / "experiment/continued_1", tmp_path / "run"))
    whole = {log: log.read_bytes() for log in (run.checksums, *reversed(run.logs))}
    shutil.rmtree(max(run.checkpoints.glob("iteration-*")))
    for log in whole:
        log.write_bytes((PARENT / log.name).read_bytes())
    for log, content in whole.items():
        for size in range(log.stat().st_size, len(content) + 1):
            log.write_bytes(content[:size])
            assert len(read_metrics(run)) == 1 + (log == run.metrics and size >= len(content) - 1)
