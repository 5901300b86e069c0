"""What holds for every agent: pure updates, layer norm, and explained parameters."""

import inspect
import re

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dopamine_memento.config.configuration import Config
from dopamine_memento.interfaces import EnvSpec
from dopamine_memento.networks import torsos
from dopamine_memento.replay.ring import StepLayout, StepRing
from dopamine_memento.replay.rollouts import Minibatch
from tests.helpers import make_step, policy_bindings, started, task_bindings


@pytest.mark.parametrize(
    "bindings",
    [
        task_bindings("Chain"),
        task_bindings("Chain", "JaxRainbowAgent", JaxRainbowAgent__noise_scale=0.5),
        [
            b.replace("JaxDQNAgent", "SACAgent").replace("jax_dqn", "sac")
            for b in task_bindings("Chain")
        ],
        [*policy_bindings("Chain"), "PPOAgent.regulariser = @Mixreg"],
    ],
    ids=["dqn", "rainbow", "sac", "ppo"],
)
def test_an_update_under_vmap_equals_two_separate_ones(bindings):
    agent, rounds = started(bindings)
    for _ in range(12):
        next(rounds)

    def batch_of(seed):
        rng = np.random.default_rng(seed)
        ids = rng.choice(agent.experience.transition_ids(range(8)), 16)
        steps = agent.experience.transitions(ids, 1, 0.9)._replace(seed=rng.integers(99, size=3))
        if hasattr(agent, "replay"):
            return steps
        numbers, half = rng.normal(size=16), np.full((16, 2), np.log(0.5))
        fields = (numbers, np.ones(16), half, -numbers, steps.action, numbers, half[:, 0])
        return Minibatch(steps.observation, *fields, entropy_weight=0.01, seed=seed)

    def learn(key, batch):
        return agent.update(agent.init(key), batch)

    given = [(jax.random.key(seed), batch_of(seed)) for seed in (0, 1)]
    both = jax.jit(jax.vmap(learn))(*jax.tree.map(lambda *pair: jnp.stack(pair), *given))
    apart = [jax.jit(learn)(*one) for one in given]
    for stacked, *pair in zip(*map(jax.tree.leaves, (both, *apart)), strict=True):
        np.testing.assert_allclose(stacked, pair, rtol=1e-4, atol=1e-6)
    assert not np.allclose(*jax.tree.leaves(both[0].params)[-2])


@pytest.mark.parametrize(
    ("torso", "num_relus"),
    [
        (torsos.NatureTorso, 4),
        (torsos.SmallTorso, 3),
        (torsos.ImpalaTorso, 14),
        (torsos.MLPTorso, 2),
    ],
)
def test_layer_norm_comes_before_each_relu_of_every_torso(torso, num_relus):
    with Config().extend([], ["create_torso.layer_norm = True"]).active():
        network = torsos.create_torso(torso, torsos.XAVIER_UNIFORM)
    images = jax.random.normal(jax.random.key(0), (8, 20, 20, 2))
    variables = jax.jit(network.init)(jax.random.key(1), images)
    assert sum(name.startswith("LayerNorm") for name in variables["params"]) == num_relus
    small, large = (jax.jit(network.apply)(variables, scale * images) for scale in (10, 100))
    assert [np.mean(small**2), np.mean(large**2)] == pytest.approx([0.5, 0.5], abs=0.15)
    # Biases start at zero, so only a residual connection lets the input's scale through.
    assert np.allclose(small, large, atol=1e-2) == (torso is not torsos.ImpalaTorso)


def test_every_gin_parameter_is_explained_where_it_is_defined():
    Config().extend(["gym/dqn.gin"])
    unexplained = []
    for _, known in gin.config._REGISTRY.items():
        target = known.wrapped
        # The schedules of epsilon get their arguments from the agent.
        if not target.__module__.startswith("dopamine_memento.") or known.module == "dqn_agent":
            continue
        text = " ".join(owner.__doc__ or "" for owner in getattr(target, "__mro__", [target]))
        text = re.sub(rf"{target.__name__}\(.*", "", text)  # What a dataclass writes by itself.
        for name, parameter in inspect.signature(target).parameters.items():
            is_free = name in (known.allowlist or [name]) and name not in (known.denylist or ())
            if is_free and parameter.default is not parameter.empty:
                unexplained += [f"{known.name}.{name}"] * (not re.search(rf"\b{name}[`:]", text))
    assert not unexplained


@given(st.integers(0, 99), st.sampled_from([3, 400, 10**6]), st.sampled_from([8, 90]))
def test_any_number_of_start_states_keep_their_frames(seed, num_starts, num_rows):
    """More than the ring makes room for at first, and more than it holds at once."""
    rng, layout = np.random.default_rng(seed), StepLayout(EnvSpec("", "", "", (1,), "int32", 2), 3)
    ring, stacks = StepRing(layout, 4, num_rows), [np.zeros((4, 3, 1), np.int32)]
    for row in range(200):
        is_first = (rng.random(4) < 0.6) | (row == 0)
        stack = np.roll(stacks[-1], -1, axis=1)
        stack[is_first, :2] = -rng.integers(num_starts, size=(is_first.sum(), 1, 1))
        stack[:, 2] = row
        stacks.append(stack)
        ring.add(make_step(stack, is_first=is_first), np.zeros(4))
        if row == 120:
            saved, ring = ring, StepRing(layout, 4, num_rows)
            for old, new in zip(*(r.row_buffers(saved.rows) for r in (saved, ring)), strict=True):
                new[:] = old
            ring.set_state(saved.get_state())
        held = ring.rows[2:]
        expected = np.reshape(stacks[held.start + 1 :], (-1, 3, 1))
        np.testing.assert_array_equal(ring.inputs(ring.ids(held)).frames, expected)
    assert len(ring.get_state()["openings"]) <= 2 * 4 * (num_rows + 4)
