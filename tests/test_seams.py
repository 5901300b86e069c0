"""Each example of docs/extending.md does what it says, and resumes exactly."""

import collections
import json
import os
import re
import shutil
import signal
import sys
import types

import gin
import gymnasium
import jax
import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.losses.terms import LossTerm
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.store.log_reading import read_rows
from dopamine_memento.training.hooks import Hook
from tests.helpers import ROOT, policy_bindings, results, started, task_bindings

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

PAGE = (ROOT / "docs/extending.md").read_text().partition("## Where a part can go")[2]
EXAMPLES = re.findall(r"```python\n(.*?)```\n\n```gin\n(.*?)```", PAGE, re.DOTALL)
BINDINGS = {}
sys.modules["examples"] = examples = types.ModuleType("examples")
for source, lines in EXAMPLES:
    exec(source, vars(examples))
    BINDINGS[re.search(r"@(\w+)", lines)[1]] = lines.splitlines()
SLOW_POLICY = pytest.param(policy_bindings, marks=pytest.mark.slow)
CELLS = Inputs(np.eye(4, dtype=np.float32)[:, None], np.zeros(4), is_first=np.ones(4, bool))


@gin.configurable
class StopOnce(Hook):
    """Asks the run to stop in the middle of its second iteration, if a marker file says so."""

    def after_round(self, run, episodes):
        marker = run.directory.path.with_suffix(".stop")
        if len(read_rows(run.directory.metrics)) and run.steps % 100 > 60 and marker.exists():
            marker.unlink()
            os.kill(os.getpid(), signal.SIGTERM)


def trained(tmp_path, bindings):
    """An unbroken run, which a stopped and resumed one must equal."""
    hooks = "".join(re.findall(r"Runner.hooks = \[(.*)\]", "\n".join(bindings)))
    bindings = [*bindings, f"Runner.hooks = [@StopOnce, {hooks}]"]
    dm.train(tmp_path / "run", [], bindings)
    (tmp_path / "stopped.stop").touch()
    with pytest.raises(KeyboardInterrupt):
        dm.train(tmp_path / "stopped", [], bindings)
    dm.train(tmp_path / "stopped")
    assert results(tmp_path / "stopped") == results(tmp_path / "run")
    return tmp_path / "run"


def corridor(**overrides):
    return task_bindings("ConflictingCorridor", **{"Runner__num_iterations": 3} | overrides)


def test_each_example_is_short():
    assert len(EXAMPLES) == len(BINDINGS) == 9
    assert max(source.count("\n") for source, _ in EXAMPLES) < 50


def test_balanced_replay_draws_rare_contexts_as_often_as_common_ones(tmp_path):
    last = read_rows(
        trained(tmp_path, [*corridor(), *BINDINGS["BalancedSampler"]]) / "sampling.jsonl"
    )[-1]
    stored, sampled = dict(last["stored"]), dict(last["sampled"])
    assert stored[0] > 5 * stored[4]
    np.testing.assert_allclose([sampled[context] for context in range(5)], sampled[0], rtol=0.2)


def test_starts_mix_a_growing_archive_with_the_games_start(tmp_path):
    bindings = corridor(
        ConflictingCorridor__half_length=8,
        Runner__num_iterations=5,
        JaxDQNAgent__stack_size=3,
        JaxDQNAgent__min_replay_history=10**6,
    )
    metrics, episodes = results(trained(tmp_path, [*bindings, *BINDINGS["Archive"]]))
    later = [episode for episode in episodes if episode["iteration"] > 0]
    assert np.mean([e["start_score"] > 0 for e in later]) == pytest.approx(0.5, abs=0.06)
    assert all((e["start_score"] > 0) == ("added_start" in e) for e in episodes)
    sizes = [row["train_archive_size"] for row in metrics]
    assert sizes == sorted(sizes) and sizes[-1] >= sizes[0] + 4
    assert max(e["start_score"] for e in later) > sizes[0]
    # Random play from the game's start scores 1, however far the archive reaches.
    assert np.mean([row["train_average_return"] for row in metrics]) == pytest.approx(1, abs=0.2)


def test_dormant_units_are_reset_and_the_others_are_left_alone(tmp_path):
    bindings = [*corridor(ResetDormant__period_updates=50), *BINDINGS["ResetDormant"]]
    resets = [row["train_units_reset"] for row in results(trained(tmp_path, bindings))[0]]
    assert resets == sorted(resets) and resets[-1] > 0

    agent, rounds = started(corridor())
    while agent.updates < 50:
        next(rounds)
    before = jax.tree.map(np.array, agent.weights)
    before.params["params"]["torso"]["Dense_0"]["bias"][:5] = -9
    agent.weights = before
    run = types.SimpleNamespace(agent=agent, create_rng=lambda: np.random.default_rng(0))
    examples.ResetDormant(period_updates=50, threshold=0).after_round(run, [])
    old, new = (agent.apply(weights.params, CELLS) for weights in (before, agent.weights))
    awake = np.any(old.features, axis=0)
    assert not awake[:5].any() and np.any(new.features, axis=0)[:5].sum() >= 3
    np.testing.assert_array_equal(new.features[:, awake], old.features[:, awake])
    np.testing.assert_allclose(new.q_values, old.q_values, atol=1e-6)
    assert not agent.weights.optimizer[0].mu["params"]["head"]["kernel"][:5].any()


@gin.configurable
class Unpaid(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gin.get_configurable("ConflictingCorridor")())

    def step(self, action):
        frame, _, *rest = self.env.step(action)
        return frame, 0.0, *rest


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    bindings = corridor(Runner__training_steps=1000, JaxDQNAgent__gamma=0.5)
    dm.train(path := tmp_path_factory.mktemp("teacher"), [], bindings)
    return path


@pytest.mark.parametrize("bindings_of", [task_bindings, SLOW_POLICY])
def test_a_student_that_is_never_paid_learns_its_teachers_actions(bindings_of, teacher, tmp_path):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    bindings = [*bindings_of("Unpaid", Runner__num_iterations=4), *BINDINGS["Distil"]]
    run = trained(tmp_path, [*bindings, f"Distil.teacher = '{copy}'"])
    shutil.rmtree(copy)
    taught = dm.load_policy(teacher).apply(CELLS).q_values.argmax(axis=-1)
    learned = examples.preferences(dm.load_policy(run).apply(CELLS), 0.1)
    assert taught.tolist() == learned.argmax(axis=-1).tolist() == [0, 1, 0, 1]
    losses = [row["train_distil"] for row in results(run)[0]]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("bindings_of", [task_bindings, SLOW_POLICY])
def test_a_head_for_each_context_finishes_the_corridor(bindings_of, tmp_path):
    sizes = {"Runner__num_iterations": 3, "Runner__training_steps": 3000}
    run = trained(
        tmp_path, [*bindings_of("ConflictingCorridor", **sizes), *BINDINGS["head_per_context"]]
    )
    assert dm.evaluate(run)["return"].mean() > 7  # One head is sure of only 4.


def test_a_child_adds_parameters_to_those_that_it_inherits(teacher, tmp_path):
    child = corridor(Memento__parent_dir=str(teacher), JaxDQNAgent__min_replay_history=10**6)
    dm.train(tmp_path, [], [*child, *BINDINGS["head_per_context"]])
    parent, child = dm.load_policy(teacher), dm.load_policy(tmp_path)
    np.testing.assert_allclose(child.apply(CELLS).q_values, parent.apply(CELLS).q_values, 1e-6)
    late = CELLS._replace(context=np.full(4, 4))
    assert (child.apply(late).q_values != parent.apply(late).q_values).all()


def test_a_tracker_gets_each_row_of_metrics_once(tmp_path):
    trained(tmp_path, [*corridor(), *BINDINGS["Tracker"]])
    for run in (tmp_path / "run", tmp_path / "stopped"):
        sent = [json.loads(line) for line in (run / "tracker.jsonl").read_text().splitlines()]
        assert sent == read_rows(run / "metrics.jsonl") and len(sent) == 3


@gin.configurable
class Rooms(gymnasium.Env):
    """Action 1 leads to the next room, and any other ends the game. Only the tenth room pays."""

    observation_space = gymnasium.spaces.Discrete(11)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.room = 0
        return 0, {"room": 0}

    def step(self, action):
        self.room += int(action)
        won = self.room == 10
        return self.room, float(won), won or not action, False, {"room": self.room}


def test_contexts_from_info_give_a_plateau_and_a_matrix(tmp_path):
    bindings = task_bindings("Rooms", Runner__num_iterations=3, Memento__start_states="best")
    bindings += [*BINDINGS["room"], "JaxDQNAgent.min_replay_history = 1e6"]
    trained(tmp_path, [binding for binding in bindings if "Memento" not in binding])
    quick = ["Interference.num_updates = 20", "Interference.min_transitions = 50"]
    quick += ["Interference.min_probes = 10", "Experiment.memento_iterations = 1"]
    result = dm.run_experiment(tmp_path / "both", [], [*bindings, *quick])
    (start,) = result.stages[0].memento.launch_states()
    assert start.score == 0 and start.context == start.step == start.frames.argmax() >= 4
    assert result.stages[0].handed_over is not None
    measured = result.parent.interference
    assert measured["contexts"][:3] == ["0", "1", "2"] and measured["context_function"] == "room"
    assert np.isfinite(np.array(measured["relative_change"], float)[:3, :3]).all()


@gin.configurable
def bright_cell(moment):
    return moment.observation.argmax()


def test_a_context_from_the_observation_is_the_same_in_a_worker(tmp_path):
    bindings = [*task_bindings("Chain"), "Runner.context_fn = @bright_cell"]
    for workers in (0, 1):
        dm.train(tmp_path / str(workers), [], [*bindings, f"Runner.num_workers = {workers}"])
    here, there = (read_rows(tmp_path / f"{workers}/sampling.jsonl") for workers in (0, 1))
    assert here == there and list(dict(here[-1]["stored"])) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "binding",
    ["JaxDQNAgent.optimizer = @decaying_adamw", "create_optimizer.learning_rate = @stop_at_ten"],
)
def test_any_optimiser_or_schedule(binding):
    bindings = [b for b in corridor() if "learning_rate" not in b]
    agent, rounds = started([*bindings, binding, "decaying_adamw.updates = 10"])
    seen = collections.defaultdict(set)
    while agent.updates < 30:
        next(rounds)
        seen[agent.updates >= 10].add(
            np.array(agent.apply(agent.weights.params, CELLS).q_values).tobytes()
        )
    assert len(seen[False]) > 3 and len(seen[True]) == 1


@gin.configurable
def stop_at_ten(count):
    return 1e-3 * (count < 10)


def test_an_agent_is_bound_by_reference_and_learns_the_random_policys_values(tmp_path):
    bindings = ["Runner.create_environment_fn = @Chain", "Runner.num_iterations = 3"]
    bindings += ["Runner.training_steps = 3000", "Runner.num_workers = 0", "Runner.num_envs = 8"]
    bindings += ["Runner.evaluation_steps = 0", "ExpectedAgent.gamma = 0.5"]
    dm.train(tmp_path, ["gym/dqn.gin"], [*bindings, *BINDINGS["ExpectedAgent"]])
    # V(cell) = (V(cell) + V(next)) / 4, and the last step pays 1.
    values = 2 / 3 / 3.0 ** np.arange(3, -1, -1)
    expected = np.c_[values / 2, [*values[1:] / 2, 1]]
    np.testing.assert_allclose(dm.load_policy(tmp_path).apply(CELLS).q_values, expected, atol=0.02)
    assert dm.load_results(tmp_path)["variant"][0] == "ExpectedAgent"


@gin.configurable
class Drift(LossTerm):
    """Logs how far the features have moved since they were stored, and its own state."""

    state = np.float32(0)

    def __call__(self, params, batch, outputs):
        drift = batch.mean(abs(batch.extras["features"] - outputs.features).max(axis=-1))
        return 0.0, {"drift": drift, "state": self.state}


@gin.configurable
class Counting(Hook):
    def after_iteration(self, run, metrics):
        run.agent.loss_terms[0].state += 1
        metrics |= {"train_nothing": np.float32("nan"), "train_pair": jax.numpy.ones(2)}


@pytest.mark.parametrize("bindings_of", [task_bindings, policy_bindings])
def test_stored_outputs_reach_a_term_whose_state_a_hook_changes(bindings_of, tmp_path):
    bindings = bindings_of("Chain", Runner__num_iterations=3, create_optimizer__learning_rate=0)
    bindings += ["create_agent.loss_terms = [@Drift]", "create_agent.stored_outputs = ['features']"]
    metrics, _ = results(trained(tmp_path, [*bindings, "Runner.hooks = [@Counting]"]))
    assert [row["train_state"] for row in metrics] == [0, 1, 2]
    assert (metrics[0]["train_nothing"], metrics[0]["train_pair"]) == (None, [1, 1])
    assert max(row["train_drift"] for row in metrics) < 1e-6


@gin.configurable
def no_number(moment):
    return "hall"


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("create_agent.stored_outputs = ['q_value']", "no output 'q_value'. Did you mean q_values"),
        ("Runner.context_fn = @no_number", "must return a finite number, not 'hall'"),
        ("Runner.hooks = [@Drift]", "another kind of part"),
        ("JaxDQNAgent.optimizer = @decaying_adamw", "learning_rate would have no effect"),
    ],
)
def test_a_part_that_does_not_fit_is_named(binding, message, tmp_path):
    with pytest.raises(UserError, match=message):
        dm.train(tmp_path, [], [*corridor(), binding])
