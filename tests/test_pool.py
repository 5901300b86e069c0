import os
import subprocess
import sys

import gymnasium
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dopamine_memento.envs.gym import GymGame, create_gym_environment
from dopamine_memento.envs.lane import LaneSettings
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.envs.snapshots import verify_snapshots
from dopamine_memento.interfaces import IDLE
from dopamine_memento.messages import UserError
from tests.helpers import advance, open_pool, run_python


class Scripted(gymnasium.Env):
    """Pays the given rewards, then terminates. It shows its step number, from 1."""

    observation_space = gymnasium.spaces.Box(0, 255, (1,), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, rewards):
        self.rewards = rewards

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.array([1]), {}

    def step(self, action):
        self.time += 1
        ended = self.time == len(self.rewards)
        return np.array([self.time + 1]), self.rewards[self.time - 1], ended, False, {}


class Unrepeatable(Scripted):
    observation_space = gymnasium.spaces.Box(0, 255, (8,), np.uint8)  # One byte could repeat.

    def reset(self, *, seed=None, options=None):
        return np.zeros(8, np.uint8), {}

    def step(self, action):
        return np.frombuffer(os.urandom(8), np.uint8), np.random.random(), False, False, {}


def test_steps_follow_rlds():
    with open_pool(Scripted([1, 0, 2]), stack_size=2) as envs:
        steps = [envs.restart([0])] + [advance(envs, 1)[0] for _ in range(5)]

    def column(name):
        return [getattr(step, name)[0].squeeze().tolist() for step in steps]

    assert column("observation") == [[0, 1], [1, 2], [2, 3], [3, 4], [0, 1], [1, 2]]
    assert column("reward") == [0, 1, 0, 2, 0, 1]
    assert column("score") == [0, 1, 1, 3, 0, 1]
    assert column("score_events") == [0, 1, 1, 2, 0, 1]
    assert column("previous_action") == [-1, 1, 1, 1, -1, 1]
    assert column("is_first") == [1, 0, 0, 0, 1, 0]
    assert column("is_last") == column("is_terminal") == [0, 0, 0, 1, 0, 0]


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=8), st.integers(1, 9))
def test_the_plateau_is_the_earliest_highest_state_that_is_not_terminal(rewards, limit):
    with open_pool(Scripted(rewards), limit=limit) as envs:
        envs.restart([0])
        for _ in range(min(limit, len(rewards))):
            step, episodes = advance(envs, 0)
    (episode,) = episodes
    scores = np.cumsum([0, *rewards])[: limit + 1]
    assert episode.terminated == step.is_terminal[0] == (len(rewards) <= limit)
    assert episode.score == scores[-1]
    eligible = scores[:-1] if episode.terminated else scores
    assert (episode.plateau.step, episode.plateau.score) == (eligible.argmax(), eligible.max())
    assert episode.plateau.frames.item() == eligible.argmax() + 1


def test_one_step_episodes_are_each_counted_once_and_idle_lanes_stay():
    with open_pool(Scripted([5]), num_lanes=3) as envs:
        envs.restart([0])
        lanes = [e.lane for _ in range(6) for e in advance(envs, [0, IDLE, 0])[1]]
    assert lanes == [0, 2] * 3


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_gymnasium_lanes_do_not_depend_on_workers_or_on_a_restore(name):
    game, actions = create_gym_environment(name), np.random.default_rng(0).integers(2, size=(60, 3))

    def play(envs, rounds):
        return np.array([advance(envs, row)[0].observation for row in rounds])

    with open_pool(game, 3) as envs:
        envs.restart([7])
        first, state = play(envs, actions[:30]), envs.get_state()
        second = play(envs, actions[30:])
    with open_pool(game, 3, num_workers=2) as envs:
        envs.restart([7])
        np.testing.assert_array_equal(play(envs, actions[:30]), first)
        envs.restart([8])
        assert (play(envs, actions[:30]) != first).any()
        envs.set_state(state)
        np.testing.assert_array_equal(play(envs, actions[30:]), second)


def test_a_launch_in_a_stochastic_environment_draws_new_noise_and_can_be_saved_again():
    game = create_gym_environment("FrozenLake-v1")
    with open_pool(game, 16) as envs:
        envs.restart([0])
        advance(envs, 3)
        start = envs.snapshot(0)
        envs.restart([1], [start])
        for _ in range(3):
            step, _ = advance(envs, 3)
        assert len(np.unique(step.observation, axis=0)) > 1
        later = envs.snapshot(5)
        np.testing.assert_array_equal(
            envs.restart([2], [later]).observation[0], step.observation[5]
        )


def test_an_unrepeatable_environment_refuses_snapshots_but_resumes_with_new_episodes():
    game = GymGame(lambda: Unrepeatable([]))
    with open_pool(game) as envs:
        envs.restart([0])
        advance(envs, 0)
        with pytest.raises(UserError, match="does not repeat"):
            verify_snapshots([envs.snapshot(0)], game, 1)
        envs.set_state(envs.get_state())
        assert advance(envs, 0)[0].is_first[0]


def test_continuous_actions_are_refused():
    with pytest.raises(UserError, match="discrete actions"):
        create_gym_environment("Pendulum-v1")


UNGUARDED_SCRIPT = """
import os, sys, time
import gymnasium, numpy as np
from dopamine_memento.envs.gym import GymGame
from dopamine_memento.envs.pool import EnvPool, LaneSettings

class DefinedInMain(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1e9, (2,))
    action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return np.array([os.getpid(), "jax" in sys.modules]), {}
    def step(self, action):
        time.sleep(600)

envs = EnvPool(LaneSettings(GymGame(DefinedInMain), 1, 10), 2, 2)
print(*envs.restart([0]).observation.astype(int).ravel(), flush=True)
envs.send(np.array([0, -1]))
time.sleep(600)
"""


@pytest.mark.parametrize("as_file", [True, False], ids=["script", "like a notebook"])
def test_workers_start_without_a_main_guard_and_die_with_their_parent(as_file, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    arguments = [script] if as_file else ["-c", UNGUARDED_SCRIPT]
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as parent:
        try:
            busy, busy_has_jax, idle, idle_has_jax = map(int, parent.stdout.readline().split())
            workers = [psutil.Process(busy), psutil.Process(idle)]
        finally:
            parent.kill()
    assert len({busy, idle, parent.pid}) == 3 and not busy_has_jax and not idle_has_jax
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_a_pool_beside_another_shares_its_workers_and_nothing_else():
    others = len(psutil.Process().children())
    with open_pool(Scripted([1] * 9), 2, num_workers=3) as first:
        settings = LaneSettings(GymGame(lambda: Scripted([2] * 9)), 1, 10)
        with EnvPool(settings, 4, 3, beside=first) as second:
            assert len(psutil.Process().children()) == others + 3
            first.restart([0])
            second.restart([0])
            advance(second, 0)
            assert advance(first, 0)[0].score.tolist() == [1, 1]
            assert advance(second, 0)[0].score.tolist() == [4] * 4
        assert advance(first, 0)[0].score.tolist() == [2, 2]
    assert len(psutil.Process().children()) == others


class ShowsItsProcess(Scripted):
    observation_space = gymnasium.spaces.Box(0, 1e9, (1,))

    def reset(self, **options):
        super().reset(**options)
        return np.array([os.getpid()]), {}


def workers_of(first_step):
    return [psutil.Process(int(pid)) for pid in first_step.observation.ravel()]


def test_a_dead_worker_is_an_error_and_not_a_hang():
    with open_pool(ShowsItsProcess([0] * 9), 2, num_workers=2) as envs:
        workers_of(envs.restart([0]))[1].kill()
        with pytest.raises(UserError, match="worker died"):
            advance(envs, 0)


def test_a_workers_error_is_heard_though_a_second_message_finds_it_gone():
    with open_pool(ShowsItsProcess([np.inf] * 9), 2, num_workers=1) as envs:
        worker, _ = workers_of(envs.restart([0]))
        envs.send(np.array([0, IDLE]))
        worker.wait(timeout=60)
        envs.send(np.array([IDLE, 0]))
        with pytest.raises(UserError, match="reward of inf"):
            envs.receive()


def test_a_hung_worker_is_an_error_and_is_ended():
    with open_pool(ShowsItsProcess([0] * 9), num_workers=1) as envs:
        (worker,) = workers_of(envs.restart([0]))
        # The pool's own setting would also limit the worker's start, which needs longer.
        envs._hosts._workers[0]._socket.settimeout(0.2)
        worker.suspend()
        with pytest.raises(UserError, match="worker_timeout_seconds"):
            advance(envs, 0)
    assert not psutil.pid_exists(worker.pid)


def test_importing_the_library_defines_no_flags_of_ours():
    script = (
        "import dopamine_memento.workflows.experiment, dopamine_memento.launchers.main;"
        "from absl import flags; print('base_dir' in flags.FLAGS)"
    )
    assert run_python("-c", script).stdout == "False\n"
