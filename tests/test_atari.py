import collections
import dataclasses
import hashlib
import json

import ale_py
import cv2
import numpy as np
import pytest

from dopamine_memento.envs import atari
from dopamine_memento.envs.atari import AtariPreprocessing, create_atari_environment, unwrap_reward
from dopamine_memento.envs.games import ATARI_GAMES
from dopamine_memento.envs.snapshots import verify_snapshots
from dopamine_memento.messages import UserError
from dopamine_memento.store import snapshots
from tests.helpers import advance, open_pool, run_python


def play_on(emulator, rng, num_actions, steps=40):
    """A digest of what follows under fixed actions and fixed sticky noise."""
    rng.bit_generator.state = np.random.PCG64(5).state
    digest = hashlib.md5()
    for action in np.random.default_rng(6).integers(num_actions, size=steps):
        outcome = emulator.step(action)
        digest.update(outcome.frame.tobytes() + repr(outcome[1:]).encode())
        if outcome.terminated:
            break
    return digest.hexdigest() + emulator.save()["ram_digest"]


def future_of(snapshot):
    game, rng = create_atari_environment(snapshot.game), np.random.default_rng(0)
    emulator = game.open(rng)
    emulator.load(snapshot.emulator_state, fresh_noise=False)
    return play_on(emulator, rng, game.spec.num_actions)


class Played:
    """A game whose one lane is in the middle of its second episode, with that lane's emulator."""

    def __init__(self, name, steps):
        self.game = create_atari_environment(name)
        self.spec = self.game.spec
        envs = open_pool(self, stack_size=4, limit=steps + 1)
        envs.restart([0])
        for action in np.random.default_rng(0).integers(self.spec.num_actions, size=2 * steps + 2):
            advance(envs, action)
        self.snapshot = dataclasses.replace(envs.snapshot(0), screenshot=envs.screenshot(0))

    def open(self, rng, for_evaluation):
        self.rng, self.emulator = rng, self.game.open(rng, for_evaluation)
        return self.emulator

    def future(self):
        return play_on(self.emulator, self.rng, self.spec.num_actions)


@pytest.mark.parametrize(
    "games",
    [
        pytest.param(["Assault", "IceHockey", "Qbert", "YarsRevenge"], id="the hard cases"),
        pytest.param(ATARI_GAMES[:30], id="A-J", marks=pytest.mark.slow),
        pytest.param(ATARI_GAMES[30:], id="K-Z", marks=pytest.mark.slow),
    ],
)
def test_snapshots_restore_exactly_in_a_new_process(games, tmp_path):
    expected = {}
    for name in games:
        played = Played(name, 60)
        snapshots.save(played.snapshot, tmp_path / f"{name}.npz")
        expected[name] = played.future()
    script = (
        "import json, pathlib, sys; from tests.test_atari import future_of, snapshots;"
        "files = pathlib.Path(sys.argv[1]).iterdir();"
        "print(json.dumps({f.stem: future_of(snapshots.load(f)) for f in files}))"
    )
    assert json.loads(run_python("-c", script, tmp_path, check=True).stdout) == expected


@pytest.mark.parametrize(
    "name",
    [
        "Qbert",
        "Tetris",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ATARI_GAMES if name != "Qbert"),
    ],
)
def test_a_restore_is_exact_whatever_the_emulator_did_before(name):
    game, rng = create_atari_environment(name), np.random.default_rng(0)
    original, num_actions = game.open(rng), game.spec.num_actions
    for steps in (0, 1, 50):
        original.reset(power_on=False)
        for action in rng.integers(num_actions, size=steps):
            original.step(action)
        state, expected = original.save(), play_on(original, rng, num_actions)
        other = game.open(rng)
        for before in ("loading the ROM", "play", "a reset"):
            if before == "a reset":
                other.reset(power_on=False)
            other.load(state, fresh_noise=False)
            assert play_on(other, rng, num_actions) == expected, (steps, before)


def test_a_restore_is_exact_at_every_frame_of_yars_revenge():
    """Here some frames in the middle of a game leave more behind than ALE saves."""
    game = create_atari_environment("YarsRevenge", sticky_actions=False)
    game = dataclasses.replace(game, preprocessing=AtariPreprocessing(frame_skip=1))
    original, other = (game.open(np.random.default_rng(0)) for _ in range(2))
    original.reset(power_on=True)
    recent = collections.deque(maxlen=100)  # Frame 934 is one.
    for action in np.random.default_rng(0).integers(18, size=1000):
        state = original.save()
        original.step(action)
        recent.append((state, action, original.save()["ram_digest"]))
    for state, action, expected in recent:
        other.reset(power_on=True)
        other.load(state, fresh_noise=False)
        other.step(action)
        assert other.save()["ram_digest"] == expected


def test_the_suite_has_sixty_games():
    assert len(set(ATARI_GAMES)) == 60 and "Qbert" in ATARI_GAMES


def test_ten_thousand_restores_stay_right():
    played = Played("Qbert", 101)
    for _ in range(10_000):
        played.emulator.load(played.snapshot.emulator_state, fresh_noise=False)
    assert played.future() == future_of(played.snapshot)


def test_a_launch_shows_the_saved_frames_and_gets_new_noise_and_a_new_limit():
    played = Played("SpaceInvaders", 150)
    game, snapshot = played.game, played.snapshot
    assert snapshot.score > 0 and snapshot.frames[0].any()
    with open_pool(game, 2, stack_size=4, limit=40) as envs:
        step = envs.restart([1], [snapshot])
        for _ in range(2):
            np.testing.assert_array_equal(step.observation, [snapshot.frames] * 2)
            np.testing.assert_array_equal(envs.screenshot(0), snapshot.screenshot)
            assert step.is_first.all() and (step.score == snapshot.score).all()
            for number in range(40):
                step, episodes = advance(envs, 2 + number % 3)
            assert [(e.length, e.start_score) for e in episodes] == [(40, snapshot.score)] * 2
            assert (step.observation[0] != step.observation[1]).any()
            step, _ = advance(envs, 0)


@pytest.mark.parametrize("name", ["Qbert", "IceHockey", "Assault"])
def test_another_emulator_version_rebuilds_a_snapshot_or_refuses_it(name):
    played = Played(name, 80)
    game, snapshot = played.game, played.snapshot
    state = snapshot.emulator_state | {"emulator": "ale-py 0.0", "ale": b"another format"}
    (rebuilt,) = verify_snapshots([dataclasses.replace(snapshot, emulator_state=state)], game, 4)
    assert future_of(rebuilt) == future_of(snapshot)
    state["executed_actions"] = state["executed_actions"][:-7]
    with pytest.raises(UserError, match="cannot reproduce"):
        verify_snapshots([dataclasses.replace(snapshot, emulator_state=state)], game, 4)


def test_preprocessing_equals_a_naive_twin():
    game = create_atari_environment("SpaceInvaders", sticky_actions=False)
    emulator = game.open(np.random.default_rng(0))
    emulator.reset(power_on=True)
    twin = ale_py.ALEInterface()
    twin.setFloat("repeat_action_probability", 0)
    twin.loadROM(str(game.rom))
    twin.restoreState(ale_py.ALEState(emulator.save()["ale"]))
    total = 0
    for action in np.random.default_rng(1).integers(6, size=200):
        played = [
            (twin.act(twin.getMinimalActionSet()[action]), twin.getScreenGrayscale())
            for _ in range(4)
        ]
        pooled = np.maximum(played[2][1], played[3][1])
        outcome = emulator.step(action)
        assert outcome.reward == sum(reward for reward, _ in played)
        expected = cv2.resize(pooled, (84, 84), interpolation=cv2.INTER_AREA)
        np.testing.assert_array_equal(outcome.frame, expected)
        total += outcome.reward
    assert total > 0


def test_each_frame_repeats_the_held_action_a_quarter_of_the_time():
    emulator = create_atari_environment("Freeway").open(np.random.default_rng(0))
    emulator.reset(power_on=True)
    wanted = np.arange(1500) % 3
    for action in wanted:
        emulator.step(action)
    executed = np.frombuffer(emulator.save()["executed_actions"], np.uint8).reshape(-1, 4)
    codes = [action.value for action in (ale_py.Action.NOOP, ale_py.Action.UP, ale_py.Action.DOWN)]
    late = executed != np.array(codes)[wanted, None]
    np.testing.assert_allclose(late.mean(axis=0), 0.25 ** np.arange(1, 5), atol=0.03)


def test_resets_keep_the_variety_of_starts():
    for name in ("Assault", "IceHockey"):
        game = create_atari_environment(name, sticky_actions=False)
        emulator, starts = game.open(np.random.default_rng(0)), set()
        for episode in range(6):
            emulator.reset(power_on=episode == 0)
            for _ in range(50):
                emulator.step(0)
            starts.add(emulator.save()["ram_digest"])
        assert len(starts) > 2


def test_a_lost_life_ends_the_learners_episode_only_when_asked():
    game = create_atari_environment("Breakout")
    per_life = dataclasses.replace(game, preprocessing=AtariPreprocessing(4, True))
    for variant, expected_terminals in ((game, 1), (per_life, 5)):
        with open_pool(variant) as envs:
            envs.restart([0])
            terminals, episodes = 0, []
            while not episodes:
                step, episodes = advance(envs, 1)
                terminals += step.is_terminal[0]
        assert terminals == expected_terminals


@pytest.mark.parametrize(
    ("reward", "counter", "expected"),
    [
        (-999_900, 999_950, 100),
        (-99_975, 99_990, 25),
        (-9_500, -3_000, -9_500),  # Skiing's missed gates.
        (-1_000, 1_000, -1_000),
        (-1_000, 25_000, -1_000),
    ],
)
def test_a_rolled_over_counter_gives_the_true_reward(reward, counter, expected):
    assert unwrap_reward(reward, counter) == expected


@pytest.mark.parametrize("name", ["breakout", "Breakout", "ALE/Breakout-v5"])
def test_game_spellings(name):
    assert create_atari_environment(name).spec.game == "Breakout"
    assert atari.plain_game_name(name) == name


@pytest.mark.parametrize(
    ("suffix", "sticky"),
    [
        ("NoFrameskip-v4", False),
        ("NoFrameskip-v0", True),
        ("-v4", False),
        ("Deterministic-v4", False),
        ("-ram-v0", True),
        ("-ramNoFrameskip-v4", False),
    ],
)
def test_an_id_that_means_other_settings_is_refused_with_the_bindings_to_use(suffix, sticky):
    with pytest.raises(UserError, match=f"game_name = 'Breakout' and sticky_actions = {sticky}"):
        create_atari_environment(f"Breakout{suffix}")
    assert atari.plain_game_name(f"Breakout{suffix}") == "Breakout"


def test_each_mode_and_difficulty_is_a_game_of_its_own():
    def start(**flavour):
        game = create_atari_environment("SpaceInvaders", **flavour)
        with open_pool(game, limit=60) as envs:
            envs.restart([0])
            for _ in range(60):
                step, episodes = advance(envs, 1)
        return game, step.observation.tobytes(), episodes[0].plateau

    flavours = [{}, {"mode": 1}, {"difficulty": 1}, {"mode": 0, "difficulty": 0}]
    games, screens, plateaus = zip(*(start(**flavour) for flavour in flavours), strict=True)
    assert len(set(screens)) == 3 and screens[0] == screens[3]
    verify_snapshots([plateaus[1]], games[1], 1)
    verify_snapshots([plateaus[0]], games[3], 1)
    for snapshot, game in ((0, 1), (1, 0), (2, 0)):
        with pytest.raises(UserError, match=r"taken with create_atari_environment\.mode"):
            verify_snapshots([plateaus[snapshot]], games[game], 1)
    with pytest.raises(UserError, match=r"difficulty: SpaceInvaders has \[0, 1\], not 2"):
        create_atari_environment("SpaceInvaders", difficulty=2)


def test_wrong_games_are_named():
    with pytest.raises(UserError, match=r"game_name.*'Brekout'.*Breakout"):
        create_atari_environment("Brekout")
    with pytest.raises(UserError, match="no single-player"):
        create_atari_environment("Joust")
