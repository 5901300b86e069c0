"""What speed rests on. The timings themselves belong to `benchmark`."""

import logging

import gin
import jax
import numpy as np
import pytest

from dopamine_memento import UserError, benchmark, devices, load_baselines, train
from dopamine_memento.config.configuration import Config
from dopamine_memento.envs.tasks import ConflictingCorridor
from dopamine_memento.rewards.transforms import RewardTransform
from dopamine_memento.training.evaluation import play_rounds
from dopamine_memento.training.hooks import Hook
from dopamine_memento.workflows.benchmark import suite
from dopamine_memento.workflows.benchmark.timing import Part
from tests.benchmark_parts import half_done, stuck
from tests.helpers import (
    SMALL_RAINBOW,
    TINY_ATARI,
    open_pool,
    policy_bindings,
    results,
    started,
    task_bindings,
)

EVALUATED = ["create_runner.schedule = 'continuous_train_and_eval'", "Runner.evaluation_steps = 30"]


@gin.configurable
class LogsItsEnds(Hook):
    def after_iteration(self, run, metrics):
        logging.getLogger(__name__).warning("An iteration ended")


@pytest.mark.parametrize(
    ("files", "bindings"),
    [
        (SMALL_RAINBOW, TINY_ATARI),
        ([], task_bindings("ConflictingCorridor", ReplayBuffer__frames_on_device=True)),
        ([], policy_bindings("ConflictingCorridor", "ppg", Runner__training_steps=600)),
    ],
    ids=["rainbow", "dqn with a mirror", "ppg"],
)
def test_nothing_is_traced_after_the_first_iteration(files, bindings, tmp_path, caplog):
    watched = ["Runner.num_iterations = 4", "Runner.hooks = [@LogsItsEnds]"]
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        train(tmp_path, files, [*bindings, *EVALUATED, *watched])
    traces = [part.count("Finished tracing") for part in caplog.text.split("An iteration ended")]
    assert traces[0] > 0 and traces[1:] == [0, 0, 0, 0]


def test_a_profile_is_recorded_and_changes_no_result(tmp_path):
    train(tmp_path / "plain", [], task_bindings("Chain"))
    train(tmp_path / "profiled", [], task_bindings("Chain", Runner__profile_steps=300))
    assert results(tmp_path / "profiled") == results(tmp_path / "plain")
    assert len(list((tmp_path / "profiled/tensorboard").rglob("*.xplane.pb"))) == 1


@pytest.mark.parametrize(("name", "agent"), [("dqn", "JaxDQNAgent"), ("c51", "JaxRainbowAgent")])
def test_the_fast_override_learns_as_many_samples_a_frame(name, agent):
    config = Config().extend([f"atari/{name}.gin", "atari/fast.gin"])
    assert config.get("ReplayBuffer.batch_size") == 8 * config.get(f"{agent}.update_period") > 32


@pytest.mark.slow
def test_benchmark_gives_each_row_with_its_limit():
    (row,) = benchmark(["emulator"], ["pong"], seconds=1).itertuples()
    assert (row.name, row.limited_by) == ("Emulator alone, Pong", "AtariVectorEnv")
    assert row.ratio == row.value / row.limit > 0
    with pytest.raises(UserError, match="no group 'emulater'"):
        benchmark(["emulater"])


def test_every_baseline_says_how_it_was_made():
    table = load_baselines()
    assert table[["command", "commit", "hardware", "wall_seconds"]].notna().all(axis=None)
    assert table.groupby("run")["frames"].is_monotonic_increasing.all()


def test_a_failing_part_loses_no_other_figure(monkeypatch, capsys):
    parts = [Part(half_done, (ending,)) for ending in ("error", "kill", "success")]
    first = [Part(stuck, allowance_seconds=0.5), Part(stuck, needs="not_installed")]
    monkeypatch.setitem(suite.GROUPS, "faulty", [*first, *parts])
    table = benchmark(["faulty"]).set_index("name")
    assert table["ratio"].dropna().to_dict() == {
        f"Before {ending}": 3 for ending in ("error", "kill", "success")
    }
    late, error, kill = table["error"][table["value"].isna()]
    assert "ran out of time" in late and "SIGKILL" in kill
    assert error == "RuntimeError: RESOURCE_EXHAUSTED: no room"
    said = capsys.readouterr().err
    assert said.index("Before error: 6 steps/s") < said.index("Timing faulty: half_done kill")
    assert "FAILED" in said.splitlines()[-1]


def test_the_accelerator_group_is_allowed_under_eight_minutes():
    assert sum(part.allowance_seconds for part in suite.GROUPS["accelerator"]) < 8 * 60 - 10


def test_one_variable_forces_the_accelerators_path(monkeypatch):
    monkeypatch.setenv(devices.FORCE_VARIABLE, "1")
    agent, _ = started(task_bindings("Chain"))
    assert agent.experience.frames.mirror is not None and devices.on_accelerator()
    assert ("accelerator's path" in devices.describe_device()) != devices.has_accelerator()


@pytest.mark.parametrize("memory", [[], ["PPOAgent.lstm_units = 8"]], ids=["plain", "recurrent"])
def test_evaluation_leaves_out_idle_lanes_and_plays_the_same(memory, monkeypatch):
    agent, _ = started([*policy_bindings("ConflictingCorridor", "ppo"), *memory])
    outputs_for, sizes, played = agent.outputs_for, set(), []
    agent.outputs_for = lambda params, x: sizes.add(len(x.frames)) or outputs_for(params, x)
    for patience in (10**9, 0):
        monkeypatch.setattr("dopamine_memento.agents.agent._ROUNDS_WORTH_COMPILING", patience)
        with open_pool(ConflictingCorridor(), 16) as envs:
            rounds = play_rounds(envs, agent.policy, [0], [], lambda begun, _: begun < 200)
            played.append([step.previous_action.tolist() for step, _ in rounds])
    assert played[0] == played[1] and sizes == {16, 4, 1}


@gin.configurable
class KeepsFrames(RewardTransform):
    kept = []  # noqa: RUF012

    def __call__(self, rewards, before, after):
        self.kept.append((before.observation, after.observation, after.observation.copy()))
        return rewards


def test_frames_are_copied_for_a_transform_that_reads_them_and_no_result_depends_on_it(tmp_path):
    bindings = task_bindings("ConflictingCorridor", Runner__training_steps=300)
    bindings += ["JaxDQNAgent.acting_rounds = 4"]
    train(tmp_path / "borrowed", [], bindings)
    train(tmp_path / "copied", [], [*bindings, "Runner.reward_transforms = [@KeepsFrames]"])
    assert results(tmp_path / "borrowed") == results(tmp_path / "copied")
    before, after, as_it_was = map(np.array, zip(*KeepsFrames.kept, strict=True))
    assert (as_it_was[1:] != as_it_was[:-1]).any()
    np.testing.assert_array_equal(after, as_it_was)
    np.testing.assert_array_equal(before[1:], as_it_was[:-1])


def test_lanes_that_move_in_two_halves_learn_the_same(tmp_path, monkeypatch):
    changes = ["PPOAgent.lstm_units = 8", "PPOAgent.noise_scale = 0.5", "Runner.num_envs = 7"]
    changes += ["PPOAgent.minibatch_size = 32", "create_agent.stored_outputs = ['value']"]
    bindings = [*policy_bindings("Recall", Runner__training_steps=200), *changes]
    whole = train(tmp_path / "whole", [], bindings)
    monkeypatch.setattr("dopamine_memento.agents.rollout_agent._LANES_WORTH_HALVING", 7)
    halves = train(tmp_path / "halves", [], [*bindings, "Runner.num_workers = 2"])
    assert results(tmp_path / "halves")[1] == results(tmp_path / "whole")[1]
    assert list(halves["train_loss"]) == pytest.approx(list(whole["train_loss"]), rel=1e-3)
