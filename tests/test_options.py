"""Variational options."""

import gin
import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.agents.options import OptionLoss, Options
from dopamine_memento.config.configuration import Config
from dopamine_memento.interference.settings import Interference
from dopamine_memento.interference.sources import from_play
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay.rollouts import Minibatch, Rollout
from dopamine_memento.training.setup import Setup
from tests.helpers import policy_bindings, started

SWITCHES = {
    "Options__order": "uniform",
    "Options__classifier_sees_action": False,
    "Options__classifies_next_state": True,
    "Options__zero_at_chance": True,
}


@gin.configurable
class Plane(gymnasium.Env):
    """Sixteen unit moves from the origin, without reward."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._position, self._steps = np.zeros(2, np.float32), 0
        return self._position / 16, {}

    def step(self, action):
        self._position[action // 2] += 1 - 2 * (action % 2)
        self._steps += 1
        return self._position / 16, 0.0, self._steps == 16, False, {}


def bindings_for(task, agent="ppo_options", **overrides):
    phase = {"AuxiliaryPhase__period_rollouts": 4} if agent == "ppg_options" else {}
    return policy_bindings(task, agent, **{"Options__units": 8} | phase | overrides)


def options_over(options, is_first, lanes=1):
    """[time, lanes]"""
    carry = np.int32([[1000 * lane, lane % 4, 0, 0] for lane in range(lanes)])
    advance, chosen = jax.jit(options.advance), []
    for first in is_first:
        carry = advance(carry, np.full(lanes, bool(first)), jax.random.key(0))
        chosen.append(carry[:, -1])
    return np.array(chosen)


def test_options_cycle_from_each_episodes_start():
    chosen = options_over(Options(3, hold_steps=2), [1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0])
    assert chosen[:, 0].tolist() == [0, 0, 1, 1, 2, 2, 0, 0, 1, 0, 0, 1]


def test_uniform_options_are_held_and_independent():
    chosen = options_over(Options(hold_steps=2, order="uniform"), [1, 0, 0, 1, 0], lanes=4000)
    assert (chosen[0] == chosen[1]).all() and (chosen[3] == chosen[4]).all()
    for earlier, later in ((0, 2), (2, 3)):
        pairs = np.bincount(4 * chosen[earlier] + chosen[later]) / 4000
        np.testing.assert_allclose(pairs, np.full(16, 1 / 16), atol=0.012)


@pytest.mark.parametrize(
    ("switches", "paid"),
    [
        ({}, [0.75, 0.2]),
        ({"classifies_next_state": True}, [0.2, 0.5]),
        ({"zero_at_chance": True}, [1.5, 0.4]),
    ],
)
def test_the_bonus_by_hand(switches, paid):
    logits, labels = np.log([[[1, 3]], [[2, 8]], [[5, 5]]]), np.array([[1], [0], [1]])
    bonus = Options(2, bonus_weight=0.1, **switches).bonus(logits, labels)
    np.testing.assert_allclose(bonus[:, 0], 0.1 * np.log(paid))


@given(st.integers(2, 9), st.floats(-50, 50))
def test_a_classifier_that_knows_nothing_pays_nothing(count, logit):
    options = Options(count, zero_at_chance=True)
    bonus = options.bonus(np.full((3, 2, count), logit), np.ones((3, 2), int))
    np.testing.assert_allclose(bonus, 0, atol=1e-9)


def test_the_classifiers_loss_by_hand_leaves_out_padding_and_first_steps():
    logits = np.log([[1, 3], [4, 1], [9, 1], [9, 1]])
    outputs = Outputs(option_logits=logits, option_label=np.array([1, 1, -1, 1]))
    loss, statistics = OptionLoss()(None, Minibatch(None, mask=np.arange(4) < 3), outputs)
    assert loss == pytest.approx(-np.log(0.75 * 0.2) / 2)
    assert statistics["option_accuracy"] == 0.5


@pytest.mark.parametrize("sees_action", [False, True])
def test_the_classifier_never_sees_the_option_or_trains_the_torso(sees_action):
    agent, _ = started(bindings_for("Plane", Options__classifier_sees_action=sees_action))
    carry = np.int32([[0, 0, 0, 0], [0, 0, 3, 0], [0, 0, 0, 0]])
    inputs = Inputs(np.ones((3, 1, 2)), None, np.array([0, 0, 1]), np.zeros(3, bool), carry=carry)
    outputs = agent.apply(params := agent.weights.params, inputs)
    assert outputs.option.tolist() == [0, 1, 0] and outputs.value[0] != outputs.value[1]
    first, other_option, other_action = outputs.option_logits.tolist()
    assert first == other_option and (first != other_action) == sees_action
    gradients = jax.grad(lambda params: agent.apply(params, inputs).option_logits.sum())(params)
    moved = {
        name
        for name, layer in gradients["params"]["torso"].items()
        if any(leaf.any() for leaf in jax.tree.leaves(layer))
    }
    assert moved == {"classifier", "guess"}


def test_the_bonus_joins_the_reward_before_its_scaling():
    """At a rate of 0 and without discount, the logged targets are the scaled rewards."""
    still = {"create_optimizer__learning_rate": 0, "PPOAgent__gamma": 0.0}
    agent, rounds = started(bindings_for("Plane", Runner__max_steps_per_episode=5, **still))
    for _ in range(15):
        next(rounds)
    logits, labels = agent.recorded.option_logits, agent.recorded.option_label
    next(rounds)
    acted = Rollout.read(agent.experience, range(16)).acted
    assert labels[:7, 0].tolist() == [0, 0, 0, 0, 1, 1, 0]
    log_q = np.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[:-1, :, 0]
    _, variance, _ = agent.reward_moments
    assert 0 < variance < 0.01
    expected = np.clip(0.1 * log_q / np.sqrt(variance + 1e-8), -10, 10)
    np.testing.assert_allclose(agent.value_targets[-1][acted[-1]], expected[-1][acted[-1]], 1e-4)


@pytest.mark.parametrize("settings", [SWITCHES, {"PPOAgent__lstm_units": 4}])
def test_both_phases_learn_under_the_options_that_acted(settings):
    """With no learning, every KL must be 0; a wrong option would change the policy."""
    still = {"create_optimizer__learning_rate": 0, "PPOAgent__initializer": "fan_in"}
    agent, rounds = started(bindings_for("Recall", "ppg_options", **still, **settings))
    for _ in range(16 * 5):
        next(rounds)
    summary = agent.pop_summary()
    assert abs(summary["kl"]) < 1e-7 and abs(summary["auxiliary_kl"]) < 1e-7
    assert summary["option_loss"] > 1 and summary["auxiliary_option_loss"] > 1


def test_play_for_a_measurement_is_stored_with_the_options_that_acted():
    with Config().extend([], bindings_for("Plane", **SWITCHES)).active():
        setup = Setup()
    envs, agent = setup.open_measuring_envs(16), setup.agent
    ring = from_play(setup, envs, [], Interference(rollout_steps=320), [0]).ring
    ids = ring.ids(ring.rows[:-1])
    found = agent.apply(agent.weights.params, ring.inputs(ids)).carry
    assert (found == ring.extras(ids)["carry"]).all() and len(set(found[:16, -1].tolist())) > 2


def skill_accuracy(seed, learns):
    """The classifier's accuracy on the final states of fresh episodes."""
    settings = SWITCHES | {
        "Options__hold_steps": 16,
        "Options__units": 64,
        "MLPTorso__hidden_units": (64,),
        "Runner__seed": seed,
        "Runner__num_envs": 64,
        "Runner__max_steps_per_episode": 16,
        "Runner__clip_rewards": False,
        "PPOAgent__rollout_steps": 17,  # An episode's final frame has a row too.
        "PPOAgent__minibatch_size": 17 * 64,
        "PPOAgent__num_epochs": 4,
        "PPOAgent__gamma": 0.99,
    }
    # The entropy bonus then holds the policy at uniform.
    control = {"PPOAgent__entropy_weight": 1e3, "PPOAgent__max_gradient_norm": None}
    agent, rounds = started(bindings_for("Plane", **settings | ({} if learns else control)))
    right = []
    for rollout in range(160):
        for _ in range(17):
            next(rounds)
        if rollout >= 150:
            logits, labels = agent.recorded.option_logits, agent.recorded.option_label
            right.append(logits[16].argmax(axis=-1) == labels[16])
    return np.mean(right)


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2))])
@pytest.mark.usefixtures("optimised")
def test_four_skills_become_recognisable_on_a_plane(seed):
    assert skill_accuracy(seed, learns=True) >= 0.95


@pytest.mark.slow
def test_a_uniform_policys_options_are_recognised_only_by_chance():
    assert skill_accuracy(0, learns=False) == pytest.approx(0.25, abs=0.05)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("options")
    dm.train(path, [], bindings_for("Recall", **SWITCHES))
    return path


def test_a_loaded_policy_draws_a_new_option_for_each_episode(run):
    policy, openings = dm.load_policy(run), set()
    for _ in range(30):
        policy.reset()
        policy(np.zeros(2))
        openings.add(int(policy.outputs.option))
    assert openings == {0, 1, 2, 3}
    carry = np.int32([[0, 0, 0, option] for option in range(4)])
    inputs = Inputs(np.zeros((4, 1, 2)), None, np.zeros(4, int), np.zeros(4, bool), carry=carry)
    assert policy.apply(inputs).option.tolist() == [0, 1, 2, 3]
    assert set(dm.load_results(run)["variant"]) == {"PPO-options"}


def test_another_seed_keeps_a_stored_steps_option_and_draws_its_own_later_ones():
    """So it is in a fork, which takes over its parent's stored steps."""
    options = Options(hold_steps=1, order="uniform")
    carry, is_first = np.int32([[lane, 2, 0, 0] for lane in range(99)]), np.zeros(99, bool)
    ours, theirs = (options.advance(carry, is_first, jax.random.key(seed)) for seed in (1, 2))
    assert (ours[:, -1] == 2).all() and (theirs[:, -1] == 2).all()
    assert (ours[:, 1] == theirs[:, 1]).mean() < 0.5


def test_a_dataset_is_refused_since_it_holds_no_options(run):
    with pytest.raises(UserError, match="such as its option"):
        dm.measure_interference(run, gin_bindings=[f"Interference.dataset = '{run}'"])


def test_an_error_names_the_binding_that_the_user_can_set():
    with pytest.raises(UserError, match=r"PPOAgent\.minibatch_size"):
        started(bindings_for("Chain", PPOAgent__minibatch_size=999))
