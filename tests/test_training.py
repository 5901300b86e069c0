import os
import shutil
import signal

import imageio_ffmpeg
import numpy as np
import pytest

from dopamine_memento import UserError, evaluate, train
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.store.log_reading import final_score
from dopamine_memento.store.run_directory import locked
from dopamine_memento.training.evaluation import play_episodes
from tests.helpers import (
    ROOT,
    SMALL_RAINBOW,
    TINY_ATARI,
    fingerprint,
    open_pool,
    results,
    run_python,
    task_bindings,
)
from tests.test_pool import Scripted

BINDINGS = [
    *TINY_ATARI,
    "Runner.num_iterations = 4",
    "create_runner.schedule = 'continuous_train_and_eval'",
    "Runner.evaluation_steps = 50",
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "é 100% <b>#?"
    train(path, SMALL_RAINBOW, BINDINGS)
    return path


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def test_logs_agree_with_each_other(unbroken):
    metrics, episodes = results(unbroken)
    assert [row["iteration"] for row in metrics] == [0, 1, 2, 3]
    for row in metrics:
        assert 0 <= row["agent_steps"] - 500 * (row["iteration"] + 1) < 8
        assert row["frames"] == 4 * row["agent_steps"] and row["train_loss"] > 0
        for phase in ("train", "eval"):
            own = [e for e in episodes if (e["phase"], e["iteration"]) == (phase, row["iteration"])]
            mean = pytest.approx(np.mean([e["return"] for e in own])) if own else None
            assert (row[f"{phase}_episodes"], row[f"{phase}_average_return"]) == (len(own), mean)
    assert metrics[0]["train_average_return"] is None
    events = b"".join(path.read_bytes() for path in (unbroken / "tensorboard").iterdir())
    assert b"Train/AverageReturns" in events and b"Eval/AverageReturns" in events


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_change_no_result(unbroken, workers, tmp_path):
    train(tmp_path, SMALL_RAINBOW, [*BINDINGS, f"Runner.num_workers = {workers}"])
    assert results(tmp_path) == results(unbroken)


def test_another_seed_is_another_run(unbroken, tmp_path):
    train(tmp_path, SMALL_RAINBOW, [*BINDINGS, "Runner.seed = 1", "Runner.num_iterations = 1"])
    assert results(tmp_path)[0][0]["train_loss"] != results(unbroken)[0][0]["train_loss"]


def test_evaluation_changes_nothing_in_training(unbroken, tmp_path):
    table = train(tmp_path, SMALL_RAINBOW, [*BINDINGS, "Runner.evaluation_steps = 0"])
    assert table["train_loss"].tolist() == [row["train_loss"] for row in results(unbroken)[0]]


def test_a_run_that_is_stopped_moved_and_extended_equals_an_unbroken_one(
    unbroken, tmp_path, monkeypatch
):
    observe = ReplayAgent.observe

    def observe_and_signal(agent, step, rewards):
        before = agent.steps
        observe(agent, step, rewards)
        if before < 1250 <= agent.steps:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(ReplayAgent, "observe", observe_and_signal)
    train(tmp_path / "first", SMALL_RAINBOW, [*BINDINGS, "Runner.num_iterations = 1"])
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(KeyboardInterrupt):
        train(moved, SMALL_RAINBOW, BINDINGS)
    assert len(results(moved)[0]) == 2
    train(moved)
    assert results(moved) == results(unbroken)


def test_a_run_resumes_exactly_with_the_optimiser_and_the_cache_that_users_get(tmp_path):
    """Most quick tests compile without XLA's optimisations, and share one cache."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    variables |= {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    script = "import dopamine_memento as dm\n"
    for name, budget in (("whole", None), ("pieces", 500), ("pieces", None)):
        script += f"dm.train({name!r}, [], {task_bindings('Chain', Runner__step_budget=budget)})\n"
    finished = run_python("-c", script, cwd=tmp_path, env=variables)
    assert finished.returncode == 0, finished.stderr
    assert results(tmp_path / "pieces") == results(tmp_path / "whole")
    assert any(tmp_path.rglob("dopamine_memento/*/*-cache"))


def test_replay_is_saved_incrementally(unbroken):
    segments = sorted(path.stem for path in (unbroken / "checkpoints/experience").iterdir())
    edges = [tuple(map(int, name.split("-")[:2])) for name in segments]
    assert len(edges) == 3 and edges[0][0] > 0  # The oldest has left the ring, and is gone.
    assert [stop for _, stop in edges[:-1]] == [start for start, _ in edges[1:]]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["iteration-000004*/weights/**/*", "experience/*"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(unbroken, copy, pattern, capsys):
    files = [path for path in (copy / "checkpoints").glob(pattern) if path.is_file()]
    flip_a_byte(max(files, key=lambda f: f.name if f.suffix == ".zst" else f.stat().st_size))
    train(copy)
    assert "Falling back" in capsys.readouterr().err
    assert results(copy) == results(unbroken)


@pytest.mark.parametrize("folder", ["checkpoints", "checkpoints/experience"])
def test_a_run_never_starts_over(copy, folder):
    shutil.rmtree(copy / folder)
    before = fingerprint(copy)
    with pytest.raises(UserError, match="missing"):
        train(copy, [], ["Runner.num_iterations = 5"])
    assert fingerprint(copy) == before


def test_another_configuration_is_refused_with_the_difference(copy):
    before = fingerprint(copy)
    with pytest.raises(UserError, match=r"JaxRainbowAgent.gamma was 0.99 and is now 0.5"):
        train(copy, SMALL_RAINBOW, [*BINDINGS, "JaxRainbowAgent.gamma = 0.5"])
    with locked(copy), pytest.raises(UserError, match="Another process"):
        train(copy)
    assert fingerprint(copy) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "manifest.json"])
def test_someone_elses_files_are_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"format_version": 1}')
    before = fingerprint(tmp_path)
    with pytest.raises(UserError, match=name):
        train(tmp_path, [], task_bindings("Chain"))
    assert fingerprint(tmp_path) == before


def test_divergence_stops_the_run(tmp_path):
    with pytest.raises(UserError, match="diverged"):
        train(tmp_path, [], task_bindings("Chain", create_optimizer__learning_rate=1e30))


def test_budgets_end_a_run_and_survive_a_resume(tmp_path):
    table = train(tmp_path / "steps", [], task_bindings("Chain", Runner__step_budget=555))
    assert 555 - 8 < table["agent_steps"].iloc[-1] <= 555
    assert table["ended_by"].iloc[-1] == "step_budget"
    assert train(tmp_path / "steps").equals(table)
    table = train(tmp_path / "time", [], task_bindings("Chain", Runner__time_budget_seconds=1e-9))
    assert table["ended_by"].tolist() == ["time_budget"]
    assert train(tmp_path / "time").equals(table)


def test_evaluation_finishes_every_episode_that_it_starts():
    class Lottery(Scripted):
        def reset(self, *, seed=None, options=None):
            self.rewards = [1] * (1 if seed % 2 else 30)
            return super().reset()

    with open_pool(Lottery([]), num_lanes=50) as envs:
        episodes = play_episodes(envs, lambda seed: lambda step: np.zeros(50, int), [0], [], 200)
    assert len(episodes) == 200
    assert np.mean([episode.length == 30 for episode in episodes]) == pytest.approx(0.5, abs=0.1)


def test_evaluate_scores_and_records_without_touching_the_run(unbroken, tmp_path):
    before = fingerprint(unbroken)
    table = evaluate(unbroken, num_episodes=1, video=tmp_path / "a b.mp4")
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "a b.mp4")[0] == table["length"][0] + 1
    launched = evaluate(unbroken, num_episodes=3, snapshot=unbroken / "best_plateau.npz")
    assert len(launched) == 3 and (launched["return"] >= launched["start_score"]).all()
    assert (launched["start_score"] > 0).all() and table["start_score"][0] == 0
    with pytest.raises(UserError, match="not on Pong"):
        evaluate(unbroken, ["create_atari_environment.game_name = 'Pong'"])
    assert fingerprint(unbroken) == before


def test_a_runs_score_is_the_mean_of_its_last_tenth():
    def score(returns):
        return final_score([{"train_average_return": value} for value in returns])

    assert score(range(30)) == 28 and score([1, 2]) == 2
    assert score([*range(18), 5, None]) == 5
    assert score([1, None]) is None and score([]) is None


def test_a_stub_is_no_score_and_a_lifted_budget_trains_to_the_end(tmp_path):
    table = train(tmp_path, [], task_bindings("ConflictingCorridor", Runner__step_budget=420))
    assert final_score(results(tmp_path)[0]) == table["train_average_return"][0]
    assert train(tmp_path, [], ["Runner.step_budget = None"])["agent_steps"].iloc[-1] >= 800
    before = fingerprint(tmp_path)
    train(tmp_path, [], ["Runner.num_iterations = 1"])
    assert fingerprint(tmp_path) == before


def test_evaluate_refuses_a_binding_that_only_training_reads(unbroken):
    with pytest.raises(UserError, match=r"epsilon_train cannot be changed.*epsilon_eval"):
        evaluate(unbroken, ["JaxRainbowAgent.epsilon_train = 0.5"])


USERS_MODULE = """
import gin, gymnasium, numpy as np

@gin.configurable
def bonus(size=0.0):
    return size

@gin.configurable
class Pay(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, reward=1.0):
        self.reward = reward
    def reset(self, *, seed=None, options=None):
        self.bonus = bonus()
        return 0, {}
    def step(self, action):
        return 0, self.reward + self.bonus, True, False, {}

gymnasium.register("Pay-v0", Pay)
"""


@pytest.mark.parametrize("in_notebook", [False, True])
def test_workers_get_the_bindings_of_a_users_environment(in_notebook, tmp_path):
    (tmp_path / "mine.py").write_text(USERS_MODULE)
    overrides = {"Pay__reward": 5, "bonus__size": 0.5, "Runner__num_workers": 1}
    bindings = task_bindings(
        "create_gym_environment", create_gym_environment__environment_name="Pay-v0", **overrides
    )
    script = USERS_MODULE if in_notebook else "import mine\n"
    script += f"import dopamine_memento; dopamine_memento.train('run', [], {bindings})"
    finished = run_python("-c", script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert {episode["return"] for episode in results(tmp_path / "run")[1]} == {5.5}
