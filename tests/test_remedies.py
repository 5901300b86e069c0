"""Forks, and the remedies as overrides of plain training."""

import shutil
import signal
from types import SimpleNamespace

import gin
import jax
import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento.config.configuration import Config
from dopamine_memento.messages import UserError
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.remedies.late_game import choose_handover
from dopamine_memento.store.log_reading import read_rows
from dopamine_memento.store.weights import by_name
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.stored_run import StoredRun
from tests import stalls
from tests.helpers import fingerprint, policy_bindings, results, task_bindings

pytestmark = pytest.mark.xdist_group("remedies")

QUIZ = ["import tests.stalls", *task_bindings("Quiz"), "MLPTorso.hidden_units = (8, 8)"]
ALL = ["calm", "explore", "refresh", "practice", "split", "average"]


def on(*names):
    return [f"Remedies.{name} = True" for name in names]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    dm.train(path := tmp_path_factory.mktemp("parent"), [], QUIZ)
    return path


def fork(path, parent, *bindings):
    return dm.train(path, [], [f"Fork.parent_dir = '{parent}'", *bindings])


def arrays(path, prefix="agent.params."):
    stored = StoredRun(path).checkpoints.read_newest(lambda saved: saved.arrays())
    return {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}


def segments(path):
    return {file.stat().st_ino for file in path.glob("checkpoints/experience/*")}


def test_a_fork_goes_on_from_its_parent_which_it_only_reads(tmp_path, parent):
    before = fingerprint(parent)
    metrics = fork(tmp_path / "a", parent, "Runner.seed = 1")
    fork(tmp_path / "same", parent, "Runner.seed = 1")
    fork(tmp_path / "other", parent, "Runner.seed = 2")
    assert fingerprint(parent) == before
    assert results(tmp_path / "a") == results(tmp_path / "same") != results(tmp_path / "other")
    last, run = results(parent)[0][-1], StoredRun(tmp_path / "a")
    assert run.steps_before == last["agent_steps"]
    steps = last["agent_steps"] + metrics["agent_steps"].iloc[-1]
    assert steps - 8 <= 200 + 4 * metrics["updates"].iloc[-1] + 8 <= steps + 8
    assert metrics["train_epsilon"].iloc[0] < last["train_epsilon"]
    assert segments(parent) < segments(tmp_path / "a")


def test_a_fork_outlives_its_parent(tmp_path, parent):
    copy = shutil.copytree(parent, tmp_path / "parent")
    fork(tmp_path / "whole", copy)
    fork(tmp_path / "halves", copy, "Runner.num_iterations = 1")
    shutil.rmtree(copy)
    dm.train(tmp_path / "halves", [], ["Runner.num_iterations = 2"])
    assert results(tmp_path / "halves") == results(tmp_path / "whole")


def restored(path):
    with StoredRun(path).restored() as (setup, checkpoint):
        setup.agent.allocate()
        checkpoint.fill(setup.agent.experience)
        setup.agent.set_state(checkpoint.state("agent"))
    return setup.agent


@pytest.mark.parametrize(
    "change", ["ReplayBuffer.max_capacity = 9000", "JaxDQNAgent.replay_scheme = 'prioritized'"]
)
def test_a_fork_with_another_replay_holds_its_parents_transitions(tmp_path, parent, change):
    metrics = fork(tmp_path, parent, change, "JaxDQNAgent.update_period = 2")
    theirs, ours = restored(parent), restored(tmp_path)
    ids = theirs.replay.transition_ids()
    assert np.array_equal(ours.replay.transition_ids()[: len(ids)], ids)
    batches = (agent.experience.transitions(ids, 1, 0.9) for agent in (theirs, ours))
    jax.tree.map(np.testing.assert_array_equal, *batches)
    # The parent's steps earn nothing at the new rate.
    assert np.diff(metrics["updates"]).item() == pytest.approx(200, abs=8)
    assert metrics["updates"].iloc[0] - (theirs.steps - 200) // 2 == pytest.approx(200, abs=8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("Runner.num_envs = 4", "cannot change Runner.num_envs"),
        ("MLPTorso.hidden_units = (9, 8)", "another network shape"),
        ("Quiz.questions = 3", "cannot change the game"),
        ("Remedies.calm_scale = 0.5", "Remedies.calm is off"),
        ("Fork.parent_dir = 'nowhere'", "Fork.parent_dir: nowhere does not exist"),
        ("Remedies.calm = True\nRemedies.start_step = 9000", "the run ends at step"),
    ],
)
def test_a_fork_that_cannot_work_is_refused_before_it_writes(tmp_path, parent, change, message):
    with pytest.raises(UserError, match=message):
        fork(tmp_path / "fork", parent, change)
    assert not (tmp_path / "fork").exists()


def test_calm_is_a_fifth_of_the_learning_rate(tmp_path, parent):
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 64"]
    fork(tmp_path / "calm", parent, *short, *on("calm"))
    fork(tmp_path / "twin", parent, *short, "create_optimizer.learning_rate = 4e-4")
    calm, twin, start = (arrays(path) for path in (tmp_path / "calm", tmp_path / "twin", parent))
    for name in start:
        np.testing.assert_allclose(calm[name], twin[name], atol=1e-6)
    assert max(np.abs(calm[name] - start[name]).max() for name in start) > 1e-3


def test_explore_starts_epsilon_again_halfway_through_a_plain_run(tmp_path):
    lengths = ["Runner.num_iterations = 8", "Runner.training_steps = 200"]
    settings = ["JaxDQNAgent.epsilon_decay_period = 1", "Remedies.exploration_steps = 400"]
    metrics = dm.train(tmp_path, [], [*QUIZ, *lengths, *settings, *on("explore")])
    expected = [0.01, 0.01, 1, 0.505, 0.01, 0.01, 0.01]
    assert metrics["train_epsilon"][1:].tolist() == pytest.approx(expected, abs=0.03)


def test_explore_raises_the_entropy_weight_of_a_policy_gradient(tmp_path):
    bindings = [*policy_bindings("Chain", Runner__num_iterations=4), *on("explore")]
    weights = dm.train(tmp_path, [], bindings)["train_entropy_weight"]
    assert weights[[0, 1, 3]].tolist() == pytest.approx([0.01] * 3)
    assert 0.05 < weights[2] < 0.31


@pytest.mark.parametrize(
    "agent",
    [
        task_bindings("Chain", "JaxRainbowAgent", JaxRainbowAgent__dueling=True),
        policy_bindings("Chain", "ppg", PPOAgent__lstm_units=4),
        [
            *task_bindings("Chain")[:7],
            "create_agent.agent_name = 'sac'",
            "SACAgent.network = @MLPTorso",
        ],
    ],
    ids=["rainbow", "recurrent ppg", "sac"],
)
def test_a_new_head_and_a_split_leave_the_outputs_as_they_were(agent):
    with Config().extend([], agent).active():
        plain = Setup().agent
    with Config().extend([], [*agent, *on("refresh", "split")]).active():
        wrapped = Setup().agent
    weights = wrapped.model.begin(wrapped.weights, np.float32(1))
    frames = np.random.default_rng(0).random((2, plain.stack_size, 4), np.float32)
    inputs = Inputs(
        frames, np.arange(2.0), np.zeros(2, int), np.ones(2, bool), plain.blank_memory(2)
    )
    ours = wrapped.act(weights.params, inputs)
    for name, theirs in plain.act({"params": weights.params["params"]}, inputs).items():
        np.testing.assert_allclose(ours[name], theirs, atol=1e-5)


def test_after_a_refresh_only_the_encoder_and_the_new_head_learn(tmp_path, parent):
    fork(tmp_path, parent, *on("refresh"))
    before, after = arrays(parent), arrays(tmp_path)
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"params.torso.Dense_0.kernel", "params.torso.Dense_0.bias"}
    new, start = (arrays(tmp_path, f"agent.params.{x}.") for x in ("injected", "injected_start"))
    assert new and all((new[name] != start[name]).any() for name in new)


@pytest.mark.parametrize(
    "optimizer", [[], ["JaxDQNAgent.optimizer = 'rmsprop'", "create_optimizer.centered = True"]]
)
def test_for_a_table_a_split_is_the_same_learner(tmp_path, optimizer):
    table = [
        x
        for x in [*stalls.COMMON, *stalls.NOTHING["table"]]
        if x[:4] not in ("Diag", "Reso", "Reme")
    ]
    table += [*optimizer, "Runner.training_steps = 1000"]
    dm.train(tmp_path / "parent", [], table)
    fork(tmp_path / "practice", tmp_path / "parent", *on("practice"))
    fork(tmp_path / "split", tmp_path / "parent", *on("practice", "split"), "Remedies.handover = 1")
    [name] = [name for name in arrays(tmp_path / "parent") if name.endswith("kernel")]
    before, shared, split = (arrays(tmp_path / x) for x in ("parent", "practice", "split"))
    late = slice(len(before[name]) // 2, None)
    assert np.abs(shared[name] - before[name])[late].max() > 0.01
    np.testing.assert_allclose(split[f"late.{name}"][late], shared[name][late], atol=1e-5)


def test_a_new_head_takes_no_longer_steps_than_the_old_one_would(tmp_path, parent):
    short, name = ["Runner.num_iterations = 1", "Runner.training_steps = 48"], "params.head.kernel"
    fork(tmp_path / "old", parent, *short)
    fork(path := tmp_path / "new", parent, *short, *on("refresh"))
    old = arrays(tmp_path / "old")[name] - arrays(parent)[name]
    new = arrays(path)[f"injected.{name}"] - arrays(path)[f"injected_start.{name}"]
    assert 0 < np.median(np.abs(new)) < 2 * np.median(np.abs(old))


def test_half_of_the_lanes_practise_late_states_and_count_in_no_score(tmp_path, parent):
    metrics = fork(tmp_path, parent, *on("practice"), "Remedies.late_steps = 2")
    episodes = [e for e in read_rows(tmp_path / "episodes.jsonl") if e["iteration"] == 1]
    whole = [e for e in episodes if e["length"] == 10]
    late = [e for e in episodes if e["length"] < 10]
    assert {e["length"] for e in late} == {4}
    assert sum(e["length"] + 1 for e in late) / sum(
        e["length"] + 1 for e in episodes
    ) == pytest.approx(0.5, abs=0.1)
    assert metrics["train_average_return"][1] == pytest.approx(
        np.mean([e["return"] for e in whole])
    )


def test_the_average_is_what_a_run_is_loaded_with_and_changes_no_training(tmp_path, parent):
    fork(tmp_path / "plain", parent)
    fork(path := tmp_path / "averaged", parent, *on("average"))
    assert results(path) == results(tmp_path / "plain")
    last, average, first = arrays(path), arrays(path, "average."), arrays(parent)
    for bindings, expected in (([], average), (["Remedies.average = False"], last)):
        loaded = by_name(dm.load_policy(path, gin_bindings=bindings).stages[0].params)
        jax.tree.map(np.testing.assert_array_equal, loaded, expected)

    def distance(these, those):
        return sum(np.sum((these[name] - those[name]) ** 2) for name in these)

    assert 0 < distance(average, last) < distance(average, first)


@gin.configurable(module="remedies")
class Stopper(Hook):
    at = ()

    def after_round(self, run, episodes):
        if Stopper.at and run.steps >= Stopper.at[0]:
            Stopper.at = Stopper.at[1:]
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    "bindings",
    [QUIZ, pytest.param([QUIZ[0], *policy_bindings("Quiz")], marks=pytest.mark.slow)],
    ids=["dqn", "ppo"],
)
def test_a_stop_before_or_during_the_remedies_changes_nothing(tmp_path, bindings):
    bindings = [*bindings, *on(*ALL), f"import {__name__}", "Runner.hooks = [@remedies.Stopper]"]
    dm.train(tmp_path / "whole", [], bindings)
    Stopper.at = (250, 600)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            dm.train(tmp_path / "stopped", [], bindings)
    dm.train(tmp_path / "stopped", [], bindings)
    assert results(tmp_path / "stopped") == results(tmp_path / "whole")
    jax.tree.map(
        np.testing.assert_array_equal, *(arrays(tmp_path / x, "") for x in ("whole", "stopped"))
    )
    assert arrays(tmp_path / "whole")["handover"] < 10


def test_a_budget_does_not_move_the_start_of_a_remedy(tmp_path):
    dm.train(tmp_path / "whole", [], [*QUIZ, *on("calm")])
    dm.train(tmp_path / "lifted", [], [*QUIZ, *on("calm"), "Runner.step_budget = 600"])
    dm.train(tmp_path / "lifted", [], ["Runner.step_budget = None"])
    assert results(tmp_path / "lifted") == results(tmp_path / "whole")


def test_the_handover_is_near_the_plateaus_and_leaves_each_copy_some_steps():
    def plateaus(*contexts):
        return [SimpleNamespace(context=context) for context in contexts]

    contexts = np.repeat([0, 1, 2, 3], [50, 30, 18, 2])
    assert choose_handover(contexts, plateaus(0, 1, 2)) == 1
    assert choose_handover(contexts, plateaus(3)) == 2
    assert choose_handover(contexts, plateaus(0)) == 1
    assert choose_handover(np.repeat([0, 1], [98, 2]), plateaus(1)) is None
