"""Lanes that act with a held copy of the weights, while the learner runs ahead."""

import itertools

import jax
import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento import devices
from dopamine_memento.agents.q_learning import JaxRainbowAgent
from dopamine_memento.agents.race import Race
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.replay.frames import look_up, mirror_of
from tests.helpers import results, started, task_bindings

HELD = [
    "import tests.stalls",
    *task_bindings("Quiz", "JaxRainbowAgent", JaxRainbowAgent__acting_rounds=4),
]
MIRRORED = [
    "JaxRainbowAgent.stack_size = 3",
    "ReplayBuffer.max_capacity = 40",
    "ReplayBuffer.frames_on_device = True",
]


def test_lanes_act_on_the_newest_step_with_weights_that_change_every_fourth_round():
    greedy = ["JaxRainbowAgent.epsilon_fn = @identity_epsilon", "JaxRainbowAgent.epsilon_train = 0"]
    bindings = [x for x in HELD if "epsilon" not in x]
    agent, rounds = started([*bindings, *greedy, *MIRRORED, "create_optimizer.learning_rate = 0.1"])
    select, expected, newest, taken = agent.select_actions, [], [], []
    before = held = jax.device_get(devices.copy(agent.weights.params))

    def watched(step):
        for actions, params in ((expected, held), (newest, agent.weights.params)):
            actions.append(np.array(agent.outputs_for(params, Inputs.of(step)).action))
        taken.extend(select(step))
        return taken[-1:]

    agent.select_actions = watched
    for number in range(1, 80):
        next(rounds)
        held = before if number % 4 == 0 else held
        before = jax.device_get(devices.copy(agent.weights.params))
        assert 0 <= max(0, agent.steps - 200) // 4 - agent.updates <= 4
    assert np.array_equal(taken, expected) and not np.array_equal(taken, newest)


def test_a_batch_that_is_sampled_ahead_keeps_its_frames_though_the_ring_wraps():
    agent, rounds = started([*HELD, *MIRRORED])
    read, update, sampled, learned = agent.experience.transitions, agent.update_block, [], []

    def frames(batches):
        return np.array(look_up(batches, mirror_of(batches)).observation.frames)

    def read_and_note(*arguments):
        sampled.append(frames(batches := read(*arguments)))
        return batches

    def note_and_update(weights, batches, states):
        learned.append(frames(batches))
        return update(weights, batches, states)

    agent.experience.transitions, agent.update_block = read_and_note, note_and_update
    while agent.updates < 40:
        next(rounds)
    np.testing.assert_array_equal(sampled, learned)


def test_a_stop_changes_nothing_with_noisy_nets_and_stored_outputs(tmp_path):
    bindings = [
        *HELD,
        "JaxRainbowAgent.noise_scale = 0.5",
        "JaxRainbowAgent.epsilon_decay_period = 100",
        "create_agent.stored_outputs = ['q_values']",
    ]
    dm.train(tmp_path / "whole", [], bindings)
    for budget in (330, 500, None):
        dm.train(tmp_path / "stopped", [], [*bindings, f"Runner.step_budget = {budget}"])
    assert results(tmp_path / "stopped") == results(tmp_path / "whole")


@pytest.mark.parametrize(
    "bindings",
    [
        [*MIRRORED, "JaxRainbowAgent.noise_scale = 0.5"],
        ["JaxRainbowAgent.block_updates = 2", "create_agent.stored_outputs = ['q_values']"],
        ["JaxRainbowAgent.block_updates = 11", "JaxRainbowAgent.min_replay_history = 0"],
    ],
    ids=["mirrored", "several blocks a round", "several rounds a block"],
)
def test_when_a_block_is_launched_changes_no_result(bindings, monkeypatch):
    def run(*ways):
        turns = itertools.cycle(ways)
        monkeypatch.setattr(Race, "next_way", lambda *_: next(turns))
        agent, rounds = started([*HELD, "JaxRainbowAgent.epsilon_decay_period = 50", *bindings])
        observe, seen, early = agent.observe, [], 0

        def watched(step, rewards):
            nonlocal early
            early += agent.updates > seen[-1][0] if seen else 0
            observe(step, rewards)
            seen.append((agent.updates, step.previous_action))

        agent.observe = watched
        for _ in range(70):
            next(rounds)
        return early, [seen, jax.device_get(jax.tree.leaves(agent.weights)), agent.get_state()]

    (never, expected), (sometimes, mixed), (always, early) = (
        run(False),
        run(True, False, False),
        run(True),
    )
    assert 0 == never < sometimes < always
    np.testing.assert_equal(mixed, expected)
    np.testing.assert_equal(early, expected)


def test_a_subclass_with_its_own_observe_sees_every_block_launched_there(monkeypatch):
    def observe(agent, step, rewards):
        before = agent.updates
        plain(agent, step, rewards)
        seen.append(agent.updates - before)

    plain, seen = JaxRainbowAgent.observe, []
    monkeypatch.setattr(JaxRainbowAgent, "observe", observe)
    monkeypatch.setattr(Race, "next_way", lambda *_: True)
    agent, rounds = started(HELD)
    while agent.updates < 40:
        next(rounds)
    assert sum(seen) == agent.updates


@pytest.mark.parametrize("first_winner", [False, True])
def test_the_quicker_way_runs_until_a_later_trial_finds_it_slower(first_winner):
    race, now, ways = Race(), 0.0, []
    for number in range(19_200):
        ways.append(race.next_way(now))
        is_quicker = (ways[-1] == first_winner) == (number < 5000)
        now += 1.0 if is_quicker else 1.1
        now += 100 * (is_quicker and number % 40 == 0)  # A checkpoint.
    assert ways[:96].count(True) == ways[9600:9696].count(True) == 48
    assert set(ways[96:9600]) == {first_winner} and set(ways[9696:]) == {not first_winner}


def test_a_single_lane_keeps_dopamines_order(tmp_path):
    with pytest.raises(dm.UserError, match="a block holds a single update"):
        dm.train(tmp_path, [], [*HELD, "Runner.num_envs = 1"])


@pytest.mark.parametrize(
    "change", ["JaxRainbowAgent.acting_rounds = 1", "ReplayBuffer.max_capacity = 80"]
)
def test_a_fork_whose_replay_has_another_size_keeps_the_priorities(change):
    def masses(agent):
        return agent.replay.sampler.masses.leaves[
            agent.replay.transition_ids() % agent.experience_steps
        ]

    bindings = [*HELD, "ReplayBuffer.max_capacity = 160"]
    (parent, rounds), (fork, _) = started(bindings), started([*bindings, change])
    while parent.updates < 40:
        next(rounds)
    fork.allocate()
    parent.allocate = lambda: None
    fork.take_over(parent, restore=lambda _: None)
    assert len(set(masses(fork))) > 10
    np.testing.assert_array_equal(masses(fork), masses(parent)[-len(masses(fork)) :])
