import re

import pytest

from dopamine_memento import UserError, run_experiment, train
from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config
from dopamine_memento.training.setup import Setup
from dopamine_memento.workflows.sweep import sizing
from tests.helpers import results, task_bindings

# The published settings, from Dopamine's own files and the papers.
PUBLISHED = {
    "atari/dqn.gin": ("JaxDQNAgent", 1, "uniform", "rmsprop", 2.5e-4, 1e-5),
    "atari/c51.gin": ("JaxRainbowAgent", 1, "uniform", "adam", 2.5e-4, 3.125e-4),
    "atari/rainbow.gin": ("JaxRainbowAgent", 3, "prioritized", "adam", 6.25e-5, 1.5e-4),
}


def operative(files, bindings=()):
    config = Config().extend(files, bindings)
    with config.active():
        Setup()
        config.check_all_used()
        return config.operative()


@pytest.mark.parametrize("name", PUBLISHED)
def test_shipped_agents_hold_the_published_settings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "atari").mkdir()
    agent, *expected = PUBLISHED[name]
    config = operative([name])
    names = [f"{agent}.{field}" for field in ("update_horizon", "replay_scheme", "optimizer")]
    names += ["create_optimizer.learning_rate", "create_optimizer.eps"]
    assert [config.get(name) for name in names] == expected
    periods = ("min_replay_history", "update_period", "target_update_period")
    assert [config.get(f"{agent}.{field}") for field in periods] == [20_000, 4, 8_000]
    assert operative([name, "atari/small.gin"]).get(f"{agent}.min_replay_history") == 2_000


def test_gin_files_in_dopamines_form_run(tmp_path):
    (path := tmp_path / "theirs.gin").write_text(
        "import dopamine.jax.agents.dqn.dqn_agent\n"
        "atari_lib.create_atari_environment.game_name = 'Pong'\n"
        "create_agent.agent_name = 'jax_dqn'\n"
        "create_agent.debug_mode = True\n"
        "JaxDQNAgent.epsilon_fn = @dqn_agent.identity_epsilon\n"
        "PrioritizedSamplingDistribution.max_capacity = 1_000_000\n"
    )
    config = operative([path])
    assert config.get("JaxDQNAgent.loss_type") == "mse" and not config.imports


def test_a_file_as_windows_saves_it_and_counts_as_people_type_them(tmp_path):
    folder = tmp_path / "mes réglages"
    folder.mkdir()
    (folder / "base.gin").write_text("include 'atari/dqn.gin'")
    text = "# café\r\ninclude 'base.gin'\r\nReplayBuffer.max_capacity = 1e5\r\n"
    (folder / "my file.gin").write_bytes(text.encode("utf-8-sig"))
    capacity = operative([folder / "my file.gin"]).get("ReplayBuffer.max_capacity")
    assert capacity == 100_000 and isinstance(capacity, int)


def test_a_stored_configuration_reads_back_the_same(tmp_path):
    config = operative(["atari/rainbow.gin", "atari/small.gin"], ["JaxRainbowAgent.vmin = 0"])
    (tmp_path / "stored.gin").write_text(config.to_text())
    assert operative([tmp_path / "stored.gin"]) == config


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("create_atari_environment.game_name = 'Brekout'", "no Atari game 'Brekout'. Did you mean"),
        ("create_atari_environment.game_name = Pong", "missing its quotes"),
        ("Runner.seed = (1", "left open"),
        ("Runner.num_iteration = 3", "Did you mean num_iterations"),
        ("Runer.seed = 3", "Did you mean Runner"),
        ("JaxRainbowAgent.network = @SmallTorse", "Did you mean SmallTorso"),
        ("JaxDQNAgent.gamma = 0.9", "no effect: nothing in this command uses JaxDQNAgent. Did you"),
        ("create_gym_environment.environment_name = 'CartPole-v1'", "would have no effect"),
        ("evl/Runner.seed = 1", "the scope 'evl'"),
        ("MLPTorso.hidden_units = (4,)", "would have no effect"),
        ("netwrk = @SmallTorso", "macro netwrk would have no effect: nothing uses it. Did you"),
        ("Runner.seed = %sead", "%sead has no value"),
        ("Runner.num_envs = 0", "Runner.num_envs = 0: it should be greater than or equal to 1"),
        ("Runner.training_steps = 2.5", "Runner.training_steps = 2.5: it should be a valid int"),
        ("Runner.training_steps = 5", "less than one round"),
        ("Runner.clip_rewards = 'False'", "Runner.clip_rewards"),
        ("JaxRainbowAgent.gamma = 1.5", "JaxRainbowAgent.gamma = 1.5"),
        ("JaxRainbowAgent.vmin = 10", "must be below vmax"),
        ("JaxRainbowAgent.replay_scheme = 'prioritised'", "'uniform' or 'prioritized'"),
        ("JaxRainbowAgent.network = 'small'", "should be a @reference"),
        ("JaxRainbowAgent.network = @NatureTorso()", "leave out the parentheses"),
        ("Runner.create_environment_fn = @Chain()", "leave out the parentheses"),
        ("JaxRainbowAgent.network = @create_optimizer", "another kind of part"),
        ("JaxRainbowAgent.epsilon_fn = @Chain", "another kind of part"),
        ("Runner.create_environment_fn = @MLPTorso", "another kind of part"),
        ("Runner.reward_transforms = [@NoOpPenalty, @MLPTorso]", "MLPTorso is another kind"),
        ("PrioritizedSamplingDistribution.max_capacity = 10", "must be at least"),
        ("ReplayBuffer.max_capacity = 1e11", "ReplayBuffer.max_capacity"),
        ("create_agent.agent_name = 'rainbow'", "Did you mean jax_rainbow"),
        ("SmallTorso.dense_units = 1e9", "The network would take"),
        ("AtariPreprocessing.frame_skip = 1e9", "AtariPreprocessing.frame_skip"),
        ("seed/Axis.values = [1]", "would have no effect"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("include 'atari/rainbo.gin'", "Did you mean atari/rainbow.gin"),
        ("Memento.weights = 'random'", "Memento.parent_dir is not set"),
        ("Experiment.num_episodes = 3", "would have no effect"),
    ],
)
def test_a_bad_binding_is_named_before_anything_is_written(binding, message, tmp_path):
    with pytest.raises(UserError) as raised:
        train(tmp_path / "run", ["atari/rainbow.gin", "atari/small.gin"], [binding])
    assert message in str(raised.value).splitlines()[0]
    assert not (tmp_path / "run").exists()


def test_an_experiment_checks_its_later_stages_at_the_start(tmp_path):
    for binding in ("Memento.start_states = 'bset'", "Experiment.memento_iterations = []"):
        with pytest.raises(UserError, match=re.escape(binding.split()[0])):
            run_experiment(tmp_path / "run", [], [*task_bindings("Chain"), binding])
    assert not (tmp_path / "run").exists()


SHIPPED = sorted(
    path.relative_to(gin_files.SHIPPED).as_posix()
    for path in gin_files.SHIPPED.rglob("*.gin")
    if path.parent.name != "sweeps" and path.stem != "common"  # Those are built through others.
)


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_file_builds_a_run_and_takes_effect(name):
    """One that names no agent is an override, and goes over a complete one."""
    names_an_agent = any(
        str(getattr(statement, "key", "")) == "create_agent.agent_name"
        for statement in gin_files.parse([name], [])
    )
    base = ["procgen/ppg.gin" if name.startswith("procgen/") else "atari/rainbow.gin"]
    base += ["procgen/small.gin"] * name.endswith("check_cheap.gin")
    base = [] if names_an_agent else base
    before, config = Config().extend(base).bindings, Config().extend([*base, name])
    changed = {key for key, value in config.bindings.items() if before.get(key, ...) != value}
    assert changed or name in ("variants/horizon_3.gin", "procgen/sample_efficiency.gin")
    command = "experiment" if config.binds("Experiment") else "train"
    _, stages = sizing.build(command, config)  # It refuses a binding that would have no effect.
    if base:
        assert changed <= stages[0].bindings.keys()


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("twice_as_long", {"Runner.num_iterations": 400}),
        ("double_capacity", {"create_torso.width": 2}),
        ("horizon_1", {"JaxRainbowAgent.update_horizon": 1}),
        ("horizon_3", {}),
        ("horizon_10", {"JaxRainbowAgent.update_horizon": 10}),
        ("random_weights", {"Memento.weights": "random"}),
        ("many_start_states", {"Memento.start_states": "all"}),
    ],
)
def test_a_variant_changes_only_what_it_says(variant, changes):
    varied = Config().extend(["atari/rainbow.gin", f"variants/{variant}.gin"])
    assert varied == Config().extend(["atari/rainbow.gin"]).set(changes)


def test_a_preset_that_nothing_reads_is_refused():
    with pytest.raises(UserError, match="would have no effect"):
        Config().extend(["gym/dqn.gin", "atari/small.gin"])


@pytest.mark.slow
def test_the_gymnasium_file_trains_cartpole(tmp_path):
    train(tmp_path, ["gym/dqn.gin"], ["Runner.num_iterations = 4", "Runner.num_workers = 0"])
    assert max(row["eval_average_return"] for row in results(tmp_path)[0]) > 100  # Random: 22.


def test_later_ones_win_between_macros_and_direct_bindings(tmp_path):
    direct = "JaxRainbowAgent.update_horizon = 5"
    (tmp_path / "base.gin").write_text(f"include 'atari/rainbow.gin'\n{direct}")
    files = [tmp_path / "base.gin", "variants/horizon_10.gin"]
    assert Config().extend(files).get("JaxRainbowAgent.update_horizon") == 10
    assert Config().extend(files, [direct]).get("JaxRainbowAgent.update_horizon") == 5


def test_a_presets_sizes_go_with_its_network_but_the_users_own_do_not():
    other = ["network = @SmallTorso"]
    assert not operative(["procgen/ppg.gin", "procgen/small.gin"], other).binds("ImpalaTorso")
    with pytest.raises(UserError, match=r"ImpalaTorso.filters would have no effect"):
        operative(["procgen/ppg.gin"], [*other, "ImpalaTorso.filters = (4,)"])
