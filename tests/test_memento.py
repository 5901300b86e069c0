import shutil

import jax
import numpy as np
import pytest

from dopamine_memento import UserError, evaluate, run_experiment, train
from dopamine_memento.memento import plateaus
from dopamine_memento.memento.relay import Relay
from dopamine_memento.reports.findings import summarize
from dopamine_memento.reports.results import Run
from dopamine_memento.store import copies, snapshots
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import (
    SMALL_RAINBOW,
    TINY_ATARI,
    fingerprint,
    make_step,
    policy_bindings,
    results,
    task_bindings,
)

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")


def corridor(**overrides):
    return task_bindings("ConflictingCorridor", **overrides)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    path = tmp_path_factory.mktemp("parent")
    train(path, [], corridor())
    return path


def launch(path, parent, *bindings, **overrides):
    return train(
        path, ["memento.gin"], [*corridor(Memento__parent_dir=str(parent), **overrides), *bindings]
    )


def start_states(path):
    return [snapshots.load(file) for file in StoredRun(path).directory.start_state_paths()]


def candidates(path):
    state = StoredRun(path).checkpoints.read_newest(lambda saved: saved.state("plateaus"))
    return plateaus.from_state(state)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_memento_passes_a_plateau_that_its_controls_do_not(seed, tmp_path):
    bindings = corridor(
        Runner__seed=seed,
        Runner__num_iterations=12,
        Runner__training_steps=1000,
        JaxDQNAgent__gamma=0.5,
        JaxDQNAgent__epsilon_eval=0,
        JaxDQNAgent__epsilon_decay_period=3000,
        Experiment__num_episodes=20,
        Experiment__measure_interference=False,
    )
    result = run_experiment(tmp_path, [], bindings)
    (stage,) = result.stages
    assert stage.memento.memento["start_score"] == 4
    means = {name: np.mean(returns) for name, returns in stage.returns.items()}
    past_the_plateau = {"memento": 8, "relay": 8}
    assert means == dict.fromkeys(means, 4) | past_the_plateau
    assert stage.continued.frames == pytest.approx(stage.memento.frames, abs=16)
    assert "+4.00 over the continued parent" in summarize(result)
    assert stage.handed_over == 1 and "handed over in 100% of its episodes" in summarize(result)


def test_start_state_choices(parent, tmp_path):
    scores = [snapshot.score for snapshot in candidates(parent)]
    assert len(scores) == 100 and len(set(scores)) > 2
    for choice in ("sampled", "best", "all"):
        launch(tmp_path / choice, parent, Memento__start_states=choice)
    assert len(start_states(tmp_path / "sampled")) == 1
    assert [snapshot.score for snapshot in start_states(tmp_path / "best")] == [max(scores)]
    assert [snapshot.score for snapshot in start_states(tmp_path / "all")] == scores
    assert {episode["start_score"] for episode in results(tmp_path / "all")[1]} == set(scores)
    for episode in results(tmp_path / "best")[1]:
        assert episode["start_score"] == max(scores)
        assert episode["return"] - max(scores) in (episode["length"], episode["length"] - 1)
    assert set(evaluate(tmp_path / "best", num_episodes=2)["start_score"]) == {max(scores)}
    assert set(evaluate(tmp_path / "best", from_game_start=True)["start_score"]) == {0}


def test_survivable_skips_starts_that_the_parent_cannot_escape(tmp_path):
    """The trained parent walks to cell 4, and fails there."""
    long = {"Runner__training_steps": 2000, "JaxDQNAgent__gamma": 0.5}
    train(tmp_path / "parent", [], corridor(JaxDQNAgent__epsilon_train=0.3, **long))
    assert {2, 3, 4} <= {snapshot.score for snapshot in candidates(tmp_path / "parent")}
    choice = "Memento.start_states = @survivable"
    launch(tmp_path / "child", tmp_path / "parent", choice, survivable__steps=2)
    assert [snapshot.score for snapshot in start_states(tmp_path / "child")] == [2]
    with pytest.raises(UserError, match="usually last 50"):
        launch(tmp_path / "none", tmp_path / "parent", Memento__start_states="survivable")


@pytest.mark.parametrize("weights", ["parent", "random"])
def test_what_a_child_inherits(parent, weights, tmp_path):
    before = fingerprint(parent)
    table = launch(
        tmp_path,
        parent,
        Memento__weights=weights,
        Memento__restart_exploration=weights == "parent",
        JaxDQNAgent__min_replay_history=10_000,
    )
    assert fingerprint(parent) == before
    assert table["train_epsilon"].iloc[0] == (1 if weights == "parent" else 0.01)
    with StoredRun(parent).restored() as (old, _), StoredRun(tmp_path).restored() as (new, _):
        same = jax.tree.leaves(jax.tree.map(np.array_equal, old.weights, new.weights))
    assert all(same) if weights == "parent" else not any(same)


def test_a_child_outlives_its_parent_and_resumes_exactly_on_atari(tmp_path):
    train(tmp_path / "parent", SMALL_RAINBOW, TINY_ATARI)
    files = [*SMALL_RAINBOW, "memento.gin"]
    bindings = [
        *TINY_ATARI,
        f"Memento.parent_dir = '{tmp_path / 'parent'}'",
        "Memento.start_states = 'all'",
        "Runner.num_iterations = 3",
    ]
    train(tmp_path / "whole", files, bindings)
    train(tmp_path / "pieces", files, [*bindings, "Runner.num_iterations = 2"])
    with pytest.raises(UserError, match="parent played Breakout, but this run Pong"):
        train(tmp_path / "x", files, [*bindings, "create_atari_environment.game_name = 'Pong'"])
    shutil.rmtree(tmp_path / "parent")
    train(tmp_path / "pieces", files, bindings)
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")


def test_a_bad_parent_stops_the_run_before_anything_is_written(parent, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(parent, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for directory, bindings, cause in [
        (tmp_path / "nowhere", [], "does not exist"),
        (tmp_path / "empty", [], "holds no run"),
        (tmp_path / "bare", [], "no checkpoint"),
        (parent, ["Runner.create_environment_fn = @Chain"], "played ConflictingCorridor"),
        (
            parent,
            ["create_torso.width = 2"],
            r"another network shape.*\(32, 2\) there and \(64, 2\)",
        ),
        (parent, ["JaxDQNAgent.stack_size = 2", "Memento.weights = 'random'"], "stack_size"),
    ]:
        with pytest.raises(UserError, match=f"^Memento.parent_dir: .*{cause}"):
            launch(tmp_path / "child", directory, *bindings)
        assert not (tmp_path / "child").exists()
    constant = ["JaxDQNAgent.epsilon_fn = @identity_epsilon", "Memento.restart_exploration = False"]
    with pytest.raises(UserError, match="epsilon is constant"):
        launch(tmp_path / "child", parent, *constant)
    before = fingerprint(parent)
    with pytest.raises(UserError, match="another configuration"):
        launch(parent, parent)
    assert fingerprint(parent) == before


def test_the_relay_hands_over_for_good_and_starts_again_with_the_episode():
    stages = [lambda seed, action=action: lambda step: np.full(2, action) for action in range(3)]
    policy = Relay(stages, [2, 5], [0])
    moments = [([0, 0], [0, 0]), ([1, 1], [2, 1]), ([2, 2], [1, 6]), ([3, 0], [5, 0])]
    actions = [
        policy(make_step(np.zeros(2), episode_step=step, score=score)).tolist()
        for step, score in moments
    ]
    assert actions == [[0, 0], [1, 0], [1, 2], [2, 0]]


def test_an_experiment_chains_resumes_and_extends(tmp_path):
    bindings = corridor(
        Experiment__memento_iterations=[1, 2],
        Experiment__num_episodes=3,
        Interference__num_updates=10,
        Memento__start_states="best",
    )
    first, second = run_experiment(tmp_path / "a", [], bindings).stages
    assert second.memento.memento["start_score"] >= first.memento.memento["start_score"] > 0
    assert [len(run.metrics) for run in (first.continued, second.continued)] == [3, 3]
    train(tmp_path / "straight", [], corridor(Runner__num_iterations=3))
    assert results(tmp_path / "a/continued_1") == results(tmp_path / "straight")

    moved = (tmp_path / "a").rename(tmp_path / "b")
    before = fingerprint(moved) | {"report.html": None}  # Its title is the directory's name.
    run_experiment(moved, [], bindings)
    with pytest.raises(UserError, match=r"Memento\.start_states was 'best'"):
        run_experiment(moved, [], ["Memento.start_states = 'all'"])
    assert fingerprint(moved) | {"report.html": None} == before

    first, second = run_experiment(moved, [], ["Runner.num_iterations = 3"]).stages
    assert first.memento.memento["parent_iterations"] == 3 and len(first.continued.metrics) == 4
    assert second.memento.memento["parent_id"] == first.memento.manifest["id"]
    assert len(list(moved.glob("superseded/*/memento_*"))) == 2


def test_a_score_that_never_rises_plateaus_at_the_start(tmp_path):
    result = run_experiment(
        tmp_path,
        [],
        task_bindings("Chain", Experiment__num_episodes=2, Interference__num_updates=10),
    )
    assert result.stages[0].returns["relay"] is None
    assert "that is the game's start" in summarize(result)
    assert "it needs two usable contexts, not 1" in summarize(result)


def test_the_continued_parent_gets_mementos_steps_whatever_came_between(tmp_path, monkeypatch):
    quick = {"Experiment__num_episodes": 2, "Experiment__measure_interference": False}
    bindings = corridor(Runner__step_budget=700, **quick)
    fork = copies.copy_run

    def fork_and_stop(*paths):
        fork(*paths)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copies, "copy_run", fork_and_stop)
        run_experiment(tmp_path, [], bindings)
    assert not Run(tmp_path / "continued_1").finished
    # As if stopped between its last checkpoint and its manifest.
    directory = RunDirectory(tmp_path / "parent")
    directory.write_manifest(directory.read_manifest(), finished=False)
    (stage,) = run_experiment(tmp_path, [], bindings).stages
    assert stage.parent.finished and stage.continued.finished
    assert stage.continued.frames == pytest.approx(stage.memento.frames, abs=8)
    assert stage.memento.frames > 1380

    shorter = [*bindings, "Experiment.memento_iterations = 1"]
    with pytest.raises(UserError, match="memento_1 has already trained for longer"):
        run_experiment(tmp_path, [], shorter)
    shutil.rmtree(tmp_path / "memento_1")
    (stage,) = run_experiment(tmp_path, [], shorter).stages
    assert stage.continued.frames == pytest.approx(stage.memento.frames, abs=16)
    assert stage.memento.frames < 1110


def test_an_experiment_refuses_at_its_start_what_a_later_stage_would(tmp_path):
    bindings = policy_bindings("Chain", Memento__restart_exploration=False)
    with pytest.raises(UserError, match="PPO has no epsilon"):
        run_experiment(tmp_path, [], bindings)
    (tmp_path / "continued_1").mkdir()
    with pytest.raises(UserError, match="already holds continued_1"):
        run_experiment(tmp_path, [], corridor())
    assert not fingerprint(tmp_path)
