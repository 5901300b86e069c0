import sys

import imageio_ffmpeg
import numpy as np
import pandas as pd
import psutil
import pytest

from dopamine_memento import UserError, evaluate, run_experiment, train, write_report
from dopamine_memento.config.configuration import Config
from dopamine_memento.envs import procgen
from dopamine_memento.envs.games import PROCGEN_GAMES
from dopamine_memento.envs.lane import LaneSettings
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.envs.procgen import create_procgen_environment
from dopamine_memento.store import snapshots
from dopamine_memento.training.setup import Setup
from tests.helpers import advance, command_line, open_pool, policy_bindings, results, run_python
from tests.test_reports import Page

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

SMALL_PPG = ["procgen/ppg.gin", "procgen/small.gin"]
TINY = [
    "create_procgen_environment.game_name = 'starpilot'",
    "ImpalaTorso.filters = (2,)",
    "ImpalaTorso.dense_units = 8",
    "Runner.num_envs = 4",
    "Runner.num_eval_envs = 2",
    "Runner.num_workers = 0",
    "Runner.num_iterations = 3",
    "Runner.training_steps = 300",
    "Runner.evaluation_steps = 1",
]
TINY_PPG = [*TINY, "minibatch_size = 32", "auxiliary_period = 3"]
SHORT_EXPERIMENT = [
    "Experiment.memento_iterations = 1",
    "Experiment.num_episodes = 3",
    "Interference.num_updates = 3",
    "Interference.rollout_steps = 3000",
    "Interference.num_probes = 64",
    "Interference.num_episodes = 2",
    "Interference.play_steps = 5",
]


@pytest.mark.parametrize("name", PROCGEN_GAMES)
def test_a_snapshot_restores_to_identical_frames(name, tmp_path):
    game, rng = create_procgen_environment(name), np.random.default_rng(0)
    with open_pool(game, stack_size=2) as envs:
        step = envs.restart([0])
        while step.episode_step[0] < 25 or step.is_last[0]:
            step, _ = advance(envs, rng.integers(15))
        snapshots.save(envs.snapshot(0), tmp_path / "state.npz")
        actions, future = [], [step]
        while len(actions) < 60 and not future[-1].is_last[0]:
            actions.append(rng.integers(15))
            future.append(advance(envs, actions[-1])[0])
    with open_pool(game, stack_size=2) as envs:
        again = [envs.restart([1], [snapshots.load(tmp_path / "state.npz")])]
        again += [advance(envs, action)[0] for action in actions]
    assert len({step.observation.tobytes() for step in future}) > 1
    for expected, step in zip(future, again, strict=True):
        np.testing.assert_array_equal(step.observation, expected.observation)
        assert (step.score, step.is_terminal) == (expected.score, expected.is_terminal)


def play(envs, actions):
    rounds = [advance(envs, row) for row in actions]
    return [
        (step.frame_digest.tolist(), [(x.level, x.score) for x in ended]) for step, ended in rounds
    ]


@pytest.mark.parametrize("name", PROCGEN_GAMES)
def test_later_episodes_of_shared_pools_restore_exactly(name, monkeypatch):
    """Nothing of a copy's earlier episodes may show in a later one, or decide its level."""
    monkeypatch.setattr(procgen, "_EPISODES_PER_POOL", 3)
    game, actions = (
        create_procgen_environment(name),
        np.random.default_rng(0).integers(15, size=(300, 6)),
    )
    with open_pool(game, 6, limit=60) as envs:
        envs.restart([0])
        play(envs, actions[:150])
        state, expected = envs.get_state(), play(envs, actions[150:])
        envs.set_state(state)
        assert play(envs, actions[150:]) == expected
    monkeypatch.setattr(procgen, "_LANES_PER_POOL", 4)
    with open_pool(game, 6, limit=60) as envs:
        envs.restart([1])
        envs.set_state(state)
        assert play(envs, actions[150:]) == expected
    levels = [level for _, ended in expected for level, _ in ended]
    assert len(set(levels)) == len(levels) >= 12


def test_miners_exit_is_shut_at_the_first_step():
    """The game itself leaves it open in a new copy, and after a win."""
    with open_pool(create_procgen_environment("miner", 1, 1535344467)) as envs:
        envs.restart([0])
        start = envs.snapshot(0)
        assert not advance(envs, 1)[0].is_last[0]
        envs.restart([0], [start])
        assert not advance(envs, 1)[0].is_last[0]


def test_many_lanes_need_few_threads_and_a_restart_repeats_their_levels():
    threads, actions = psutil.Process().num_threads(), np.zeros((4, 200), int)
    with open_pool(create_procgen_environment("starpilot"), 200, limit=1) as envs:
        envs.restart([0])
        first = play(envs, actions)
        envs.restart([0])
        assert play(envs, actions) == first
        assert psutil.Process().num_threads() - threads < 25


def test_a_level_times_out_without_terminating_and_a_launch_keeps_its_limit():
    with open_pool(create_procgen_environment("maze", 1, 3)) as envs:
        envs.restart([0])
        for _ in range(480):
            advance(envs, 4)
        envs.restart([0], [envs.snapshot(0)])
        (episode,) = [episode for _ in range(21) for episode in advance(envs, 4)[1]]
    assert (episode.length, episode.terminated, episode.level) == (20, False, 3)


@pytest.mark.parametrize("recipe", ["ppo", "ppg", "dqn", "rainbow", "sac"])
def test_a_time_out_is_terminal_in_the_shipped_recipes(recipe):
    bindings = ["create_procgen_environment.game_name = 'maze'"]
    with Config().extend([f"procgen/{recipe}.gin"], bindings).active():
        game = create_procgen_environment()
    with open_pool(game) as envs:
        envs.restart([0])
        steps = [advance(envs, 4)[0] for _ in range(500)]
    assert [step.is_terminal[0] for step in steps] == [False] * 499 + [True]
    assert steps[-1].score[0] == 0 and game.spec.max_episode_steps == 500


def levels_played(files, seed, for_evaluation, episodes):
    bindings = ["create_procgen_environment.game_name = 'bigfish'"]
    with Config().extend(["procgen/ppo.gin", *files], bindings).active():
        game = Setup().game
    with EnvPool(LaneSettings(game, 1, 1, for_evaluation=for_evaluation), 10, 0) as envs:
        envs.restart([seed])
        return {x.level for _ in range(episodes // 5) for x in advance(envs, 0)[1]}


def test_the_tracks_levels():
    assert levels_played(["procgen/generalisation.gin"], 0, False, 2000) == set(range(200))
    assert min(levels_played(["procgen/generalisation.gin"], 0, True, 50)) > 200
    first, second = (levels_played(["procgen/sample_efficiency.gin"], s, False, 50) for s in (0, 1))
    assert len(first | second) == 100


def test_a_resumed_run_equals_an_unbroken_one_and_keeps_to_its_budget(tmp_path):
    """It stops between rollouts and auxiliary phases, so both buffers must come back."""
    bindings = [
        *TINY_PPG,
        "Runner.step_budget = 850",
        "AuxiliaryPhase.num_epochs = 1",
        "procgen_lib.create_procgen_environment.num_levels = 5",
    ]
    train(tmp_path / "whole", SMALL_PPG, bindings)
    train(tmp_path / "pieces", SMALL_PPG, [*bindings, "Runner.num_iterations = 1"])
    train(tmp_path / "pieces", SMALL_PPG, [*bindings, "Runner.num_workers = 2"])
    metrics, episodes = results(tmp_path / "whole")
    assert results(tmp_path / "pieces") == (metrics, episodes)
    assert 846 < metrics[-1]["agent_steps"] <= 850 and metrics[-1]["ended_by"] == "step_budget"
    assert {e["level"] < 5 for e in episodes if e["phase"] == "train"} == {True}
    assert {e["level"] < 5 for e in episodes if e["phase"] == "eval"} == {False}

    video = tmp_path / "level.mp4"
    table = evaluate(tmp_path / "whole", num_episodes=1, iteration=1, level=77, video=video)
    assert (table["level"][0], table["iteration"][0]) == (77, 1)
    assert imageio_ffmpeg.count_frames_and_secs(video)[0] == table["length"][0] + 1
    with pytest.raises(UserError, match=r"only at \[1\]"):
        evaluate(tmp_path / "whole", iteration=0)

    write_report(tmp_path / "whole", game_groups=[(2, ["StarPilot"])])
    expected = (metrics[-1]["eval_average_return"] - 2.5) / (64 - 2.5)
    scores = pd.read_csv(tmp_path / "whole/report_files/normalised_scores.csv").iloc[-1]
    assert scores["Mean"] == scores["Weighted mean"] == pytest.approx(expected, abs=0.005)
    curve = pd.read_csv(tmp_path / "whole/report_files/procgen_score.csv")
    assert curve["evaluation"].iloc[-1] == pytest.approx(expected)


@pytest.mark.slow
def test_an_experiment_with_ppg_on_procgen(tmp_path):
    result = run_experiment(tmp_path, SMALL_PPG, [*TINY_PPG, *SHORT_EXPERIMENT])
    (stage,) = result.stages
    parent_levels = {e["level"] for e in results(tmp_path / "parent")[1] if e["phase"] == "train"}
    assert stage.memento.memento["num_start_states"] == len(parent_levels) > 5
    assert {episode["level"] for episode in results(tmp_path / "memento_1")[1]} <= parent_levels
    assert stage.continued.frames == pytest.approx(stage.memento.frames, abs=4)
    text = Page(tmp_path / "report.html").text
    assert "over the frozen parent" in text and "paper's measure" not in text
    assert "Memento over its parent" not in text  # That would be a mean over all levels.
    assert result.parent.interference["source"] == "fresh rollouts"


@pytest.mark.slow
def test_an_experiment_with_ppg_on_atari(tmp_path):
    bindings = [
        *TINY[3:-1],
        *SHORT_EXPERIMENT,
        "create_atari_environment.game_name = 'SpaceInvaders'",
        "AtariPreprocessing.screen_size = 20",
        "Runner.max_steps_per_episode = 150",
        "PPOAgent.rollout_steps = 16",
        "PPOAgent.minibatch_size = 32",
        "auxiliary_period = 3",
    ]
    result = run_experiment(tmp_path, ["atari/ppg.gin", "atari/small.gin"], bindings)
    (stage,) = result.stages
    assert min(stage.returns["memento"]) >= stage.memento.memento["start_score"] > 0
    assert stage.memento.metrics["train_auxiliary_kl"].iloc[0] > 0


@pytest.mark.parametrize(
    ("name", "agent"),
    [pytest.param("dqn", "JaxDQNAgent", marks=pytest.mark.slow), ("rainbow", "JaxRainbowAgent")],
)
def test_value_agents_train_on_procgen(name, agent, tmp_path):
    bindings = [*TINY, "min_replay_history = 500", "ReplayBuffer.batch_size = 4"]
    table = train(tmp_path, [f"procgen/{name}.gin", "procgen/small.gin"], bindings)
    assert table["updates"].iloc[-1] == 100 and table["train_loss"].iloc[-1] > 0


@pytest.mark.parametrize(
    "binding",
    [
        "PPOAgent.value_head = 'detached'",
        "PPOAgent.value_head = 'separate'",
        "AuxiliaryPhase.augmentation = None",
        "AuxiliaryPhase.dropout = 0",
        "PPOAgent.previous_action = False",
        "PPOAgent.adaptive_entropy = False",
        "NoOpPenalty.penalty = 0",
        "PPOAgent.reward_scaling = 'none'",
    ],
)
def test_an_ablation_is_one_binding(binding):
    config = Config().extend(SMALL_PPG, [*TINY_PPG, binding])
    with config.active():
        Setup()
        config.check_all_used()
        assert len(config.operative().differences(Config().extend(SMALL_PPG, TINY_PPG), [])) == 1


@pytest.mark.parametrize(("rate", "passes"), [(3e-3, True), (0, False)])
def test_a_learning_check_ends_the_run_or_fails_it(rate, passes, tmp_path):
    bindings = policy_bindings(
        "Chain",
        Runner__num_iterations=10,
        Runner__evaluation_steps=200,
        create_runner__schedule="continuous_train_and_eval",
        create_optimizer__learning_rate=rate,
        LearningCheck__min_return=0.9,
        LearningCheck__max_length=5,
    )
    arguments = command_line(
        "train", tmp_path, [], [*bindings, "Runner.learning_check = @LearningCheck"]
    )
    finished = run_python("-m", "dopamine_memento", *arguments)
    assert (finished.returncode == 0) == passes == (len(results(tmp_path)[0]) < 10)
    assert f"The check has {'passed' if passes else 'failed'}" in finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("agent", ["ppo", "ppg"])
def test_the_coinrun_check_passes(agent, seed, tmp_path):
    files = [f"procgen/{agent}.gin", "procgen/small.gin", "procgen/coinrun_check.gin"]
    assert (
        train(tmp_path, files, [f"Runner.seed = {seed}"])["ended_by"].iloc[-1] == "learning_check"
    )


@pytest.mark.slow
def test_the_coinrun_check_fails_without_learning(tmp_path):
    with pytest.raises(UserError, match="The check has failed"):
        train(
            tmp_path,
            [*SMALL_PPG, "procgen/coinrun_check.gin"],
            ["create_optimizer.learning_rate = 0"],
        )


def test_a_missing_extra_or_a_wrong_game_is_explained(monkeypatch):
    with pytest.raises(UserError, match="Did you mean starpilot"):
        create_procgen_environment("starpilt")
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(UserError, match=r"pip install '\.\[procgen\]'"):
        procgen._envpool.__wrapped__()


def test_procgen_does_not_bring_jax_into_a_worker():
    script = (
        "import sys, numpy; from dopamine_memento.envs.procgen import create_procgen_environment;"
        "create_procgen_environment().open(numpy.random.default_rng()).reset(True);"
        "print('jax' in sys.modules or 'jaxlib' in sys.modules)"
    )
    assert run_python("-c", script).stdout == "False\n"
