"""`diagnose`, on tasks with a known answer and through each way of running it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento import machine
from dopamine_memento.messages import UserError
from tests import stalls
from tests.helpers import (
    ROOT,
    SMALL_RAINBOW,
    TINY_ATARI,
    command_line,
    fingerprint,
    policy_bindings,
    results,
    run_python,
    task_bindings,
    wait_until,
)
from tests.isolation import isolated

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

HERE = "Resources.cores_per_run = 1000"
SHORT = ["Diagnosis.replicates = 2", "Diagnosis.num_episodes = 8", "Diagnosis.fork_share = 0.5"]
QUIZ = ["import tests.stalls", *task_bindings("Quiz", Quiz__noise=0.1)]
CALM = [*SHORT, "Diagnosis.forks = ['calm']"]
ON_PATH = os.environ | {"PYTHONPATH": str(ROOT)}
shares_a_diagnosis = pytest.mark.xdist_group("diagnosis")


def test_a_narrow_layer_that_two_rooms_share_is_named_as_interference(tmp_path):
    result = stalls.diagnose(tmp_path, "interference", more=["Diagnosis.forks = ['split']"])
    assert result.causes == ["interference"]
    assert "Remedies.split = True\nRemedies.handover = 1" in str(result)
    assert (result.best["fork"], result.best["gain_low"] > 0) == ("split", True)
    assert dm.evaluate(tmp_path / "best", num_episodes=30)["return"].mean() > 9
    assert dm.evaluate(tmp_path / "forks/continued_0", num_episodes=30)["return"].mean() < 8.5


@pytest.mark.slow
def test_dead_units_are_named_as_plasticity_and_not_as_update_noise(tmp_path):
    forks = ["Diagnosis.forks = ['calm', 'refresh']", "Diagnosis.replicates = 2"]
    assert stalls.diagnose(tmp_path, "plasticity", more=forks).causes == ["plasticity"]


@pytest.mark.slow
@pytest.mark.parametrize("cause", stalls.CAUSES)
def test_each_known_cause_is_named_on_four_of_five_seeds(tmp_path, cause):
    named = [stalls.diagnose(tmp_path / str(seed), cause, seed).causes for seed in range(5)]
    print(cause, named)
    assert sum(cause in causes for causes in named) >= 4


@pytest.mark.slow
def test_where_no_fork_can_help_a_cause_is_named_in_at_most_three_of_twenty(tmp_path):
    tasks = enumerate(["luck", "solved"] * 10)
    named = [stalls.diagnose(tmp_path / str(seed), task, seed).causes for seed, task in tasks]
    print(named)
    assert sum(map(bool, named)) <= 3


@pytest.mark.slow
def test_a_table_shows_interference_no_more_often_than_chance_allows(tmp_path):
    found = [stalls.diagnose(tmp_path / str(seed), "table", seed) for seed in range(10)]
    print([result.causes for result in found])
    assert all("split" in result.forks for result in found)
    # At a true rate of 5%, more than two of ten would come once in a hundred times.
    assert sum("interference" in result.causes for result in found) <= 2


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    return dm.diagnose(tmp_path_factory.mktemp("diagnosis"), [], [*QUIZ, *CALM, HERE])


@pytest.fixture
def copy(diagnosed, tmp_path):
    return shutil.copytree(diagnosed.layout.path, tmp_path / "copy")


def scores(path):
    record = json.loads((path / "diagnosis.json").read_text())
    return record["parent"]["episodes"], record["forks"], record["best"]


@shares_a_diagnosis
def test_forks_have_equal_frames_their_own_noise_and_their_parents_replay(diagnosed):
    path = diagnosed.layout.path
    forks = sorted(path.glob("forks/*"))
    assert [fork.name for fork in forks] == ["calm_0", "calm_1", "continued_0", "continued_1"]
    assert diagnosed.record["frames"] == {"parent": 800, "fork": 400, "search": 1600}
    assert all(400 <= results(fork)[0][-1]["agent_steps"] < 408 for fork in forks)
    assert len({repr(results(fork)[1]) for fork in forks}) == 4
    parents = {file.stat().st_ino for file in path.glob("parent/checkpoints/experience/*")}
    assert parents < {file.stat().st_ino for file in forks[0].glob("checkpoints/experience/*")}
    assert diagnosed.forks["continued"]["gin"] == ["Runner.num_iterations = 3"]
    assert "Not tested" in (path / "report.html").read_text()


@shares_a_diagnosis
def test_best_is_the_highest_scorer_and_is_scored_on_other_episodes(diagnosed):
    best, path = diagnosed.best, diagnosed.layout.path
    candidates = [r[x] for f in diagnosed.forks.values() for r in f["replicates"] for x in r]
    chosen_by = diagnosed.forks[best["fork"]]["replicates"][best["replicate"]][best["weights"]]
    assert np.mean(chosen_by) == max(np.mean(x) for x in candidates if np.ndim(x) == 1)
    assert len(best["episodes"]) == 32 and best["episodes"][:8] != chosen_by
    weights = [f"Remedies.average = {best['weights'] == 'averaged'}"]
    source = dm.load_policy(
        path / f"forks/{best['fork']}_{best['replicate']}", gin_bindings=weights
    )
    ours, theirs = (policy.stages[0].params for policy in (dm.load_policy(path / "best"), source))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@shares_a_diagnosis
def test_a_moved_diagnosis_trains_only_what_is_added(diagnosed, copy):
    before = fingerprint(copy / "forks")
    assert dm.diagnose(copy).record == diagnosed.record
    assert fingerprint(copy / "forks") == before and not (copy / "superseded").exists()
    own = "Diagnosis.own_forks = {'greedy': ['JaxDQNAgent.epsilon_train = 0.0']}"
    result = dm.diagnose(copy, [], [own])
    assert before.items() < fingerprint(copy / "forks").items()
    assert result.forks["greedy"]["gin"] == ["JaxDQNAgent.epsilon_train = 0.0"]
    assert results(copy / "forks/greedy_1")[0][-1]["train_epsilon"] == 0
    assert list(copy.glob("superseded/*/diagnosis.json"))


@shares_a_diagnosis
def test_forks_of_another_length_are_kept_aside_and_trained_anew(copy):
    before = fingerprint(copy / "forks/calm_0")
    assert dm.diagnose(copy, [], ["Diagnosis.fork_share = 0.25"]).record["frames"]["fork"] == 200
    assert results(copy / "forks/calm_0")[0][-1]["agent_steps"] < 208
    assert [fingerprint(path) for path in copy.glob("superseded/*/calm_0")] == [before]


@shares_a_diagnosis
def test_an_existing_run_is_only_read_and_gives_the_same_verdict(diagnosed, tmp_path):
    dm.train(run := tmp_path / "run", [], QUIZ)
    before, bindings = fingerprint(run), [f"Diagnosis.parent_dir = '{run}'", *CALM, HERE]
    dm.diagnose(tmp_path / "diagnosis", [], bindings)
    assert fingerprint(run) == before
    assert scores(tmp_path / "diagnosis") == scores(diagnosed.layout.path)
    with pytest.raises(UserError, match="would have no effect: the parent has its own"):
        dm.diagnose(tmp_path / "other", [], [*bindings, "JaxDQNAgent.gamma = 0.5"])
    with pytest.raises(UserError, match="outside the parent"):
        dm.diagnose(run / "inside", [], bindings)
    with pytest.raises(UserError, match="is a run"):
        dm.diagnose(run)
    shutil.rmtree(run)
    shutil.copytree(diagnosed.layout.parent.path, run)
    with pytest.raises(UserError, match="diagnoses another parent"):
        dm.diagnose(tmp_path / "diagnosis", [], bindings)


@shares_a_diagnosis
def test_a_folder_with_a_users_own_parent_and_gin_file_is_refused(diagnosed, tmp_path):
    shutil.copytree(diagnosed.layout.parent.path, tmp_path / "parent")
    (own := tmp_path / "diagnosis.gin").write_text("\n".join([*QUIZ, *CALM, HERE]))
    before = fingerprint(tmp_path)
    with pytest.raises(UserError, match="already holds parent"):
        dm.diagnose(tmp_path, [own])
    assert fingerprint(tmp_path) == before


def test_a_remedy_that_never_took_hold_leaves_its_cause_untested(tmp_path):
    long_games = [
        "Quiz.length = 90",
        "Runner.max_steps_per_episode = 90",
        "Remedies.handover = 999",
    ]
    result = dm.diagnose(
        tmp_path, [], [*QUIZ, *SHORT, *long_games, "Diagnosis.forks = ['split']", HERE]
    )
    assert list(result.forks) == ["continued"]
    assert "Remedies.handover must be above" in result.untested["interference"]
    assert "Too few games ended" in result.untested["practice"]


@shares_a_diagnosis
def test_missing_forks_train_side_by_side_to_the_same_verdict(diagnosed, copy, monkeypatch):
    monkeypatch.setenv(machine.CORES_VARIABLE, "2")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (copy / "diagnosis.json").unlink()
    for fork in copy.glob("forks/*_1"):
        shutil.rmtree(fork)
    dm.diagnose(copy, [], ["Resources.cores_per_run = 1"])
    assert sum("as process" in log.read_text() for log in copy.glob("jobs/forks/*.log")) == 2
    assert scores(copy) == scores(diagnosed.layout.path)


@pytest.mark.slow
@shares_a_diagnosis
def test_forks_side_by_side_resume_after_a_kill_to_the_same_verdict(diagnosed, tmp_path):
    bindings = [*QUIZ, *CALM, "Resources.cores_per_run = 1"]
    command = ["-m", "dopamine_memento", *command_line("diagnose", tmp_path, [], bindings)]
    with subprocess.Popen([sys.executable, *command], env=ON_PATH, start_new_session=True) as first:
        wait_until(lambda: any(tmp_path.glob("forks/*/late_weights")) or first.poll() is not None)
        os.killpg(first.pid, signal.SIGKILL)
    assert not (tmp_path / "diagnosis.json").exists()
    finished = run_python(*command[:4], env=ON_PATH)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.split() == str(diagnosed).split()
    assert scores(tmp_path) == scores(diagnosed.layout.path)


@pytest.mark.slow
@shares_a_diagnosis
def test_ray_gives_the_same_verdict_though_a_node_dies(diagnosed, tmp_path):
    diagnose = command_line("diagnose", tmp_path, [], [*QUIZ, *CALM])
    script = [sys.executable, Path(__file__).with_name("ray_cluster.py"), tmp_path]
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = isolated(*script, sys.executable, "-m", "dopamine_memento", *diagnose)
    subprocess.run(command, env=ON_PATH | quiet, check=True, timeout=900)
    assert scores(tmp_path) == scores(diagnosed.layout.path)


@pytest.mark.slow
@shares_a_diagnosis
def test_a_sweep_diagnoses_each_seed(diagnosed, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    axis = ["seed/Axis.binding = 'Runner.seed'", "seed/Axis.values = [0, 1]"]
    dm.run_sweep(tmp_path, [], [*QUIZ, *CALM, *axis, "Sweep.command = 'diagnose'"])
    assert scores(tmp_path / "seed=0") == scores(diagnosed.layout.path)
    assert scores(tmp_path / "seed=0") != scores(tmp_path / "seed=1")
    dm.write_report(tmp_path)
    assert "Of 2 parents" in (tmp_path / "report.html").read_text()


def test_a_dry_run_counts_the_frames_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("dopamine_memento.workflows.diagnosis.estimate._TRIAL_SECONDS", 0.1)
    bindings = [*TINY_ATARI, "Diagnosis.forks = ['calm']"]
    table = dm.diagnose(tmp_path / "new", SMALL_RAINBOW, bindings, dry_run=True).set_index("run")
    assert table["frames"].to_dict() == {"parent": 4000, "continued": 3000, "calm": 3000}
    assert (table[["minutes", "disk_gb"]] > 0).all(axis=None) and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("Diagnosis.forks = ['clam']", "calm"),
        ("Diagnosis.replicates = 1", "Diagnosis.replicates"),
        ("Diagnosis.fork_share = 0.01", "would hardly learn"),
        ("Runner.training_steps = 50", "has learned nothing"),
        ("Remedies.late_steps = 4", "leaves its fork out"),
        ("Diagnosis.own_forks = {'../x': ['JaxDQNAgent.gamma = 0.5']}", "names a folder"),
        ("Diagnosis.own_forks = {'Calm': ['JaxDQNAgent.gamma = 0.5']}", "is taken"),
        ("Diagnosis.own_forks = {'x': ['Quiz.right = 2.0']}", "could not be compared"),
        ("Diagnosis.own_forks = {'x': ['Runner.num_iterations = 9']}", "itself sets"),
        ("Diagnosis.own_forks = {'x': ['JaxDQNAgent.gamma = 0.99']}", "changes nothing"),
        ("Diagnosis.own_forks = {'x': ['MLPTorso.hidden_units = (3,)']}", "another network shape"),
    ],
)
def test_a_diagnosis_that_cannot_work_is_refused_before_it_trains(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        dm.diagnose(tmp_path, [], [*QUIZ, *CALM, change])
    assert not any(tmp_path.iterdir())


def test_with_one_context_interference_is_untested_and_never_ruled_out(tmp_path, capsys):
    unpaid = ["import tests.stalls", *policy_bindings("Quiz"), "Quiz.right = 0.0"]
    forks = ["Diagnosis.forks = ['split']", "Diagnosis.fork_share = 0.7"]
    result = dm.diagnose(tmp_path, [], [*unpaid, *SHORT, *forks, HERE])
    assert list(result.forks) == ["continued"] and not result.causes
    assert "two contexts" in result.untested["interference"]
    assert "neither found nor ruled out: practice, interference" in " ".join(str(result).split())
    said = capsys.readouterr().err
    assert said.index("interference cannot be tested") < said.index("continued_0 finished")


# Even random play scores at once there, and so passes through two contexts.
ALIEN = [
    *TINY_ATARI,
    "create_atari_environment.game_name = 'Alien'",
    "Runner.max_steps_per_episode = 24",
    "Runner.num_envs = 4",
    "JaxRainbowAgent.epsilon_eval = 0.5",
]
PROCGEN = [
    "create_procgen_environment.game_name = 'starpilot'",
    "Runner.num_iterations = 1",
    "Runner.training_steps = 1024",
    "Runner.num_envs = 4",
    "Runner.num_eval_envs = 4",
    "Runner.num_workers = 0",
    "Runner.evaluation_steps = 0",
    "PPOAgent.minibatch_size = 32",
    "ImpalaTorso.filters = (2,)",
    "auxiliary_period = 2",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "bindings"),
    [
        (SMALL_RAINBOW, ALIEN),
        (["procgen/ppg.gin", "procgen/small.gin"], PROCGEN),
    ],
    ids=["atari", "procgen"],
)
def test_every_fork_trains_on_a_real_game(tmp_path, files, bindings):
    result = dm.diagnose(tmp_path, files, [*bindings, *SHORT, HERE])
    assert len(result.forks) == 6 and not result.untested
    assert len(dm.evaluate(tmp_path / "best", num_episodes=2)) == 2
