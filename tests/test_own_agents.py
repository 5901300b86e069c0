"""A user's agents, terms and hooks, beyond the examples of the docs."""

import dataclasses
import os

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dopamine_memento as dm
from dopamine_memento import UserError, devices
from dopamine_memento.agents.q_learning import JaxDQNAgent
from dopamine_memento.agents.rollout_agent import RolloutAgent
from dopamine_memento.losses.terms import LossTerm
from dopamine_memento.networks import torsos
from dopamine_memento.networks.heads import ValueNetwork
from dopamine_memento.replay.rollouts import Minibatch
from dopamine_memento.training.hooks import Hook
from tests.helpers import ROOT, policy_bindings, results, run_python, task_bindings
from tests.test_seams import CELLS, corridor, trained


@gin.configurable
@dataclasses.dataclass(eq=False)
class OneStepQ(RolloutAgent):
    """Learns the best values from random play, on the store of rollouts."""

    recorded_outputs = ("action_outputs",)

    def create_model(self):
        init = torsos.XAVIER_UNIFORM
        return ValueNetwork(torsos.create_torso(self.network, init), 2, init, self.run.head, 0)

    def draw(self, rng, num_lanes):
        return rng.integers(2, size=num_lanes)

    def choose(self, outputs, drawn):
        return drawn

    def compute_targets(self, rollout, outputs):
        best = outputs["action_outputs"][1:].max(axis=(2, 3))
        return rollout.reward + self.gamma * ~rollout.terminated * best

    def losses(self, params, batch):
        values = self.apply(params, batch.observation)["action_outputs"][..., 0]
        return (values[jnp.arange(len(values)), batch.action] - batch.value_target) ** 2

    def update(self, weights, batch, states=None):
        def objective(params):
            return (loss := batch.mean(self.losses(params, batch))), {"loss": loss}

        weights, _, statistics = self.descend(weights, objective)
        return weights, statistics


ONE_STEP = [
    b.replace("PPOAgent", "OneStepQ").replace("'ppo'", "@OneStepQ")
    for b in policy_bindings("Chain")
]


def test_a_users_agent_on_the_store_of_rollouts_reaches_the_chains_values(tmp_path):
    settings = ["OneStepQ.stack_size = 1", "create_optimizer.learning_rate = 1e-3"]
    run = trained(tmp_path, [*ONE_STEP, *settings, "Runner.training_steps = 10_000"])
    values = dm.load_policy(run).apply(CELLS)["action_outputs"][..., 0]
    forward = 0.8 ** np.arange(3, -1, -1)
    np.testing.assert_allclose(values, np.c_[0.8 * forward, forward], atol=0.02)


@gin.configurable
class Bribe(LossTerm):
    def rewrite(self, key, batch):
        return batch._replace(reward=0 * batch.reward + 2, discount=0 * batch.discount)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ([*ONE_STEP, "OneStepQ.gamma = 9.9"], "OneStepQ.gamma = 9.9"),
        ([*ONE_STEP, "OneStepQ.optimizer = 'sgd'"], "'radam' or 'rmsprop'"),
        ([*ONE_STEP, "create_agent.loss_terms = [@Bribe]"], "does not call bind_terms"),
        (
            [*policy_bindings("Chain"), "create_agent.loss_terms = [@Mixreg]"],
            "PPOAgent.regulariser",
        ),
    ],
)
def test_a_binding_that_it_would_ignore_is_refused(bindings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        dm.train(tmp_path, [], bindings)


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_rewritten_batch_decides_the_targets(accelerator, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "on_accelerator", lambda: accelerator)
    bindings = task_bindings("Chain", Runner__training_steps=1500)
    dm.train(tmp_path, [], [*bindings, "create_agent.loss_terms = [@Bribe]"])
    np.testing.assert_allclose(dm.load_policy(tmp_path).apply(CELLS).q_values, 2, atol=0.05)


@gin.configurable
class NoTargetNetwork(JaxDQNAgent):
    def targets(self, weights, batch):
        return super().targets(weights._replace(target=weights.params), batch)


def test_overridden_targets_are_the_same_on_an_accelerator(tmp_path, monkeypatch):
    bindings = task_bindings("Chain", JaxDQNAgent__block_updates=20)
    bindings.append("create_agent.agent_name = @NoTargetNetwork")
    losses = []
    for accelerator in (False, True):
        monkeypatch.setattr(devices, "on_accelerator", lambda on=accelerator: on)
        losses.append(dm.train(tmp_path / str(accelerator), [], bindings)["train_loss"])
    np.testing.assert_allclose(*losses, rtol=1e-4)


@gin.configurable
class Keeper(Hook):
    """Keeps the first weights and the run's own start states, and uses them later."""

    def start(self, run):
        self.state = self.state or {"params": run.agent.weights.params, "starts": run.start_states}

    def after_iteration(self, run, metrics):
        now = run.agent.weights
        moved = jax.tree.map(np.subtract, now.params, self.state["params"])
        metrics["train_moved"] = optax.tree.norm(moved)
        run.agent.weights = now._replace(target=now.params)
        run.set_start_states(self.state["starts"])


@gin.configurable
def spent_early(count):
    return 2e-3 * (count < 100)


def test_a_childs_schedule_may_start_again_and_its_hook_may_keep_weights_and_starts(tmp_path):
    bindings = [*corridor(), "create_optimizer.learning_rate = @spent_early"]
    dm.train(tmp_path / "parent", [], bindings)
    bindings += [f"Memento.parent_dir = '{tmp_path / 'parent'}'", "Runner.hooks = [@Keeper]"]
    with pytest.raises(dm.UserError, match="Memento agent could not learn"):
        trained(tmp_path, bindings)
    bindings += ["Memento.restart_schedule = True"]
    metrics, episodes = results(trained(tmp_path, bindings))
    first, second, third = (row["train_moved"] for row in metrics)
    assert 0 < first < second == third and not any("added_start" in e for e in episodes)


def test_a_minibatchs_mean_is_over_its_real_steps_whatever_the_shape():
    batch = Minibatch(CELLS, mask=np.array([True, True, False]))
    assert batch.mean(np.array([[1.0, 3], [5, 7], [99, 99]])) == 4 == batch.mean(np.full((3, 1), 4))


def test_a_saved_policy_needs_none_of_the_code_that_trained_it(tmp_path):
    bindings = ["import tests.test_own_agents", *corridor(Runner__num_iterations=1)]
    bindings += ["Runner.hooks = [@Keeper]", "create_agent.loss_terms = [@Bribe]"]
    dm.train(tmp_path / "run", [], bindings)
    (policy := dm.load_policy(tmp_path / "run")).save(tmp_path / "policy")
    script = "import sys, dopamine_memento as dm; p = dm.load_policy('policy'); p([0, 1, 0, 0]);"
    script += "print(p.outputs['q_values'].tolist(), 'tests' in sys.modules)"
    finished = run_python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    policy([0, 1, 0, 0])
    assert finished.stdout == f"{policy.outputs['q_values'].tolist()} False\n", finished.stderr
