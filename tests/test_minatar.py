import copy

import minatar
import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento.envs.games import MINATAR_GAMES
from dopamine_memento.envs.minatar import create_minatar_environment
from dopamine_memento.envs.pictures import draw_planes
from dopamine_memento.envs.snapshots import verify_snapshots
from dopamine_memento.store import storage
from tests.helpers import advance, open_pool, results, run_python


@pytest.mark.parametrize("name", MINATAR_GAMES)
def test_a_game_equals_the_original_given_the_same_noise(name):
    emulator = create_minatar_environment(name).open(np.random.default_rng(3))
    twin = minatar.Environment(name)
    twin.random = twin.env.random = np.random.RandomState(np.random.PCG64(3))
    choices, ended, score = twin.minimal_action_set(), True, 0
    for number, action in enumerate(np.random.default_rng(0).integers(len(choices), size=3000)):
        if ended:
            twin.reset()
            np.testing.assert_array_equal(emulator.reset(number == 0) / 255, twin.state())
        outcome, (reward, ended) = emulator.step(action), twin.act(choices[action])
        assert (outcome.reward, outcome.terminated) == (reward, ended)
        np.testing.assert_array_equal(outcome.frame / 255, twin.state())
        score += reward
    assert score > 0 or name == "freeway"


@pytest.mark.parametrize("name", MINATAR_GAMES)
def test_a_stored_state_restores_exactly_and_each_launch_has_its_own_noise(name, tmp_path):
    game = create_minatar_environment(name)
    actions = np.random.default_rng(0).integers(game.spec.num_actions, size=400)
    with open_pool(game) as envs:
        envs.restart([0])
        for action in actions[:200]:
            advance(envs, action)
        storage.save_tree(tmp_path / "state.npz", envs.get_state())
        future = [advance(envs, action) for action in actions[200:]]
    with open_pool(game) as envs:
        envs.set_state(storage.load_tree(tmp_path / "state.npz"))
        for action, (expected, _) in zip(actions[200:], future, strict=True):
            np.testing.assert_array_equal(
                advance(envs, action)[0].observation, expected.observation
            )
    with open_pool(game, 16, limit=4) as envs:
        envs.restart([0])
        start = [advance(envs, 0) for _ in range(4)][-1][1][0].plateau
        envs.restart([1], verify_snapshots([start], game, 1))
        seen = np.stack([advance(envs, n % 3)[0].observation for n in range(20)], axis=1)
    assert len(np.unique(seen, axis=0)) > 1


@pytest.mark.parametrize("name", MINATAR_GAMES)
def test_a_saved_state_shares_nothing_with_the_game(name):
    emulator = create_minatar_environment(name).open(np.random.default_rng(0))
    emulator.reset(power_on=True)
    for action in np.random.default_rng(0).integers(3, size=100):
        state = emulator.save()
        expected = copy.deepcopy(state)
        emulator.step(action)
        emulator.load(state, fresh_noise=False)
        if emulator.step(action).terminated:
            emulator.reset(power_on=False)
        np.testing.assert_equal(state, expected)


def test_the_shortcuts_leave_the_original_package_alone():
    create_minatar_environment("space_invaders")
    assert minatar.Environment("space_invaders").env.act.__globals__["np"] is np


def test_a_picture_shows_the_last_kind_of_object_in_each_cell():
    picture = draw_planes(np.array([[[0, 0], [1, 0], [0, 1], [1, 1]]], bool))
    empty, first, second, both = picture[0].tolist()
    assert empty == [0, 0, 0] != first != second == both


def test_freeways_limit_is_its_own():
    game = create_minatar_environment("freeway")
    emulator = game.open(np.random.default_rng(0))
    emulator.reset(power_on=True)
    ends = [emulator.step(0).terminated for _ in range(game.spec.max_episode_steps)]
    assert ends[-2:] == [False, True]


def test_spellings():
    for name in ("space_invaders", "SpaceInvaders", "space-invaders", "MinAtar/SpaceInvaders-v1"):
        assert create_minatar_environment(name).spec.game == "space_invaders"
    with pytest.raises(dm.UserError, match="Did you mean seaquest"):
        create_minatar_environment("sequest")
    with pytest.raises(dm.UserError, match="all six actions"):
        create_minatar_environment("MinAtar/Breakout-v0")


def test_the_shipped_file_trains_and_workers_change_nothing(tmp_path):
    short = ["Runner.num_iterations = 1", "Runner.training_steps = 1000", "Runner.num_envs = 4"]
    short += ["Runner.evaluation_steps = 50", "JaxDQNAgent.min_replay_history = 400"]
    for workers in (0, 1):
        bindings = [*short, f"Runner.num_workers = {workers}"]
        table = dm.train(tmp_path / str(workers), ["minatar/dqn.gin"], bindings)
    assert table["updates"].iloc[-1] > 0 and results(tmp_path / "0") == results(tmp_path / "1")


def test_a_worker_loads_no_plotting_library():
    script = (
        "import sys, numpy; from dopamine_memento.envs.minatar import create_minatar_environment;"
        "create_minatar_environment().open(numpy.random.default_rng()).reset(True);"
        "print({'seaborn', 'matplotlib', 'jax'} & set(sys.modules))"
    )
    assert run_python("-c", script).stdout == "set()\n"
