import json

import gin
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dopamine_memento import UserError, measure_interference, train
from dopamine_memento.agents.q_learning import CategoricalLoss
from dopamine_memento.interference import contexts
from dopamine_memento.interference.matrix import Examples, FrozenLoss, Rows
from dopamine_memento.interference.measure import gather
from dopamine_memento.interference.partition import divide, episode_numbers, partition
from dopamine_memento.interference.settings import Interference
from dopamine_memento.launchers import main
from dopamine_memento.reports.findings import interference_verdict
from dopamine_memento.store.log_reading import read_rows
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import command_line, fingerprint, started, task_bindings

QUICK = ["Interference.num_updates = 200", "Interference.trace_points = 2"]


@gin.configurable
class TwoHalves(gymnasium.Env):
    """Ten steps that show a random sign and pay half of it; the second five, times `second`."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, second=1):
        self.second = second

    def show(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.array([self.sign], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        reward = 0.5 * self.sign * (1 if self.time < 5 else self.second)
        self.time += 1
        return self.show(), reward, self.time == 10, False, {}


@gin.configurable
def half(situations):
    return situations.score_events >= 5


def untrained_run(path, second, agent="JaxDQNAgent"):
    """Random play, with a discount of zero: the targets are the rewards."""
    overrides = {f"{agent}__gamma": 0, f"{agent}__min_replay_history": 10**6}
    bindings = task_bindings(
        "TwoHalves", agent, TwoHalves__second=second, Runner__training_steps=1500, **overrides
    )
    train(path, [], bindings)
    return path


@pytest.fixture(scope="module")
def conflicting(tmp_path_factory):
    return untrained_run(tmp_path_factory.mktemp("conflicting"), -1)


@pytest.mark.parametrize("agent", ["JaxDQNAgent", "JaxRainbowAgent"])
def test_shared_targets_generalise(agent, tmp_path):
    run = untrained_run(tmp_path, 1, agent)
    measured = measure_interference(run, [], [*QUICK, "Interference.context_fn = @half"])
    assert measured["contexts"] == ["0", "1"] and not measured["merged"]
    assert (np.array(measured["relative_change"]) < -0.5).all()
    assert (np.array(measured["relative_change_on_training_data"]) < -0.5).all()
    assert measured["gradient_cosines"][0][1] > 0.3


def test_conflicting_targets_interfere_and_measuring_changes_nothing(conflicting):
    before = fingerprint(conflicting)
    measured = measure_interference(conflicting, [], [*QUICK, "Interference.context_fn = @half"])
    matrix = np.array(measured["relative_change"])
    assert (np.diag(matrix) < -0.9).all() and (matrix[[0, 1], [1, 0]] > 0.5).all()
    # Fitting one half perfectly misses the other's reward by 1: a squared error of 1.
    assert measured["loss_before"][1] * (1 + matrix[0, 1]) == pytest.approx(1, abs=0.03)
    assert np.mean(measured["transfer"]["forward"]) == pytest.approx(matrix[0, 1])
    assert np.mean(measured["transfer"]["backward"]) == pytest.approx(matrix[1, 0])
    np.testing.assert_allclose(measured["relative_to_control"], matrix - measured["control"])
    np.testing.assert_allclose(np.array(measured["traces"])[..., -1], matrix)
    assert measured["trace_updates"] == [0, 100, 200] and len(measured["repeats"]) == 3
    after = fingerprint(conflicting)
    assert json.loads((conflicting / "interference.json").read_text())["contexts"] == ["0", "1"]
    assert {**after, "interference.json": None} == {**before, "interference.json": None}


def test_a_row_does_not_depend_on_the_order_of_rows(conflicting):
    run, settings = StoredRun(conflicting), Interference(half, num_updates=30, trace_points=1)
    with run.restored() as (setup, checkpoint):
        problem = gather(run, setup, checkpoint, Interference())
    split = divide(problem, settings, np.random.default_rng(0))

    def rows(order):
        parts = FrozenLoss(setup.agent), Examples(setup.agent, problem), split.contexts, settings
        trained = Rows(*parts, [0, 30], np.random.default_rng(0))
        return {
            row: trained.train_on(split.contexts[row].training, np.random.default_rng(row)).trace
            for row in order
        }

    np.testing.assert_equal(rows([0, 1]), rows([1, 0]))
    episodes = episode_numbers(problem.ring, problem.ids)
    assert np.bincount(episodes).max() == np.median(np.bincount(episodes)) == 10
    held_out = np.concatenate([context.held_out for context in split.contexts])
    training = np.concatenate([context.training for context in split.contexts])
    assert not set(episodes[held_out]) & set(episodes[training])


def test_small_contexts_are_gaps_or_are_merged(conflicting, capsys):
    fewer = [
        *QUICK,
        "Interference.num_repeats = 1",
        "Interference.min_transitions = 100",
        "Interference.min_probes = 20",
    ]
    bindings = [*fewer, "Interference.merge_contexts = False"]
    main.run(command_line("interference", conflicting, [], bindings))
    unmerged = json.loads((conflicting / "interference.json").read_text())
    labels, matrix = unmerged["contexts"], unmerged["relative_change"]
    assert np.diff(np.array(labels, float)).tolist() == [0.5] * 7  # The lowest scores, one by one.
    assert matrix[0] == [None] * 8 and matrix[7][0] is None and matrix[7][7] is not None
    assert unmerged["values_left_out"] > 5
    assert f"Too few transitions, or no loss, to measure: {labels[0]}, " in capsys.readouterr().out
    merged = measure_interference(conflicting, [], fewer)
    assert merged["merged"] and np.isfinite(np.array(merged["relative_change"], float)).all()


def test_a_binding_that_would_change_the_run_is_refused(conflicting):
    with pytest.raises(UserError, match="another configuration"):
        measure_interference(conflicting, [], ["ReplayBuffer.max_capacity = 100"])
    with pytest.raises(UserError, match="no effect"):
        measure_interference(conflicting, [], ["score_bins.width = 5"])


@given(st.integers(0, 50), st.sampled_from([1, 3, 30, 5000]), st.floats(0.3, 6))
def test_merging_keeps_every_transition_and_gives_ordered_contexts(seed, scale, skew):
    rng = np.random.default_rng(seed)
    values, episodes = np.floor(scale * rng.random(6000) ** skew), np.arange(6000) // 60
    split = partition(values, episodes, Interference(), rng)
    members = [np.append(context.training, context.held_out) for context in split.contexts]
    assert sorted(np.concatenate(members)) == list(range(6000)) and len(members) <= 8
    ends = [end for context in split.contexts for end in (context.low, context.high)]
    assert ends == sorted(ends) and all(np.array(ends[1:-1:2]) < ends[2::2])
    if split.merged and len(members) > 2:
        assert all(context.measurable for context in split.contexts)


def test_a_rare_score_gets_episodes_on_both_sides():
    episodes = np.arange(30_000) // 600
    split = partition(100.0 * (episodes < 2), episodes, Interference(), np.random.default_rng(0))
    assert [(c.label, c.measurable) for c in split.contexts] == [("0", True), ("100", True)]


def test_context_functions():
    situations = contexts.Situations(np.array([-1, 0, 0, 7, 12, 30.0]), np.arange(6))
    assert contexts.score_bins(situations, 10).tolist() == [-10, 0, 0, 0, 10, 30]
    assert contexts.score_quantiles(situations, 2).tolist() == [-1, -1, -1, 7, 7, 7]


def test_the_categorical_measure_is_the_kl():
    loss, target = CategoricalLoss(3, 0, 1), jnp.array([0, 0.25, 0.75])
    excess = loss(jnp.zeros(3), target) - loss.floor(target)
    assert excess == pytest.approx(0.25 * np.log(0.75) + 0.75 * np.log(2.25))


def test_the_targets_age():
    periods = {"min_replay_history": 20_000, "update_period": 4, "target_update_period": 8_000}
    overrides = {f"JaxDQNAgent__{name}": value for name, value in periods.items()}
    agent, _ = started(task_bindings("Chain", JaxDQNAgent__block_updates=16, **overrides))
    assert [agent.target_age(updates) for updates in (0, 992, 1008, 1024)] == [0, 992, 0, 16]


def test_sampling_dynamics_count_every_sample(tmp_path):
    bindings = task_bindings("ConflictingCorridor", "JaxRainbowAgent")
    table = train(tmp_path, [], bindings)
    rows = read_rows(tmp_path / "sampling.jsonl")
    sampled = [sum(count for _, count in row["sampled"]) for row in rows]
    assert np.cumsum(sampled).tolist() == (32 * table["updates"]).tolist()
    stored = dict(rows[-1]["stored"])
    assert sum(stored.values()) == table["agent_steps"].iloc[-1]
    # A transition belongs to the score before its reward: each episode has one at 0.
    assert 0 <= stored[0] - table["train_episodes"].sum() <= 8


@pytest.mark.parametrize(
    ("own", "others", "verdict"),
    [
        ([-0.5, -0.4, -0.5], [0.2, 0.21, 0.2], "rose"),
        ([0.05, 0.06, 0.05], [0.3, 0.31, 0.3], "rose"),
        ([0.2, 0.22, 0.19], [0.2, 0.21, 0.2], "rose"),
        ([-0.5, -0.4, -0.5], [-0.2, -0.21, -0.2], "fell"),
        ([-0.5, -0.4], [0.5, 0.62], "rose"),
        ([-0.5], [3.0], "rose"),
        ([-0.5], None, "too few contexts"),
    ],
)
def test_verdicts(own, others, verdict):
    assert interference_verdict({"transfer": {"diagonal": own, "off_diagonal": others}}) == verdict
