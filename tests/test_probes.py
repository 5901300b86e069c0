"""Probes measure what they say, and change nothing in a run."""

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dopamine_memento as dm
from dopamine_memento.config.configuration import Config
from dopamine_memento.interference import network_probes, sources
from dopamine_memento.interference.matrix import Examples, FrozenLoss
from dopamine_memento.interference.network_probes import NetworkProbes
from dopamine_memento.interference.partition import partition
from dopamine_memento.reports.played_scores import other_contexts, score_changes
from dopamine_memento.rewards.transforms import RewardTransform
from dopamine_memento.store.checkpoints import Checkpoints
from dopamine_memento.store.log_reading import read_metrics
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.measuring import MatrixSettings
from dopamine_memento.workflows.sweep import sizing
from tests.helpers import policy_bindings, results, started, task_bindings
from tests.lock import table_on_lock
from tests.test_interference import TwoHalves, half  # noqa: F401 (gin names)

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

SMALL = ["Probes.period_iterations = 1", "Probes.min_transitions = 8", "Probes.min_probes = 4"]
SMALL += ["Probes.num_updates = 5", "Probes.num_states = 300"]


def test_dormant_units_are_judged_within_their_layer():
    # The means are 1 and 100, so the thresholds are 0.025 and 2.5.
    layers = [np.array([0, 0.02, 0.03, 3.95]), np.array([2.0, 198])]
    assert network_probes.dormant_share(layers) == 3 / 6
    assert network_probes.dormant_share([np.zeros(3)]) == 1


def test_feature_rank_counts_99_percent_of_the_singular_values():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(9, 4)))[0]
    for values, rank in (([90, 8, 1.5, 0.5], 3), ([995, 2, 2, 1], 1), ([1] * 4, 4), ([0] * 4, 0)):
        assert network_probes.feature_rank(rotation * values) == rank


def test_alignment_by_hand():
    gradients = jnp.array([[3.0, 0], [0, 0], [-1, 0], [2, 2]])
    assert network_probes.mean_cosine(gradients) == pytest.approx(-1 / 3, abs=1e-6)
    assert network_probes.mean_cosine(gradients[:2]) is None


@given(st.integers(0, 100), st.integers(2, 12))
def test_alignment_is_the_mean_over_pairs(seed, count):
    gradients = np.random.default_rng(seed).normal(0.3, 1, (count, 5)).astype(np.float32)
    units = gradients / np.linalg.norm(gradients, axis=1, keepdims=True)
    naive = (units @ units.T)[np.triu_indices(count, 1)].mean()
    assert network_probes.mean_cosine(gradients) == pytest.approx(naive, abs=1e-5)


def probe_by_hand(bindings, change):
    """An agent that has stored random play, with parameters that `change` has set."""
    agent, rounds = started([*bindings, "JaxDQNAgent.min_replay_history = 1000000"])
    for _ in range(60):
        next(rounds)
    params = jax.tree.map(np.array, agent.weights.params)
    change(params["params"])
    agent.weights = agent.weights._replace(params=jax.device_put(params))
    examples = Examples(agent, sources.from_replay(agent))
    return NetworkProbes(FrozenLoss(agent)).measure(examples, 300, np.random.default_rng(0))


def test_a_network_with_known_dead_units_and_rank():
    def change(params):
        first, second = params["torso"]["Dense_0"], params["torso"]["Dense_1"]
        first["kernel"][:] = np.eye(4, 6)  # Two of six units never fire.
        second["kernel"][:] = np.eye(6, 4) * [1, 1, 1, 0]  # Nor does one of four.

    still = ["MLPTorso.hidden_units = (6, 4)", "create_optimizer.learning_rate = 0"]
    measured = probe_by_hand([*task_bindings("Chain"), *still], change)
    assert (measured["dormant_share"], measured["feature_rank"], measured["churn"]) == (0.3, 3, 0)


@pytest.mark.parametrize(("lead", "churn"), [(1e-3, 1), (3, 0)])
def test_churn_is_the_share_of_greedy_actions_that_an_update_changes(lead, churn):
    """Both actions are worth 0 here. Adam's first step moves each bias by the rate, towards 0."""

    def change(params):
        params["torso"]["Dense_0"]["kernel"][:] = 0
        params["head"]["bias"][:] = [lead, -lead]

    bindings = task_bindings("Chain", Chain__length=50, JaxDQNAgent__gamma=0)
    measured = probe_by_hand([*bindings, "create_optimizer.learning_rate = 0.1"], change)
    assert measured["churn"] == churn
    # Each gradient is one action's bias, so two agree fully or not at all.
    assert measured["alignment"] == pytest.approx(0.5, abs=0.06)


def test_fixed_contexts_keep_their_place_whatever_the_data():
    settings = MatrixSettings(edges=(0, 2.5), min_transitions=1, min_probes=1)
    values, episodes = np.tile([0, 2, 2.5, 9], 10), np.arange(40) // 4
    split = partition(values, episodes, settings, np.random.default_rng(0))
    sizes = {c.label: (len(c.training) + len(c.held_out), c.measurable) for c in split.contexts}
    assert sizes == {"< 0": (0, False), "[0, 2.5)": (20, True), "≥ 2.5": (20, True)}
    assert [split.place_of(value) for value in (-1, 0, 2.4, 2.5)] == [0, 1, 1, 2]


@pytest.mark.parametrize(("second", "sign"), [(-1, 1), (1, -1)])
def test_the_probed_matrix_tells_conflict_from_agreement(second, sign, tmp_path):
    untrained = {"JaxDQNAgent__gamma": 0, "JaxDQNAgent__min_replay_history": 10**6}
    bindings = task_bindings("TwoHalves", TwoHalves__second=second, **untrained)
    bindings += ["Runner.training_steps = 1500", "Probes.period_iterations = 2"]
    dm.train(tmp_path, ["probes.gin"], [*bindings, "Probes.context_fn = @half"])
    entries = dm.load_results(tmp_path, "interference").dropna(subset="relative_change")
    assert entries["iteration"].tolist() == [1] * 4 and set(entries["kind"]) == {"probe"}
    is_own = entries["trained"] == entries["measured"]
    assert (entries["relative_change"][is_own] < -0.4).all()
    assert (sign * entries["relative_change"][~is_own] > 0.4).all()
    (probe,) = dm.load_results(tmp_path, "probes").to_dict("records")
    assert probe["others_change"] == pytest.approx(entries["relative_change"][~is_own].mean())
    assert probe["own_change"] == pytest.approx(entries["relative_change"][is_own].mean())


@gin.configurable
class RisingBonus(RewardTransform):
    """It changes its weights in place, so a probe's fresh play could leak into training."""

    def __init__(self, spec):
        self.weights = {"calls": np.zeros(1)}

    def __call__(self, rewards, before, after):
        self.weights["calls"] += 1
        return rewards + 1e-3 * self.weights["calls"]


@gin.configurable
class ProbeReader(Hook):
    def after_iteration(self, run, metrics):
        metrics["seen"] = [metrics.get("probe_churn"), "probe_matrices" in metrics]


CORRIDOR, PLAY = "ConflictingCorridor", ["Probes.rollout_steps = 600"]
AS_SAC = [line.replace("JaxDQN", "SAC") for line in task_bindings(CORRIDOR)]
AS_PQN = [line.replace("PPO", "PQN") for line in policy_bindings(CORRIDOR, "pqn")]
AGENTS = {
    "noisy rainbow": task_bindings(CORRIDOR, "JaxRainbowAgent", JaxRainbowAgent__noise_scale=0.5),
    "sac": [*AS_SAC[:-1], "create_agent.agent_name = 'sac'"],
    "pqn": [*AS_PQN, *PLAY, "Runner.num_workers = 1"],
    "recurrent ppg": [*policy_bindings(CORRIDOR, "ppg", PPOAgent__lstm_units=8), *PLAY],
    "split dqn": task_bindings(CORRIDOR, Remedies__split=True, Remedies__start_step=500),
}


@pytest.mark.parametrize(
    "agent",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "noisy rainbow")) for name in AGENTS],
)
def test_a_probed_run_equals_an_unprobed_one_and_resumes_exactly(agent, tmp_path):
    own = ["Runner.reward_transforms = [@RisingBonus]", "Runner.hooks = [@ProbeReader]"]
    bindings = [*AGENTS[agent], *own]
    dm.train(tmp_path / "plain", [], [line for line in bindings if "Probes." not in line])
    dm.train(tmp_path / "probed", ["probes.gin"], [*bindings, *SMALL])
    dm.train(tmp_path / "stopped", ["probes.gin"], [*bindings, *SMALL, "Runner.step_budget = 600"])
    dm.train(tmp_path / "stopped", [], ["Runner.step_budget = None"])

    metrics, episodes = results(tmp_path / "probed")
    assert results(tmp_path / "stopped") == (metrics, episodes)
    for row in metrics:
        assert row["seen"] == [row["probe_churn"], True] and 0 <= row["probe_churn"] <= 1
        assert row["probe_others_change"] is not None and 1 <= row["probe_feature_rank"] <= 32
        assert row["probe_matrices"]["contexts"] == metrics[0]["probe_matrices"]["contexts"]
    unprobed = [{k: v for k, v in row.items() if "probe_" not in k} for row in metrics]
    assert results(tmp_path / "plain") == (
        [r | {"seen": [None, False]} for r in unprobed],
        episodes,
    )
    plain, probed = (
        Checkpoints(tmp_path / name / "checkpoints").read_newest(lambda saved: saved.arrays())
        for name in ("plain", "probed")
    )
    np.testing.assert_equal(plain, probed)
    events = b"".join(path.read_bytes() for path in (tmp_path / "probed/tensorboard").iterdir())
    assert b"Probe/DormantShare" in events and b"TrainedOn < 1/LossOf [1, 2)" in events


def test_other_commands_open_a_probed_run_and_its_contexts_cannot_change(tmp_path):
    quick = ["Experiment.num_episodes = 2", "Interference.num_updates = 2"]
    dm.run_experiment(tmp_path, ["probes.gin"], [*task_bindings(CORRIDOR), *SMALL, *quick])
    probes = dm.load_results(tmp_path, "probes").groupby("run")["iteration"].agg(list)
    assert probes.to_dict() == {"parent": [0, 1], "memento_1": [0, 1], "continued_1": [0, 1, 2, 3]}
    controls = dm.load_results(tmp_path, "controls").query("agent == 'memento'")
    assert controls["return"].tolist() == dm.run_experiment(tmp_path).stages[0].returns["memento"]
    assert len(dm.evaluate(tmp_path / "parent", num_episodes=2)) == 2
    assert "probe_matrices" not in dm.load_results(tmp_path)
    with pytest.raises(dm.UserError, match=r"Probes\.edges was None"):
        dm.train(tmp_path / "parent", [], ["Probes.edges = [1, 3]", "Runner.num_iterations = 3"])


@pytest.mark.parametrize(
    ("binding", "error"),
    [
        ("Probes.edges = [2, 1]", "must rise"),
        ("Probes.context_fn = @score_bins", r"bind Probes\.edges"),
        ("Probes.rollout_steps = 5", "has a replay"),
        ("Probes.context_fn = @score_quantiles", "judges each transition alone"),
    ],
)
def test_bad_settings_are_refused_before_training(binding, error, tmp_path):
    with pytest.raises(dm.UserError, match=error):
        dm.train(tmp_path / "run", ["probes.gin"], [*task_bindings(CORRIDOR), binding])
    assert not (tmp_path / "run").exists()


def test_a_sweep_refuses_bad_settings_while_it_plans():
    bindings = [*task_bindings(CORRIDOR), "Probes.context_fn = @score_quantiles"]
    with pytest.raises(dm.UserError, match="judges each transition alone"):
        sizing.build("train", Config().extend(["probes.gin"], bindings))


@pytest.fixture(scope="module")
def corridor(tmp_path_factory):
    """An agent that has learned the first half, whose actions are wrong in the second."""
    path = tmp_path_factory.mktemp("corridor")
    settings = {"Runner__training_steps": 3000, "Runner__keep_policy_period": 1}
    dm.train(path, [], task_bindings(CORRIDOR, JaxDQNAgent__epsilon_eval=0, **settings))
    return path


@gin.configurable
def second_half(situations):
    return situations.score >= 4


def test_training_on_the_second_half_costs_the_first_its_whole_score(corridor):
    bindings = ["Interference.num_updates = 300", "Interference.context_fn = @second_half"]
    measured = dm.measure_interference(corridor, [], [*bindings, "Interference.min_probes = 20"])
    assert measured["scores"]["starts"] == [20, 20]
    assert measured["scores"]["before"] == [[4] * 20, [0] * 20]
    changes = score_changes(measured)
    assert changes[0].tolist() == [0, 0] and changes[1, 0] == -4 and changes[1, 1] >= 1
    assert other_contexts(measured).change.value == -2


def test_a_lookup_table_plays_the_other_contexts_as_before(tmp_path):
    dm.train(tmp_path, [], table_on_lock(create_optimizer__learning_rate=1e-2))
    bindings = ["Interference.num_updates = 20", "Interference.max_contexts = 3"]
    measured = dm.measure_interference(tmp_path, [], [*bindings, "Interference.play_steps = 1"])
    assert other_contexts(measured).change.sign == 0


def test_kept_policies_are_measured_on_the_same_contexts(corridor):
    quick = ["Interference.num_updates = 5", "Interference.rollout_steps = 3000"]
    first, second = (dm.measure_interference(corridor, [], quick, iteration=i) for i in (0, 1))
    assert first["contexts"] == second["contexts"] and first["source"] == "fresh rollouts"
    assert first["loss_before"] != second["loss_before"]
    kept = dm.load_results(corridor, "interference").query("kind == 'kept policy'")
    ends = [row["agent_steps"] for row in read_metrics(RunDirectory(corridor))]
    assert kept.groupby("iteration")["agent_steps"].first().tolist() == ends
    with pytest.raises(dm.UserError, match=r"only at \[0, 1\].*keep_policy_period"):
        dm.measure_interference(corridor, iteration=2)
    with pytest.raises(dm.UserError, match="contexts are fixed"):
        dm.measure_interference(corridor, [], ["Interference.max_contexts = 3"], iteration=0)
