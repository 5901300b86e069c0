import gin
import optax
import pytest

import dopamine_memento as dm
from dopamine_memento.agents import schedules
from dopamine_memento.config.configuration import Config
from dopamine_memento.training.hooks import Hook
from dopamine_memento.workflows.experiment import plan_experiment
from tests.helpers import policy_bindings, results, started, task_bindings

DECAYING = ["create_optimizer.learning_rate = @linear_decay", "linear_decay.first = 2e-3"]


def own_optimiser(name):
    bindings = [x for x in task_bindings("Chain") if "create_optimizer" not in x]
    return [*bindings, f"JaxDQNAgent.optimizer = @{name}"]


@gin.configurable
def ends_at_a_hundred():
    return optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-3, 10, 100))


@gin.configurable
def falls_in_a_line():
    return optax.adam(optax.linear_schedule(2e-3, 0, 100))


@gin.configurable
def injected():
    return optax.inject_hyperparams(optax.adam)(optax.linear_schedule(2e-3, 0, 100))


@gin.configurable
def gathers_gradients():
    return optax.chain(optax.adam(optax.constant_schedule(1e-3)), optax.apply_every(4))


@gin.configurable
class LogsTheCount(Hook):
    def after_iteration(self, run, metrics):
        metrics["train_count"] = optax.tree.get_all_with_path(run.agent.weights, "count")[-1][1]


@pytest.mark.parametrize(
    ("name", "updates", "is_spent"),
    [
        ("ends_at_a_hundred", 90, False),
        ("ends_at_a_hundred", 97, True),
        ("falls_in_a_line", 90, False),
        ("falls_in_a_line", 97, True),
        ("injected", 97, True),
        ("gathers_gradients", 97, False),
    ],
)
def test_any_optimisers_schedule_is_spent_once_it_is_within_a_twentieth_of_0(
    name, updates, is_spent, optimised
):
    agent, _ = started(own_optimiser(name))
    assert schedules.is_spent(agent, more_updates=updates) == is_spent


def test_a_memento_agents_schedule_goes_on_from_its_parents(tmp_path):
    bindings = [*task_bindings("Chain"), *DECAYING, "Runner.hooks = [@LogsTheCount]"]
    parent = dm.train(tmp_path / "parent", [], bindings)["updates"].iloc[-1]
    dm.train(tmp_path / "child", [], [*bindings, f"Memento.parent_dir = '{tmp_path / 'parent'}'"])
    last = results(tmp_path / "child")[0][-1]
    assert last["train_count"] == parent + last["updates"] > last["updates"] > 0


def test_a_schedule_that_is_not_there_cannot_start_again(tmp_path):
    dm.train(tmp_path / "parent", [], bindings := task_bindings("Chain"))
    bindings += [f"Memento.parent_dir = '{tmp_path / 'parent'}'", "Memento.restart_schedule = True"]
    with pytest.raises(dm.UserError, match="restart_schedule would have no effect"):
        dm.train(tmp_path / "child", [], bindings)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        # The parents make (800 - 200) / 4 and 800 × 3 / 64 updates.
        ([*task_bindings("Chain"), *DECAYING, "linear_decay.updates = 150"], "would come to 0"),
        ([*policy_bindings("Chain"), *DECAYING, "linear_decay.updates = 37"], "would come to 0"),
        # PPG's auxiliary phase makes another 512 × 2 / 64.
        ([*policy_bindings("Chain", "ppg"), *DECAYING, "linear_decay.updates = 53"], "come to 0"),
        (own_optimiser("ends_at_a_hundred"), "would come to 0"),
        ([*task_bindings("Chain"), *DECAYING, "Memento.restart_schedule = True"], "is for `train`"),
    ],
)
def test_an_experiment_whose_control_would_learn_less_is_refused_at_once(
    bindings, message, tmp_path
):
    with pytest.raises(dm.UserError, match=message):
        dm.run_experiment(tmp_path / "experiment", [], bindings)
    assert not (tmp_path / "experiment").exists()


@pytest.mark.parametrize("budget", ["step_budget = 800", "time_budget_seconds = 5"])
def test_a_schedule_that_outlasts_the_budgets_changes_no_plan(budget):
    bindings = [*task_bindings("Chain", Runner__num_iterations=200), f"Runner.{budget}", *DECAYING]
    bindings += ["linear_decay.updates = 400", "Experiment.memento_iterations = [200, 200]"]
    config = Config().extend([], [*bindings, "Experiment.measure_interference = False"])
    plan = plan_experiment(config, try_environment=False)
    assert plan.interference is None and plan.whole.get("linear_decay.last") is None


def test_a_parent_whose_own_optimiser_has_stopped_is_not_diagnosed(tmp_path):
    bindings = [*own_optimiser("ends_at_a_hundred"), "import tests.test_schedules"]
    with pytest.raises(dm.UserError, match="no fork could learn"):
        dm.diagnose(tmp_path, [], [*bindings, "Diagnosis.forks = ['calm']"])
