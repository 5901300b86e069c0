"""A run's score rests on all of its episodes, and on whole iterations."""

import gc
import shutil
import tracemalloc

import gin
import gymnasium
import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento.envs.tasks import Chain
from dopamine_memento.reports.results import Run
from tests.helpers import ROOT, policy_bindings, results, task_bindings


@gin.configurable
class ShortOrLong(gymnasium.Env):
    """Pays 1 a step, for a few steps or for 200."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, long_share=0.5, short=4):
        self._long_share, self._short = long_share, short

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left = 200 if self.np_random.random() < self._long_share else self._short
        return 0, {}

    def step(self, action):
        self._left -= 1
        return 0, 1.0, not self._left, False, {}


@pytest.mark.parametrize("long_share", [pytest.param(0.5, marks=pytest.mark.slow), 0.02, 0.0])
def test_no_score_rests_on_the_short_episodes_alone(long_share, tmp_path):
    bindings = task_bindings(
        "ShortOrLong",
        ShortOrLong__long_share=long_share,
        Runner__num_envs=64,
        Runner__num_iterations=1,
        Runner__training_steps=64 * 150,
        Runner__max_steps_per_episode=200,
        JaxDQNAgent__min_replay_history=10**6,
    )
    assert dm.train(tmp_path, [], bindings)["train_episodes"][0] > 30
    assert Run(tmp_path).score == (None if long_share else 4)
    if long_share == 0.5:
        later = dm.train(tmp_path, [], ["Runner.num_iterations = 8"])["train_average_return"][3:]
        assert later.median() == pytest.approx(102, rel=0.2)


def test_nor_does_a_later_iteration_that_only_short_episodes_end_in(tmp_path):
    overrides = {"Runner__num_envs": 32, "Runner__training_steps": 32 * 103}
    overrides |= {"Runner__num_iterations": 7, "Runner__max_steps_per_episode": 200}
    overrides["ShortOrLong__short"] = 2
    bindings = task_bindings("ShortOrLong", JaxDQNAgent__min_replay_history=10**6, **overrides)
    table = dm.train(tmp_path, [], bindings)
    only_short = table[1:].query("train_max_return == 2")
    assert len(only_short) and only_short["train_average_return"].isna().all()
    assert table["train_average_return"].notna().sum() >= 3


@pytest.mark.parametrize("bindings_of", [task_bindings, policy_bindings])
@pytest.mark.parametrize("budget", [790, 805, 1190])
def test_a_lifted_budget_gives_the_unbroken_run(bindings_of, budget, tmp_path):
    bindings = bindings_of("ConflictingCorridor", Runner__num_iterations=3)
    dm.train(tmp_path / "unbroken", [], bindings)
    cut = dm.train(tmp_path / "cut", [], [*bindings, f"Runner.step_budget = {budget}"])
    assert cut["ended_by"].iloc[-1] == "step_budget" and Run(tmp_path / "cut").finished
    dm.train(tmp_path / "cut", [], ["Runner.step_budget = None"])
    assert results(tmp_path / "cut") == results(tmp_path / "unbroken")


def test_a_lifted_time_budget_gives_the_unbroken_run(tmp_path):
    dm.train(tmp_path / "unbroken", [], task_bindings("Chain"))
    dm.train(tmp_path / "cut", [], task_bindings("Chain", Runner__time_budget_seconds=1e-9))
    dm.train(tmp_path / "cut", [], ["Runner.time_budget_seconds = None"])
    assert results(tmp_path / "cut") == results(tmp_path / "unbroken")


def test_an_iteration_that_format_1_closed_early_goes_on(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/cut_short_in_format_1", tmp_path / "run")
    _, before = results(run)
    table = dm.train(run, [], ["Runner.step_budget = None"])
    _, after = results(run)
    assert table["iteration"].tolist() == [0, 1] and table["agent_steps"].iloc[-1] >= 800
    assert after[: len(before)] == before and table["train_episodes"].sum() == len(after)


@gin.configurable
def interrupt_when_learning(decay_period, step, warmup_steps, epsilon):
    if step > 300:
        raise KeyboardInterrupt
    return 1.0


def test_the_traceback_of_an_interrupted_run_does_not_keep_its_replay(tmp_path):
    bindings = task_bindings("Chain", Chain__length=1000, ReplayBuffer__max_capacity=100_000)
    bindings.append("JaxDQNAgent.epsilon_fn = @interrupt_when_learning")
    replay_bytes = 100_000 * Chain(1000).observation_space.sample().nbytes
    tracemalloc.start()
    try:
        with pytest.raises(KeyboardInterrupt) as kept:
            dm.train(tmp_path, [], bindings)
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept.tb and np.less([held, replay_bytes], [replay_bytes / 4, peak]).all()
