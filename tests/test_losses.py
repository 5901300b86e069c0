import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dopamine_memento.agents.optimizers import create_optimizer
from dopamine_memento.agents.q_learning import CategoricalLoss, TDLoss
from dopamine_memento.losses import td


@pytest.mark.parametrize(
    ("penalty", "value", "expected"),
    [(td.huber, 2.0, 0.125), (td.huber, -0.5, 2.5), (td.squared, 2.0, 0.25), (td.squared, -0.5, 9)],
)
def test_td_loss(penalty, value, expected):
    loss = TDLoss(penalty)
    target = loss.target(jnp.array([3.0]), 1.0, 0.5)
    assert target == 2.5
    assert loss(jnp.array([value]), target) == pytest.approx(expected)


def test_categorical_loss():
    loss = CategoricalLoss(3, -1.0, 1.0)
    logits = jnp.log(jnp.array([0.2, 0.3, 0.5]))
    assert loss.q_values(logits) == pytest.approx(0.3)
    # The atoms move to 0.25, 0.75 and 1.25, which is clipped to 1.
    target = loss.target(logits, 0.75, 0.5)
    np.testing.assert_allclose(target, [0, 0.225, 0.775], atol=1e-6)
    assert loss(logits, target) == pytest.approx(-0.225 * math.log(0.3) - 0.775 * math.log(0.5))
    np.testing.assert_allclose(loss.target(logits, -0.25, 0.0), [0.25, 0.75, 0], atol=1e-6)


@given(st.floats(-12, 12), st.floats(0, 1), st.integers(0, 100))
def test_projection_equals_the_papers_loop(reward, discount, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(51))
    expected = np.zeros(52)
    for atom, probability in zip(np.linspace(-10, 10, 51), probabilities, strict=True):
        position = (np.clip(reward + discount * atom, -10, 10) + 10) / 0.4
        expected[int(position)] += probability * (1 - position % 1)
        expected[int(position) + 1] += probability * (position % 1)
    target = CategoricalLoss(51, -10.0, 10.0).target(jnp.log(probabilities), reward, discount)
    np.testing.assert_allclose(target, expected[:51], atol=2e-5)


def test_rmsprop_is_tensorflow_ones():
    optimizer = create_optimizer("rmsprop", 0.1, beta2=0.95, eps=0.01, centered=True)
    params = jnp.array(0.0)
    step, _ = optimizer.update(jnp.array(2.0), optimizer.init(params))
    square, mean = 0.95 + 0.05 * 4, 0.05 * 2
    expected = -0.1 * 2 / math.sqrt(square - mean**2 + 0.01)
    assert optax.apply_updates(params, step) == pytest.approx(expected)
