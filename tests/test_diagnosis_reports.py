"""A diagnosis is reported with its answer first, and its forks never pass for seeds."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from dopamine_memento import UserError, load_results, write_report
from dopamine_memento.reports import diagnosis_summary, figures, narrative
from dopamine_memento.reports.comparisons import compare
from dopamine_memento.reports.diagnosis import DiagnosisResult
from dopamine_memento.reports.study import Study
from dopamine_memento.reports.verdict import judge
from dopamine_memento.store import storage
from tests import false_claims
from tests.test_reports import Page, fake_run
from tests.test_verdict import measured

STANDARD = dict.fromkeys(false_claims.FORKS, (9, 10, 11))
CALM = STANDARD | {"calm": (14, 15, 16)}
BEST = {"fork": "calm", "replicate": 2, "weights": "averaged", "episodes": [16] * 4}


def fake_diagnosis(path, returns, game="Asterix", seed=0, settings="", **changes):
    """A diagnosis's folder, with the logs of two replicates of the first two forks."""
    parent = {"id": f"{game}{seed}{settings}", "steps": 1000, "episodes": [10] * 4}
    record = judge(measured(returns) | {"game": game, "parent": parent} | changes)
    fake_run(path / "parent", game, [2, 8, 10, 10 + seed], seed, settings=settings, id=parent["id"])
    origin = {"parent_id": parent["id"], "parent_steps": 1000, "frames_before": 4000}
    for name in list(returns)[:2]:
        for number in range(2):
            run, curve = path / f"forks/{name}_{number}", [10, returns[name][number]]
            fake_run(run, game, curve, 100 + number, id=str(run), fork=origin)
    shutil.copytree(run, path / "best")
    (path / "operative_diagnosis.gin").touch()
    (path / "jobs").mkdir()
    storage.write_json(path / "diagnosis.json", record)
    return DiagnosisResult(path)


def words(result):
    return " ".join(str(result).split())


def test_the_answer_comes_first_in_the_terminal(tmp_path):
    result = fake_diagnosis(tmp_path, CALM, best=BEST)
    assert result.causes == ["update_noise"] and result.forks["calm"]["returns"] == [14, 15, 16]
    text = words(result)
    assert text.startswith("Update noise held the parent back: the fork calm gained +5.00 [")
    order = [
        "or +50%, over continued.",
        "calm with averaged weights, scores 16.00: +6.00 [+3.52, +8.48], or +60%, over continued",
        "calm over continued |",
        "# The remedy of calm: Remedies.calm = True",
        "Verdict",
        "The largest gains that the data allow are: still learning, +",
        "The search cost 18,000 frames: 18 runs of 1,000 each.",
        "a statement about one parent",
    ]
    places = [text.index(part) for part in order]
    assert places == sorted(places)
    assert max(map(len, str(result).splitlines())) <= 100


def test_a_report_begins_with_the_answer_and_draws_forks_after_their_parent(tmp_path):
    fake_diagnosis(tmp_path, CALM, best=BEST)
    page = Page(write_report(tmp_path))
    order = ["Update noise held", "Each fork is a copy", "Remedies.calm = True", "The search cost"]
    places = [page.text.index(part) for part in [*order, "Mean score"]]
    assert places == sorted(places)
    assert "95% intervals" not in page.text and "not been measured" not in page.text
    assert all(link.startswith("data:") or (tmp_path / link).is_file() for link in page.links)
    curves = pd.read_csv(tmp_path / "report_files/mean_score.csv").groupby("run")["frames"].min()
    assert curves.pop("parent") == 1000 and curves.tolist() == [5000] * 4
    drawn = pd.read_csv(tmp_path / "report_files/fork_gains.csv").set_index("fork")["gain"]
    assert (drawn["calm"], drawn["best agent"]) == (5, 6)


def test_forks_are_not_seeds_wherever_the_report_begins(tmp_path):
    fake_diagnosis(tmp_path, CALM)
    for folder in (tmp_path, tmp_path / "forks", tmp_path / "best"):
        study = Study(folder)
        assert not compare(study)
        assert not any(run.fork for variant in study.variants for run in variant.scored_runs)
        assert narrative.describe_scores(study, [])
    assert figures.learning_curves(study).numbers["frames"].min() == 5000
    rows = load_results(tmp_path).groupby("run").first()
    assert set(rows["seed"]) == {0} and len(rows) == 5
    row = rows.loc["forks/calm_1", ["fork", "replicate", "frames_before", "role"]]
    assert row.tolist() == ["calm", 1, 4000, "fork calm"]


def test_without_a_clear_answer_it_says_what_would_settle_it(tmp_path):
    result = fake_diagnosis(tmp_path, STANDARD | {"calm": (11, 12, 13)}, best=BEST)
    text, needed = words(result), result.forks["calm"]["replicates_needed"]
    assert text.startswith("There is no clear answer") and "held the parent back" not in text
    assert f"Diagnosis.replicates = {needed} would probably settle calm" in text
    assert "Diagnosis.fork_share" in text and "Diagnosis.num_episodes" in text
    assert not any(line.startswith("Remedies.") for line in str(result).splitlines())


def test_an_untested_cause_is_never_reported_as_absent(tmp_path):
    why = dict.fromkeys(["practice", "interference"], "The score never changes.")
    result = fake_diagnosis(tmp_path, dict(list(CALM.items())[:3]), untested=why)
    text = words(result)
    assert "neither found nor ruled out: practice, interference. The score never changes." in text
    assert "neither found nor ruled out: plasticity. Its fork was not trained." in text
    assert text.lower().count("interference") == 1


def test_returns_that_never_vary_give_no_interval_and_no_bound(tmp_path):
    zeros = {"id": "", "steps": 0, "episodes": [0]}
    result = fake_diagnosis(
        tmp_path, dict.fromkeys(STANDARD, (0, 0)), parent=zeros, best=BEST | {"episodes": [0]}
    )
    assert "[" not in str(result) and "exploration, unknown, as no return varied" in words(result)
    assert result.figure().numbers["gain_low"].isna().all()


def test_beating_a_harmful_fork_is_not_passed_off_as_an_improvement(tmp_path):
    result = fake_diagnosis(tmp_path, STANDARD | {"practice": (1, 2, 3), "split": (8, 9, 10)})
    assert result.causes == ["interference"]
    assert "over practice. Even so, it scored no more than continued." in words(result)


def test_a_users_text_stays_text(tmp_path):
    name, line = "=<b>$^{$", "Net.name = '<script>'"
    forks = measured({"continued": (9, 10, 11), name: (19, 20, 21)})["forks"]
    forks[name]["gin"] = [line]
    result = fake_diagnosis(tmp_path, {"continued": (9, 10), name: (19, 20)}, forks=forks)
    (tmp_path / "cell.html").write_text(result._repr_html_())
    for page in (Page(write_report(tmp_path)), Page(tmp_path / "cell.html")):
        assert name in page.text and line in page.text and not page.tags & {"b", "script"}
    for table in ("forks", "fork_gains"):
        assert ",=" not in (tmp_path / f"report_files/{table}.csv").read_text().replace("\n", ",")


def test_an_unfinished_or_damaged_diagnosis_has_no_verdict(tmp_path):
    with pytest.raises(UserError, match="holds no diagnosis"):
        DiagnosisResult(tmp_path)
    record = fake_diagnosis(tmp_path, CALM).layout.record
    record.write_text(json.dumps(json.loads(record.read_text()) | {"causes": None}))
    with pytest.raises(UserError, match="causes"):
        DiagnosisResult(tmp_path)
    record.unlink()
    with pytest.raises(UserError, match="unfinished"):
        DiagnosisResult(tmp_path)
    assert narrative.describe_scores(Study(tmp_path), []) == [
        "Unfinished, and so without a verdict: 1 of the diagnoses."
    ]


def test_a_users_own_diagnosis_gin_hides_no_run(tmp_path):
    for seed, name in enumerate(["parent", "other"]):
        fake_run(tmp_path / name, "Pong", [1, seed], seed)
    (tmp_path / "diagnosis.gin").touch()
    assert len(Study(tmp_path).runs) == 2


def test_a_sweep_counts_each_parent_once_and_only_where_a_cause_was_tested(tmp_path):
    for seed in range(2):
        fake_diagnosis(tmp_path / f"a{seed}", CALM, "Asterix", seed, best=BEST)
        fake_diagnosis(tmp_path / f"b{seed}", dict(list(STANDARD.items())[:4]), "Breakout", seed)
    shutil.copytree(tmp_path / "a0", tmp_path / "copy")
    fake_diagnosis(tmp_path / "begun", CALM, "Asterix", 5).layout.record.unlink()
    text = Page(write_report(tmp_path)).text
    assert "Of 4 parents of Rainbow on 2 games, update noise was named in 2; 2 gave no" in text
    assert "median +30.00%, better in 1 of 2 games" in text
    assert "same parent: 1 of" in text and "without a verdict: 1 of" in text
    table = pd.read_csv(tmp_path / "report_files/causes.csv").set_index("Game")
    assert table[["Update noise", "Update noise of"]].to_numpy().tolist() == [
        [2, 2],
        [0, 2],
        [2, 4],
    ]
    np.testing.assert_array_equal(table["Interference"], [0, np.nan, 0])
    assert "not tested" in text and table["Best's gain"].tolist() == [60, 0, 30]
    gains = load_results(tmp_path, "diagnoses").query("fork == 'calm'").set_index("diagnosis")
    assert gains["gain"].to_dict() == {"a0": 5, "a1": 5, "b0": 0, "b1": 0, "copy": 5}
    assert set(load_results(tmp_path)["seed"]) == {0, 1, 5}


def test_diagnoses_of_other_variants_or_by_other_methods_are_not_pooled(tmp_path):
    fake_diagnosis(tmp_path / "a", CALM)
    fake_diagnosis(tmp_path / "b", CALM, seed=1, settings="Runner.num_envs = 8")
    fake_diagnosis(tmp_path / "c", {name: np.tile(r, 2).tolist() for name, r in CALM.items()})
    assert [len(group.records) for group in diagnosis_summary.groups(Study(tmp_path))] == [1] * 3
