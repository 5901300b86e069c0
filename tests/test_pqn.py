import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento.config.configuration import Config
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay.rollouts import Rollout
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import results, task_bindings

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")


def pqn_bindings(task, *more):
    return [
        *task_bindings(task)[:7],
        "create_agent.agent_name = 'pqn'",
        "create_optimizer.learning_rate = 2e-3",
        "create_torso.layer_norm = True",
        "PQNAgent.network = @MLPTorso",
        "MLPTorso.hidden_units = (32,)",
        "PQNAgent.stack_size = 1",
        "PQNAgent.rollout_steps = 8",
        "PQNAgent.minibatch_size = 32",
        "PQNAgent.gamma = 0.8",
        "PQNAgent.epsilon_decay_period = 600",
        *more,
    ]


def test_lambda_returns_by_hand():
    with Config().extend([], pqn_bindings("Chain", "PQNAgent.td_lambda = 0.5")).active():
        agent = Setup().agent
    # The first lane plays on. In the others, the second step terminates or runs out of time.
    best = np.array([[9.0] * 3, [2] * 3, [4] * 3, [10] * 3])
    acted = np.array([[True] * 3, [True] * 3, [True, False, False]])
    terminated = np.array([[False] * 3, [False, True, False], [False] * 3])
    rollout = Rollout(np.zeros((3, 3), int), np.ones((3, 3)), acted, terminated)
    targets = agent.compute_targets(rollout, Outputs(q_values=np.stack([best - 1, best], axis=-1)))
    last = 1 + 0.8 * 10
    second = np.array([1 + 0.8 * (last + 4) / 2, 1, 1 + 0.8 * 4])
    np.testing.assert_allclose(targets[:2], [1 + 0.8 * (second + 2) / 2, second])
    assert targets[2, 0] == pytest.approx(last)


def test_it_reaches_the_known_values_of_a_chain(tmp_path):
    """Exploring actions count in a λ-return, so only λ = 0 learns those values from random play."""
    settings = ["PQNAgent.td_lambda = 0", "PQNAgent.epsilon_train = 1"]
    length = ["Runner.num_iterations = 1", "Runner.training_steps = 16_000"]
    dm.train(tmp_path, [], pqn_bindings("Chain", *settings, *length))
    with StoredRun(tmp_path).restored() as (setup, _):
        cells = Inputs(np.eye(4, dtype=np.float32)[:, None])
        q_values = setup.agent.apply(setup.agent.weights.params, cells).q_values
    forward = 0.8 ** np.arange(3, -1, -1)
    np.testing.assert_allclose(q_values, np.c_[0.8 * forward, forward], atol=0.02)


def test_epsilon_falls_and_a_stop_changes_nothing(tmp_path):
    metrics = dm.train(tmp_path / "whole", [], pqn_bindings("Chain"))
    assert metrics["train_epsilon"].tolist() == pytest.approx([1 / 3, 0.001], abs=0.02)
    for budget in (330, None):
        dm.train(tmp_path / "stopped", [], pqn_bindings("Chain", f"Runner.step_budget = {budget}"))
    assert results(tmp_path / "stopped") == results(tmp_path / "whole")


@pytest.mark.slow
def test_it_works_with_memento_interference_and_diagnose(tmp_path):
    quiz = [
        "import tests.stalls",
        *pqn_bindings(
            "Quiz",
            "Quiz.questions = 4",
            "PQNAgent.gamma = 0.0",
            "create_optimizer.learning_rate = 3e-2",
            "PQNAgent.num_epochs = 8",
        ),
    ]
    measuring = ["Interference.num_updates = 4", "Interference.rollout_steps = 800"]
    measuring += ["Interference.min_transitions = 8", "Interference.min_probes = 4"]
    measuring += ["Interference.max_contexts = 2", "Experiment.num_episodes = 4"]
    measuring += ["Memento.start_states = 'best'"]
    dm.run_experiment(path := tmp_path / "experiment", [], [*quiz, *measuring])
    assert all(e["start_score"] > 0 for e in results(path / "memento_1")[1])
    assert (path / "parent/interference.json").exists()
    short = ["Diagnosis.replicates = 2", "Diagnosis.num_episodes = 8", "Diagnosis.fork_share = 0.5"]
    short += ["Diagnosis.forks = ['explore']", "Resources.cores_per_run = 1000"]
    dm.diagnose(tmp_path / "why", [], [f"Diagnosis.parent_dir = '{path / 'parent'}'", *short])
    played = [results(tmp_path / f"why/forks/{x}_0")[1] for x in ("continued", "explore")]
    continued, explored = (np.mean([e["return"] for e in episodes[:16]]) for episodes in played)
    assert explored < continued - 2


@pytest.mark.parametrize(
    ("files", "features"),
    [(["atari/pqn.gin"], 7 * 7 * 64), (["atari/pqn.gin", "atari/small.gin"], 4 * 4 * 64)],
)
def test_the_shipped_networks(files, features):
    with (config := Config().extend(files)).active():
        torso = Setup().agent.weight_shapes.params["params"]["torso"]
        config.check_all_used()
    assert torso["Dense_0"]["kernel"].shape[0] == features and "LayerNorm_0" in torso
