import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dopamine_memento import train
from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.rewards import cts
from dopamine_memento.rewards.transforms import RewardChain
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import TINY_ATARI, make_step, results

MONTEZUMA = create_atari_environment("MontezumaRevenge")
ROOM_ADDRESS = 3


class NaiveCTS:
    """The published model, pixel by pixel in float64. Nodes are keyed by pixel and context."""

    def __init__(self):
        self.counts = collections.defaultdict(lambda: [0] * 8)
        self.weights = collections.defaultdict(lambda: (0.5, 0.5))
        self.frames = 0

    def predict(self, node, context, symbol, learn):
        counts = self.counts[node]
        output = p = (counts[symbol] + 1 / 8) / (sum(counts) + 1)
        if context:
            q = self.predict((*node, context[0]), context[1:], symbol, learn)
            w, rest = self.weights[node]
            output = w * p + rest * q
            if learn:
                alpha = 1 / (self.frames + 1)
                a = (1 - alpha) * w * p + alpha * rest * q
                b = (1 - alpha) * rest * q + alpha * w * p
                self.weights[node] = (a / (a + b), b / (a + b))
        counts[symbol] += learn
        return output

    def log_probability(self, image, learn):
        padded, total = np.pad(image, 1).tolist(), 0.0
        for y, x in np.ndindex(image.shape):
            context = (padded[y + 1][x], padded[y][x + 1], padded[y][x], padded[y][x + 2])
            symbol = padded[y + 1][x + 1]
            total += math.log(self.predict((y * len(image) + x,), context, symbol, learn))
        return total

    def gain(self, image):
        self.frames += 1
        before = self.log_probability(image, learn=True)
        return self.log_probability(image, learn=False) - before

    def to_model(self):
        counts, log_odds, _ = map(np.array, cts.create_model())

        def index(node, nodes_a_tree):
            pixel, *context = node
            digits = int("0" + "".join(map(str, context)), 8)
            return pixel * nodes_a_tree + (8 ** len(context) - 1) // 7 + digits

        for node, own in self.counts.items():
            counts[index(node, 4681)] = own
        for node, (w, rest) in self.weights.items():
            log_odds[index(node, 585)] = math.log(w / rest)
        return cts.CTSModel(jnp.array(counts), jnp.array(log_odds), jnp.int32(self.frames))


def play(steps, room=None):
    emulator = MONTEZUMA.open(np.random.default_rng(0))
    emulator.reset(power_on=True)
    if room is not None:
        emulator._ale.setRAM(ROOM_ADDRESS, room)
    return [emulator.step(a).frame for a in np.random.default_rng(1).integers(18, size=steps)]


def gains_of(model, images):
    return cts.update_in_order(model, np.array(images), np.ones(len(images), bool))[1]


def test_a_fresh_tree_gives_the_known_predictions():
    gains = gains_of(cts.create_model(size=1), np.full((3, 1, 1), 5))
    np.testing.assert_allclose(0.125 * np.exp(np.cumsum(gains)), [0.5625, 0.708333, 0.78125], 1e-5)


def test_real_frames_equal_a_naive_twin_when_fresh_and_after_5e7_steps():
    images = [cts.to_symbols(frame) for frame in play(40)]
    twin = NaiveCTS()
    expected = [twin.gain(image) for image in images[:25]]
    np.testing.assert_allclose(gains_of(cts.create_model(), images[:25]), expected, rtol=1e-4)

    # As if those frames had been seen two million times over.
    for counts in twin.counts.values():
        counts[:] = [count * 2_000_000 for count in counts]
    twin.frames = 50_000_000
    model = twin.to_model()
    later = [*images[10:14], *images[25:], cts.to_symbols(play(5, room=0)[-1]), *[images[10]] * 3]
    expected = np.array([twin.gain(image) for image in later])
    model, gains = cts.update_in_order(model, np.array(later), np.ones(len(later), bool))
    np.testing.assert_allclose(gains, expected, rtol=2e-3, atol=1e-8)
    aged = twin.to_model()
    assert jnp.array_equal(model.counts, aged.counts) and model.frames == aged.frames
    np.testing.assert_allclose(model.log_odds, aged.log_odds, atol=1e-3)


def test_gains_far_below_float32_resolution_are_right():
    """Two screens have each been seen 2.5e7 times, and every node has settled on itself."""
    twin, images = NaiveCTS(), [cts.to_symbols(frame) for frame in play(20)[::19]]
    for image in images:
        twin.gain(image)
    for counts in twin.counts.values():
        counts[:] = [count * 25_000_000 for count in counts]
    twin.weights.update(dict.fromkeys(twin.weights, (1 - 1e-7, 1e-7)))
    twin.frames = 50_000_000
    gains = gains_of(twin.to_model(), images * 2)
    expected = [twin.gain(image) for image in images * 2]
    assert 0 < min(expected) < max(expected) < 1e-4
    np.testing.assert_allclose(gains, expected, rtol=1e-3)


def rewards_for(chain, frames, raw=0, is_first=False):
    before = make_step(np.array(frames)[:, None])
    fields = {"reward": raw, "is_first": is_first}
    after = make_step(
        np.zeros(len(frames)), **{k: np.broadcast_to(v, len(frames)) for k, v in fields.items()}
    )
    return chain(before, after)


def test_the_bonus_falls_on_a_repeated_screen_and_jumps_in_a_new_room():
    chain = RewardChain([cts.CTSBonus(MONTEZUMA.spec)], clip=True)
    first_room, next_room = play(5)[-1], play(5, room=0)[-1]
    assert (first_room != next_room).mean() > 0.1
    bonuses = rewards_for(chain, [first_room] * 1000 + [next_room])
    assert bonuses[0] == 1 and (np.diff(bonuses[:-1]) <= 0).all()
    assert bonuses[-2] < 1e-4 and bonuses[-1] > 1000 * bonuses[-2]


def test_lanes_update_in_order_and_a_final_frame_does_not():
    frames = play(4)
    assert cts.bonus(np.array([-1, math.log(5), 99]), 2) == pytest.approx(
        [0, 4, 2 * math.exp(12.5)]
    )
    together, apart = (RewardChain([cts.CTSBonus(MONTEZUMA.spec, 1e-7)], True) for _ in range(2))
    rewards = rewards_for(together, frames, [-5, 0, 0, 7], is_first=[False, True, False, False])
    alone = [rewards_for(apart, [frames[lane]])[0] for lane in (0, 2, 3)]
    np.testing.assert_allclose(rewards, [alone[0] - 1, 0, alone[1], 1], rtol=1e-5)
    assert all(jax.tree.leaves(jax.tree.map(jnp.array_equal, together.weights, apart.weights)))


def test_a_run_learns_from_the_bonus_keeps_it_out_of_scores_and_resumes_exactly(tmp_path):
    files = ["atari/rainbow_cts.gin", "atari/small.gin"]
    bindings = [
        *TINY_ATARI,
        "create_atari_environment.game_name = 'MontezumaRevenge'",
        "create_runner.schedule = 'continuous_train_and_eval'",
        "Runner.evaluation_steps = 1",
    ]
    train(tmp_path / "whole", files, bindings)
    train(tmp_path / "pieces", files, [*bindings, "Runner.num_iterations = 1"])
    train(tmp_path / "pieces", files, bindings)
    metrics, episodes = results(tmp_path / "whole")
    assert results(tmp_path / "pieces") == (metrics, episodes)
    assert {episode["return"] for episode in episodes} == {0}
    with StoredRun(tmp_path / "whole").restored() as (setup, checkpoint):
        setup.agent.allocate()
        checkpoint.fill(ring := setup.agent.experience)
        assert setup.rewards.weights[0].frames == metrics[-1]["agent_steps"]  # Not evaluation's.
    slots = np.arange(ring.num_slots)
    assert (ring.read("learning_reward", slots) > 0).mean() > 0.9
    assert not ring.read("score", slots).any() and not ring.read("score_events", slots).any()
