"""Agents that leave the library, and agents that come into it."""

import re
import shutil

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.envs.lane import Lane
from dopamine_memento.reports.results import Run
from tests.helpers import ROOT, SMALL_RAINBOW, TINY_ATARI, policy_bindings, task_bindings

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

ONE_LANE = ["Runner.num_eval_envs = 1"]


def play(policy, env, count=1):
    """A plain Gymnasium loop. Each episode's actions and return."""
    episodes = []
    for _ in range(count):
        (observation, info), reward, done = env.reset(), 0.0, False
        policy.reset()
        actions, score = [], 0.0
        while not done:
            actions.append(policy(observation, reward, info))
            observation, reward, terminated, truncated, info = env.step(actions[-1])
            score, done = score + reward, terminated or truncated
        episodes.append((actions, score))
    return episodes


def evaluated(path, monkeypatch, count, bindings=()):
    """The same of `evaluate`, from the actions that reach its first lane."""
    step, episodes, actions = Lane.step, [], []

    def watched(lane, action):
        is_real = not lane.get_state()["status"][7]  # An action at a last step is ignored.
        actions.extend([action] * is_real)
        if episode := step(lane, action):
            episodes.append((actions.copy(), episode.score))
            actions.clear()
        return episode

    with monkeypatch.context() as patch:
        patch.setattr(Lane, "step", watched)
        dm.evaluate(path, bindings, count)
    return episodes


@pytest.fixture(scope="module")
def rainbow(tmp_path_factory):
    bindings = [*TINY_ATARI, "JaxRainbowAgent.epsilon_eval = 0.2", "Runner.keep_policy_period = 1"]
    bindings += ["AtariPreprocessing.terminal_on_life_loss = True"]
    dm.train(path := tmp_path_factory.mktemp("rainbow"), SMALL_RAINBOW, bindings)
    return path


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    overrides = {"PPOAgent__lstm_units": 8, "PPOAgent__previous_action": True}
    bindings = policy_bindings(
        "Recall", PPOAgent__stack_size=2, Runner__training_steps=1000, **overrides
    )
    dm.train(path := tmp_path_factory.mktemp("recurrent"), [], bindings)
    return path


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    bindings = task_bindings(
        "ConflictingCorridor",
        Runner__num_iterations=4,
        Runner__training_steps=1500,
        JaxDQNAgent__gamma=0.5,
        JaxDQNAgent__epsilon_eval=0.1,
        Experiment__num_episodes=20,
        Experiment__measure_interference=False,
        Memento__weights="random",
    )
    dm.run_experiment(path := tmp_path_factory.mktemp("relay"), [], bindings)
    return path


@pytest.mark.parametrize(("kind", "count"), [("rainbow", 3), ("recurrent", 20), ("relay", 20)])
def test_a_loaded_policy_takes_the_actions_of_evaluate(kind, count, request, monkeypatch, tmp_path):
    path = request.getfixturevalue(kind)
    expected = evaluated(path, monkeypatch, count, ONE_LANE)
    assert len({tuple(actions) for actions, _ in expected}) > 2
    assert (
        play(dm.load_policy(path, gin_bindings=ONE_LANE), dm.make_environment(path), count)
        == expected
    )

    copy = shutil.copytree(path, tmp_path / "copy")
    dm.load_policy(copy).save(file := tmp_path / "saved policy")
    shutil.rmtree(copy)
    assert play(dm.load_policy(file), dm.make_environment(file)) == evaluated(path, monkeypatch, 1)


def test_a_relay_gets_past_its_parent_and_evaluates_as_its_experiment_did(relay):
    returns = dm.run_experiment(relay).stages[0].returns["relay"]
    assert dm.evaluate(relay, num_episodes=20)["return"].tolist() == returns
    greedy = dm.load_policy(relay, gin_bindings=["JaxDQNAgent.epsilon_eval = 0"])
    assert play(greedy, dm.make_environment(relay)) == [([0, 1, 0, 1, 1, 0, 1, 0], 8)]
    memento = dm.load_policy(relay / "memento_1")
    memento(np.float32([0, 0, 0, 1]))
    np.testing.assert_array_equal(greedy.outputs["q_values"], memento.outputs["q_values"])


def test_outputs_a_kept_iteration_and_the_size_of_a_file(rainbow, recurrent, tmp_path):
    frame, _ = dm.make_environment(rainbow).reset()
    values = []
    for iteration in (0, 1, None):
        policy = dm.load_policy(rainbow, iteration, ["JaxRainbowAgent.epsilon_eval = 0"])
        assert policy(frame, 0) == policy.outputs["q_values"].argmax()
        values.append(policy.outputs["q_values"].tolist())
    assert values[0] != values[1] == values[2] and policy.outputs["features"].shape == (256,)
    policy.save(tmp_path / "policy")
    (weights,) = rainbow.glob("policies/iteration-000001*/*")
    assert (tmp_path / "policy").stat().st_size < weights.stat().st_size / 3.5
    (ppo := dm.load_policy(recurrent))(np.float32([1, 0]))
    assert ppo.outputs["logits"].shape == (2,) and ppo.outputs["value"].shape == ()


def test_the_environment_follows_gymnasiums_rules(rainbow):
    check_env(dm.make_environment(rainbow), skip_close_check=True)


def test_bad_input_is_named_and_nothing_is_overwritten(rainbow, relay, tmp_path):
    policy = dm.load_policy(rainbow)
    (tmp_path / "notes").write_text("mine")
    for call, message in [
        (lambda: policy(np.zeros((210, 160, 3))), r"one frame of shape \(20, 20\)"),
        (lambda: policy.save(tmp_path / "notes"), "is no saved policy"),
        (lambda: dm.load_policy(rainbow / "best_plateau.npz"), "not a saved policy"),
        (lambda: dm.load_policy(rainbow, 7), r"only at \[0, 1\]"),
        (lambda: dm.load_policy(relay, 0), "only in a run"),
        (lambda: dm.load_policy(tmp_path / "nothing"), "does not exist"),
        (
            lambda: dm.load_policy(rainbow, None, ["JaxRainbowAgent.gamma = 0.5"]),
            "cannot be changed",
        ),
        (lambda: dm.load_policy(rainbow, None, ["JaxDQNAgent.epsilon_eval = 0.5"]), "no effect"),
        (lambda: dm.make_environment(rainbow).step(0), "Call reset"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert (tmp_path / "notes").read_text() == "mine"


class KnowsTheFirstHalf:
    def reset(self):
        self.score = 0

    def __call__(self, observation, reward):
        self.score += reward
        assert observation.argmax() == self.score % 4 or reward == 0
        return observation.argmax() % 2


def test_an_outside_agent_is_a_parent_and_the_frozen_control(tmp_path):
    bindings = task_bindings("ConflictingCorridor", Runner__training_steps=1500)
    found = dm.find_plateaus(KnowsTheFirstHalf(), tmp_path / "outside", [], bindings, 5)
    assert found["return"].tolist() == found["plateau_score"].tolist() == [4] * 5
    bindings.append(f"Memento.parent_dir = '{tmp_path / 'outside'}'")
    with pytest.raises(UserError, match=r"Bind Memento\.weights = 'random'"):
        dm.train(tmp_path / "child", [], bindings)
    dm.train(tmp_path / "child", [], [*bindings, "Memento.weights = 'random'"])
    assert Run(tmp_path / "child").memento["parent_score"] == 4
    assert dm.evaluate(tmp_path / "child")["return"].mean() > 7.5
    frozen = dm.evaluate(tmp_path / "child", policy=KnowsTheFirstHalf(), num_episodes=3)
    assert frozen[["start_score", "return", "length"]].to_numpy().tolist() == [[4, 4, 1]] * 3
    assert "its parent's 4.00" in dm.write_report(tmp_path).read_text().replace("&#39;", "'")
    with pytest.raises(UserError, match="The policy gave 2; actions are 0 to 1"):
        dm.evaluate(tmp_path / "child", policy=lambda observation, reward: 2)


@pytest.mark.slow
def test_the_pages_examples_run(recurrent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(recurrent, "runs/parent")
    page, names = (ROOT / "docs/policies.md").read_text(), {}
    for source in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(source.replace('iterations = 2"', 'iterations = 1", "Runner.num_workers = 0"'), names)
    assert names["score"] == dm.evaluate("runs/parent", num_episodes=1)["return"][0]
    assert set(names["frozen"]["start_score"]) == set(names["learned"]["start_score"]) != {0}
