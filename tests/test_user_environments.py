"""Environments as users write them: their noise, their lanes, their frames and their limits."""

import itertools
import json
import random
import tracemalloc

import gin
import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.config.configuration import Config
from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.envs.gym import create_gym_environment
from dopamine_memento.envs.snapshots import verify_snapshots
from dopamine_memento.envs.tasks import Chain, Recall
from dopamine_memento.store import snapshots
from dopamine_memento.training.evaluation import play_episodes
from dopamine_memento.training.setup import Runner, Setup, create_game
from tests.helpers import advance, open_pool, run_python, task_bindings

SHARED_GENERATOR = np.random.default_rng(0)
SHARED_CHAIN = Chain()


class Congruential:
    """A generator of a kind that the library cannot know."""

    def __init__(self, seed):
        self.state = seed

    def random(self):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return self.state / 2**64


@gin.configurable
class Coins(gymnasium.Env):
    """A lock of `lock` steps, which action 1 opens, and then ten coins to guess."""

    observation_space = spaces.Box(0, 99, (1,))

    def __init__(self, source="np_random", lock=0):
        self.action_space = spaces.Discrete(2)
        self.source, self.lock = source, lock
        closed_over = np.random.default_rng(0)
        self.parts = {
            "generator": np.random.default_rng(0).random,
            "legacy": [np.random.RandomState(0)][0].rand,
            "python": random.Random(0).random,
            "closure": lambda: closed_over.random(),
            "unseeded": np.random.default_rng().random,
            "unknown, fixed": Congruential(1).random,
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        if self.source == "seeded at reset":
            self.parts[self.source] = np.random.RandomState(seed).rand
        elif self.source == "global, seeded at reset":
            np.random.seed(seed)
        elif self.source == "unknown":
            self.parts[self.source] = Congruential(seed or 0).random
        return np.zeros(1, np.float32), {}

    def toss(self):
        others = {
            "np_random": self.np_random.random,
            "space": self.action_space.sample,
            "global": np.random.random,
            "global, seeded at reset": np.random.random,
            "python global": random.random,
            "module": SHARED_GENERATOR.random,
        }
        return (self.parts | others)[self.source]() > 0.5

    def step(self, action):
        self.time += 1
        in_lock = self.time <= self.lock
        right = action == (1 if in_lock else self.toss())
        ended = self.time == self.lock + 10 or (in_lock and not right)
        return np.array([self.time], np.float32), float(right), bool(ended), False, {}


class SharedClock(Chain):
    clock = [0]  # noqa: RUF012

    def reset(self, **options):
        self.clock[0] = 0
        return super().reset(**options)

    def step(self, action):
        self.clock[0] += 1
        return self._observe(), self.clock[0], self.clock[0] > 5, False, {}


class Shows(gymnasium.Env):
    """Always shows one observation, pays at every step, and never ends."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, observation=None):
        self.observation_space = space
        self.observation = space.sample() if observation is None else observation

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 1.0, False, False, {}


def game_of(make):
    return create_game(Runner(create_environment_fn=make))


def setup_of(make, *bindings):
    config = Config().extend([], [b for b in task_bindings("Chain") if "MLP" not in b])
    config = config.extend([], bindings or ["JaxDQNAgent.network = @MLPTorso"])
    with config.set({"Runner.create_environment_fn": make}).active():
        return Setup()


def play(game, num_episodes, starts=(), num_lanes=8, num_workers=0, limit=1000, action=1):
    with open_pool(game, num_lanes, limit=limit, num_workers=num_workers) as envs:
        policy = lambda step: np.full(num_lanes, action)  # noqa: E731
        return play_episodes(envs, lambda _: policy, [0], starts, num_episodes)


def scores(episodes):
    return [episode.score for episode in episodes]


SOURCES = ["np_random", "generator", "legacy", "python", "closure", "unseeded", "space"]
SOURCES += ["seeded at reset", "global", "global, seeded at reset", "python global"]


@pytest.mark.parametrize("source", SOURCES)
def test_lanes_and_launches_have_their_own_noise_and_one_seed_repeats_it(source):
    game = game_of(lambda: Coins(source, lock=3))
    episodes = play(game, 64)
    assert len(set(scores(episodes[:8]))) > 2 and 1.2 < np.std(scores(episodes)) < 2
    assert scores(play(game, 64)) == scores(episodes)

    start = play(game, 1, limit=3)[0].plateau
    launched = play(game, 64, [start])
    assert start.step == 3 and np.mean(scores(launched)) == pytest.approx(3 + 5, abs=0.6)
    assert len(set(scores(launched[:8]))) > 2 and 1.2 < np.std(scores(launched)) < 2
    verify_snapshots([episode.plateau for episode in launched], game, 1)
    setup_of(lambda: Coins(source, lock=3)).check_environment(launches=True)


def test_the_users_own_global_streams_are_left_alone():
    np.random.seed(1), random.seed(1)
    expected = np.random.random(), random.random()
    np.random.seed(1), random.seed(1)
    play(game_of(lambda: Coins("global, seeded at reset")), 2)
    assert (np.random.random(), random.random()) == expected


def test_a_launch_of_format_1_reseeded_only_np_random_and_still_restores():
    game = game_of(lambda: Coins("seeded at reset"))
    emulator = game.open(np.random.default_rng(0))
    for _ in range(8):
        emulator.reset(power_on=False)
        for _ in range(9):
            emulator.step(1)
        emulator.load(emulator.save() | {"reseeds": [[0, 77]]}, fresh_noise=False)
        emulator.load(emulator.save(), fresh_noise=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SHARED_CHAIN, "returns the same Chain"),
        (lambda: wrappers.TimeLimit(SHARED_CHAIN, 5), "returns the same Chain"),
        (lambda: Coins("module"), "one generator of a module"),
        (SharedClock, "changes another"),
        (lambda: Coins("unknown, fixed"), "in the same way in every lane"),
    ],
)
def test_lanes_that_depend_on_each_other_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        setup_of(make).check_environment(launches=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wrappers.NormalizeObservation(Chain()), "cannot be restored.*NormalizeObs"),
        (lambda: wrappers.NormalizeReward(Chain()), "cannot be restored"),
        (lambda: Coins("unknown"), "replay the same noise.*np_random"),
        (lambda: Coins("unknown", lock=15), "replay the same noise"),
    ],
)
def test_what_only_memento_needs_is_refused_only_for_memento(make, message):
    setup = setup_of(make)
    setup.check_environment(launches=False)
    with pytest.raises(UserError, match=message):
        setup.check_environment(launches=True)


@pytest.mark.parametrize(
    "make",
    [Chain, Recall, lambda: gymnasium.make("CartPole-v1"), lambda: gymnasium.make("Blackjack-v1")],
)
def test_a_task_with_no_noise_or_noise_only_at_reset_can_be_launched(make):
    setup = setup_of(make)
    setup.check_environment(launches=True)
    start = play(setup.game, 1, limit=2)[0].plateau
    assert {episode.start_score for episode in play(setup.game, 8, [start])} == {start.score}


@pytest.mark.parametrize("name", ["MinAtar/Breakout-v1", "ALE/Pong-v5"])
def test_stock_games_get_fresh_sticky_actions_at_a_launch(name):
    game = create_gym_environment(name, {"obs_type": "ram"} if "ALE" in name else {})
    emulator, futures = game.open(np.random.default_rng(0)), set()
    emulator.reset(power_on=True)
    start = emulator.save()
    for _ in range(6):
        emulator.load(start, fresh_noise=True)
        outcomes = (emulator.step(1 + number % 2) for number in range(40))
        alive = itertools.takewhile(lambda outcome: not outcome.terminated, outcomes)
        futures.add(b"".join(outcome.frame.tobytes() for outcome in alive))
    emulator.load(emulator.save(), fresh_noise=False)
    assert len(futures) > 1


def test_minatars_held_action_is_part_of_a_state():
    game = create_gym_environment("MinAtar/Breakout-v1")
    played, other = (game.open(np.random.default_rng(0)) for _ in range(2))
    for number in range(60):
        played.reset(power_on=number == 0)
        played.step(1 + number % 2)
        other.load(state := played.save(), fresh_noise=False)
        del state["held_action"]  # As format 1 saved it.
        other.load(state, fresh_noise=False)


NOTEBOOK = """
import gin, gymnasium, numpy as np
from dopamine_memento.config.configuration import Config
from dopamine_memento.training.setup import Setup
from tests.helpers import advance, task_bindings

@gin.configurable
class Counter(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 99, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    def __init__(self, start=0):
        super().__init__()
        self.start = start
    def __deepcopy__(self, memo):
        raise AssertionError("A lane must not be a copy.")
    def reset(self, *, seed=None, options=None):
        self.count = self.start
        return np.array([self.count], np.float32), {}
    def step(self, action):
        self.count += 1
        return np.array([self.count], np.float32), 0, False, False, {}

@gin.configurable
def given(env):
    return env

@gin.register
def registered(start=0):
    return gymnasium.make("Counter-v0", start=start)

gymnasium.register("Counter-v0", Counter)
for name, *bindings in [
    ("Counter", "Counter.start = 5"),
    ("a/Counter", "Counter.start = 1", "a/Counter.start = 5"),
    ("given", "given.env = @a/Counter()", "a/Counter.start = 5"),
    ("registered", "registered.start = 5"),
]:
    for workers in (0, 1):
        sizes = task_bindings(name, Runner__num_workers=workers)
        with Config().extend([], [*sizes, *bindings]).active():
            setup = Setup()
        with setup.open_training_envs(2) as envs:
            envs.restart([0])
            assert advance(envs, 0)[0].observation.ravel().tolist() == [6, 6], (name, workers)
"""


def test_each_lane_calls_a_notebooks_function_with_its_bindings():
    finished = run_python("-c", NOTEBOOK)
    assert finished.returncode == 0, finished.stderr


def test_workers_change_nothing_in_an_environment_of_a_module():
    with Config().extend([], ["a/Coins.source = 'global'", "Coins.lock = 2"]).active():
        game = game_of(gin.get_configurable("a/Coins"))
    episodes = play(game, 16, num_workers=2)
    assert scores(episodes) == scores(play(game, 16)) and episodes[0].length == 12


def images(shape):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    return Shows(spaces.Box(0, 255, shape, np.uint8), image)


def test_convolutions_refuse_an_image_with_its_channels_first_and_name_the_remedy():
    make, network = lambda: images((3, 10, 10)), "JaxDQNAgent.network = @SmallTorso"
    setup_of(make).check_environment(launches=False)  # An MLP reads any order.
    with pytest.raises(UserError, match=r"GymObservations\.channels = 'first'"):
        setup_of(make, network).check_environment(launches=False)


@pytest.mark.parametrize("shape", [(3, 64, 64), (4, 20, 30), (16, 8, 8), (2, 20, 20, 3)])
def test_channels_that_come_first_are_noticed_and_moved(shape):
    with pytest.raises(UserError, match="channels first"):
        game_of(lambda: images(shape)).observations.check_layout("", shape)
    with Config().extend([], ["GymObservations.channels = 'first'"]).active():
        game = game_of(lambda: images(shape))
    game.observations.check_layout("", game.spec.frame_shape)
    frame = game.open(np.random.default_rng(0)).reset(power_on=True)
    np.testing.assert_array_equal(frame, np.dstack(list(images(shape).observation)))


@pytest.mark.parametrize("shape", [(10, 10, 4), (10, 10, 10), (7, 7, 20), (6, 7, 2), (20, 30)])
def test_images_with_their_channels_last_stay_as_they_are(shape):
    game = game_of(lambda: images(shape))
    game.observations.check_layout("", shape)
    assert game.spec.frame_shape == shape


class Mission(spaces.Space):
    """As MiniGrid's text."""


@pytest.mark.parametrize(
    "part",
    [Mission(), spaces.Sequence(spaces.Discrete(3)), spaces.Graph(spaces.Discrete(3), None)],
)
def test_an_observation_without_a_fixed_size_is_named(part):
    space = spaces.Dict(image=spaces.Box(0, 1, (2,)), extra=spaces.Tuple([part]))
    with pytest.raises(UserError, match=rf"\['extra'\]\[0\] is a {type(part).__name__}.*Filter"):
        game_of(lambda: Shows(space, {}))


def test_text_is_read_as_its_characters():
    game = game_of(lambda: Shows(spaces.Text(3, charset="ab"), "ab"))
    assert len(set(game.open(np.random.default_rng(0)).reset(power_on=True))) == 3


def test_a_video_of_minatars_floats_shows_the_game(tmp_path):
    bindings = task_bindings(
        "create_gym_environment",
        Runner__num_iterations=1,
        create_gym_environment__environment_name="MinAtar/Breakout-v1",
        create_gym_environment__options={"render_mode": "rgb_array"},
    )
    dm.train(tmp_path, [], bindings)
    dm.evaluate(tmp_path, num_episodes=1, video=tmp_path / "game.mp4")
    header, first, *_ = imageio_ffmpeg.read_frames(str(tmp_path / "game.mp4"))
    cells = np.frombuffer(first, np.uint8).reshape(*header["size"], 3)[20::40, 20::40]
    assert cells[1:3].min() > 100 and cells[5:9].max() < 20  # Bricks, and the space below them.
    screenshot = snapshots.load(tmp_path / "best_plateau.npz").screenshot
    assert screenshot.dtype == np.uint8 and screenshot[1].min() > 100


@pytest.mark.parametrize("atari", [False, True])
def test_the_cost_of_a_snapshot_does_not_grow_with_the_episode(atari):
    make = lambda: Shows(spaces.Discrete(2))  # noqa: E731
    game = create_atari_environment("Freeway") if atari else game_of(make)
    emulator = game.open(np.random.default_rng(0))
    emulator.reset(power_on=True)

    def save_after(steps):
        for action in itertools.islice(itertools.cycle([0, 1]), steps):
            emulator.step(action)
        tracemalloc.start()
        state, (size, _) = emulator.save(), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return state, size

    (early, small), (_, large) = save_after(10), save_after(1000)
    assert large < small + 1000
    emulator.load(early, fresh_noise=False)


@gin.configurable
def wrapped_atari(name="Pong"):
    return wrappers.FlattenObservation(gymnasium.make(f"ALE/{name}-v5", obs_type="ram"))


def test_wrapped_games_keep_their_names_and_their_old_snapshots(tmp_path):
    bindings = task_bindings("wrapped_atari", Runner__num_envs=1, Runner__num_iterations=1)
    dm.train(tmp_path, [], [*bindings, "Runner.training_steps = 13"])
    assert json.loads((tmp_path / "manifest.json").read_text())["game"] == "ALE/Pong-v5"
    snapshot = snapshots.load(tmp_path / "best_plateau.npz")
    with pytest.raises(UserError, match="plays ALE/Qbert-v5"):
        verify_snapshots([snapshot], game_of(lambda: wrapped_atari("Qbert")), 1)
    old = type(snapshot)(**vars(snapshot) | {"game": "AtariEnv"})
    assert verify_snapshots([old], game_of(wrapped_atari), 1)[0].game == "ALE/Pong-v5"


@pytest.mark.parametrize("wrap", [lambda env: env, wrappers.RecordEpisodeStatistics])
def test_a_launch_gets_a_new_time_limit_at_any_depth(wrap):
    game = game_of(lambda: wrap(wrappers.TimeLimit(Shows(spaces.Discrete(2), 0), 7)))
    (first,) = play(game, 1)
    (second,) = play(game, 1, [first.plateau])
    (third,) = play(game, 1, [second.plateau])
    assert first.length == second.length == third.length == game.spec.max_episode_steps == 7
    assert third.start_score > second.start_score > 0 and not third.terminated


def test_a_limit_beneath_a_frame_skip_counts_the_skipped_steps():
    limited = lambda: wrappers.TimeLimit(Shows(spaces.Box(0, 1, (1,))), 8)  # noqa: E731
    with open_pool(game_of(lambda: wrappers.MaxAndSkipObservation(limited(), 4))) as envs:
        envs.restart([0])
        assert [advance(envs, 0)[0].is_last[0] for _ in range(2)] == [False, True]
