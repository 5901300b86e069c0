import jax
import numpy as np
import pytest

from dopamine_memento import devices, train
from dopamine_memento.agents.exploration import linearly_decaying_epsilon
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import make_step, started, task_bindings
from tests.lowering import lower_block


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        pytest.param(
            "JaxDQNAgent", {"loss_type": "huber", "optimizer": "rmsprop"}, marks=pytest.mark.slow
        ),
        ("JaxDQNAgent", {}),
        ("JaxDQNAgent", {"gap_penalty": 0.5}),
        ("JaxRainbowAgent", {"replay_scheme": "uniform", "vmin": 0, "vmax": 1}),
        ("JaxRainbowAgent", {"update_horizon": 3, "vmin": 0, "vmax": 1}),
    ],
    ids=["dqn", "jax dqn", "advantage learning", "c51", "rainbow"],
)
def test_agents_reach_the_known_values_of_a_chain(agent, settings, tmp_path, optimised):
    """The time limit cuts many episodes; treating it as termination would lower the values."""
    n_step = "update_horizon" in settings
    settings = settings | {"gamma": 0.8, "update_period": 2, "epsilon_train": 0.05 if n_step else 1}
    overrides = {f"{agent}__{name}": value for name, value in settings.items()}
    bindings = task_bindings(
        "Chain",
        agent,
        Runner__num_iterations=1,
        Runner__training_steps=16_000,
        Runner__max_steps_per_episode=6,
        create_optimizer__beta2=0.99,
        create_optimizer__learning_rate=1e-3,
        **overrides,
    )
    train(tmp_path, [], bindings)
    with StoredRun(tmp_path).restored() as (setup, checkpoint):
        cells = Inputs(np.eye(4, dtype=np.float32)[:, None])
        q_values = setup.agent.apply(setup.agent.weights.params, cells).q_values
        masses = checkpoint.state("agent")["replay"]["sampler"]["masses"]
    forward = 0.8 ** np.arange(3, -1, -1)
    staying = forward - (forward - 0.8 * forward) / (1 - settings.get("gap_penalty", 0))
    # Uncorrected n-step returns include the few exploratory actions.
    np.testing.assert_allclose(q_values, np.c_[staying, forward], atol=0.04 if n_step else 0.02)
    assert (len(np.unique(masses)) > 10) == n_step  # Only Rainbow has priorities.


@pytest.mark.parametrize("lanes", [1, 8, 64])
def test_the_published_cadence_holds_for_any_lane_count(lanes):
    bindings = task_bindings("Chain", Runner__num_envs=lanes, JaxDQNAgent__target_update_period=320)
    agent, rounds = started(bindings)
    steps, copies, target = 0, [], agent.weights.target
    kernel = np.array(jax.tree.leaves(target)[-1])
    while steps < 1900:
        steps += next(rounds)[0]
        # Besides the block under way, the last round's steps may not have been learned from yet.
        behind = max(0, steps - 200) // 4 - agent.updates
        assert 0 <= behind <= (0 if lanes == 1 else lanes // 2)
        if (kernel != (kernel := np.array(jax.tree.leaves(agent.weights.target)[-1]))).any():
            copies.append(200 + 4 * agent.updates)
            np.testing.assert_array_equal(kernel, jax.tree.leaves(agent.weights.params)[-1])
    late = np.array(copies) - [320, 640, 960, 1280, 1600]
    assert (late >= 0).all() and (late < max(lanes, 4)).all()


def test_epsilon_follows_the_published_schedule():
    steps = [0, 20_000, 145_000, 270_000, 10**8]
    epsilons = [linearly_decaying_epsilon(250_000, step, 20_000, 0.01) for step in steps]
    assert epsilons == pytest.approx([1, 1, 0.505, 0.01, 0.01])


def test_an_evaluation_policy_is_frozen():
    agent, rounds = started(task_bindings("Chain", JaxDQNAgent__epsilon_eval=0))
    observations = np.random.default_rng(0).normal(size=(200, 1, 4)).astype(np.float32)
    step = make_step(observations)
    policy = agent.policy([0])
    before = policy(step)
    for _ in range(200):
        next(rounds)
    np.testing.assert_array_equal(policy(step), before)
    assert (agent.policy([0])(step) != before).any()


def test_the_accelerators_path_learns_the_same(monkeypatch):
    """One scan a block, over frames that are mirrored on the device."""

    def learned(accelerator):
        monkeypatch.setattr(devices, "on_accelerator", lambda: accelerator)
        agent, rounds = started(
            task_bindings(
                "Chain",
                "JaxRainbowAgent",
                JaxRainbowAgent__stack_size=3,
                ReplayBuffer__max_capacity=150,
                ReplayBuffer__frames_on_device=accelerator,
            )
        )
        while agent.updates < 60:
            next(rounds)
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(agent.weights.params)])

    np.testing.assert_allclose(learned(True), learned(False), atol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("gin_file", ["atari/dqn.gin", "atari/rainbow.gin"])
def test_the_update_step_lowers_for_accelerators(platform, gin_file, monkeypatch):
    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    bindings = [
        "ReplayBuffer.max_capacity = 100",
        "ReplayBuffer.frames_on_device = True",
        "Runner.num_envs = 1",
        "Runner.num_workers = 0",
    ]
    agent, rounds = started(bindings, [gin_file])
    for _ in range(10):
        next(rounds)
    ids, importance = agent.replay.sample(8)
    batches = agent.experience.transitions(ids, agent.update_horizon, agent.gamma)
    batches = batches._replace(importance=importance)
    shapes = lower_block(agent.update_block, agent.weights, batches, [], platform, 1_000_200)
    assert shapes == ((8, 32), {"loss": (8,)})
