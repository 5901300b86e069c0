import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dopamine_memento.agents.novelty import FrameNovelty
from dopamine_memento.losses import policy
from dopamine_memento.networks import augmentations
from dopamine_memento.rewards.no_op import NoOpPenalty
from dopamine_memento.rewards.scaling import DiscountedReturnScaler, FragmentScaler
from dopamine_memento.rewards.transforms import RewardChain
from tests.helpers import make_step


def test_advantages_for_termination_a_time_limit_and_a_running_episode():
    rewards = np.array([[1, 1, 1], [2, 2, 2], [99, 99, 0], [3, 3, 3.0]])
    values = np.array([[4] * 3, [2] * 3, [8] * 3, [6] * 3, [2] * 3])
    acted = np.array([[1, 1, 1], [1, 1, 1], [0, 0, 1], [1, 1, 1]], bool)
    terminated = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]], bool)
    advantages = policy.generalized_advantages(rewards, values, acted, terminated, 0.5, 0.5)
    assert advantages.T.tolist() == [[-2, 0, 0, -2], [-1, 4, 0, -2], [-1.34375, 2.625, -5.5, -2]]


def test_clipped_losses():
    ratio, advantage = jnp.array([1.5, 0.5, 1.5, 0.5, 1.1]), jnp.array([2, 2, -2, -2, 2])
    losses = policy.clipped_policy_loss(ratio, advantage, 0.2)
    np.testing.assert_allclose(losses, [-2.4, -1, 3, 1.6, -2.2], rtol=1e-6)
    values = jnp.array([2.0, 0.0, 1.1])
    np.testing.assert_allclose(policy.clipped_value_loss(values, 1, 3, 0.2), [3.24, 9, 3.61], 1e-6)
    np.testing.assert_allclose(policy.clipped_value_loss(values, 1, 3, None), [1, 9, 3.61], 1e-6)


def test_auxiliary_terms():
    old, new = jnp.log(jnp.array([0.5, 0.5])), jnp.log(jnp.array([0.9, 0.1]))
    assert policy.kl_divergence(old, new) == pytest.approx(math.log(5 / 3))
    assert policy.entropy(old) == pytest.approx(math.log(2))
    assert policy.auxiliary_value_loss(jnp.array([[1.0, 4.0]]), jnp.array([2.0])) == 2.5


def test_the_winners_reward_scaling():
    scaler = FragmentScaler(3, 0.5)
    acted = np.array([[1, 1, 0], [1, 0, 0]], bool)
    scaled = scaler.learn_and_scale(np.array([[4.0, 2, 99], [6, 99, 99]]), acted)
    first = 0.995 * (1 + 0.005 * 10**2)
    second = 0.995 * (first + 0.005 * 1.95**2)
    assert scaler.moments[:2] == pytest.approx([0.05 + 0.005 * 1.95, second])
    assert scaled[acted] == pytest.approx([4 / first**0.5, 2 / second**0.5, 6 / first**0.5])


def test_scaling_by_the_discounted_return():
    scaler = DiscountedReturnScaler(2, 0.5)
    acted = np.array([[1, 1], [1, 0], [1, 1]], bool)
    scaled = scaler.learn_and_scale(np.array([[2.0, 4], [2, 99], [0, 1]]), acted)
    returns = [2, 4, 3, 1.5, 1]
    assert scaler.moments == pytest.approx([np.mean(returns), np.var(returns), 5], rel=1e-3)
    assert scaled[0] == pytest.approx([2, 4], rel=1e-3)
    assert scaled[2] == pytest.approx([0, 1 / np.std(returns)], rel=1e-3)


def test_the_no_op_penalty():
    before = make_step(np.zeros(5), frame_digest=[7] * 5)
    after = make_step(
        np.zeros(5),
        frame_digest=[7, 8, 7, 7, 7],
        episode_step=[11, 11, 10, 11, 0],
        is_terminal=[False, False, False, True, False],
        is_first=[False, False, False, False, True],
        reward=[5, 5, 5, 5, 0],
    )
    assert RewardChain([NoOpPenalty(None)], clip=False)(before, after).tolist() == [4.9, 5, 5, 5, 0]


def test_novelty_counts_distinct_frames_within_episodes_and_skips_resets():
    novelty = FrameNovelty(1)
    for time, digest in [(0, 1), (1, 1), (2, 2), (3, 1), (0, 1), (1, 2)]:
        fields = {"episode_step": [time], "frame_digest": [digest], "is_first": [time == 0]}
        novelty.observe(make_step(np.zeros(1), **fields))
    expected = {"distinct_frames": np.mean([1 / 2, 2 / 3, 2 / 4, 2 / 2]), "no_op_rate": 1 / 4}
    assert novelty.pop() == pytest.approx(expected)


def naive_shift(stack, down, right):
    moved = np.zeros_like(stack)
    for y, x in np.ndindex(stack.shape[1:3]):
        if 0 <= y - down < stack.shape[1] and 0 <= x - right < stack.shape[2]:
            moved[:, y, x] = stack[:, y - down, x - right]
    return moved


@given(st.integers(-5, 5), st.integers(-5, 5), st.sampled_from([(2, 9, 7, 3), (4, 6, 6)]))
def test_a_shift_equals_a_naive_twin(down, right, shape):
    stack = np.random.default_rng(0).integers(1, 256, shape, np.uint8)
    shifted = augmentations.shift(stack, jnp.array([down, right]), 5)
    np.testing.assert_array_equal(shifted, naive_shift(stack, down, right))


def test_translation_moves_a_whole_stack_by_up_to_five_pixels():
    stack = np.random.default_rng(0).integers(1, 256, (2, 12, 12, 3), np.uint8)
    offsets = {naive_shift(stack, y - 5, x - 5).tobytes(): (y, x) for y, x in np.ndindex(11, 11)}
    moved = jax.jit(augmentations.translate)(jax.random.key(0), np.stack([stack] * 6000))
    drawn = np.array([offsets[image.tobytes()] for image in np.asarray(moved)])
    for axis in drawn.T:  # Both signs of zero are zero.
        np.testing.assert_allclose(np.bincount(axis) / 500, [1] * 5 + [2] + [1] * 5, atol=0.2)
    assert abs(np.corrcoef(drawn.T)[0, 1]) < 0.05
