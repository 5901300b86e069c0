import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dopamine_memento import UserError, devices
from dopamine_memento.agents.optimizers import linear_decay
from dopamine_memento.config.configuration import Config
from dopamine_memento.networks import torsos
from dopamine_memento.networks.convolutions import max_pool
from dopamine_memento.networks.heads import ValueNetwork, linear_head
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.training.setup import Setup
from tests.helpers import SMALL_RAINBOW


def online_params(gin_file, *bindings):
    with Config().extend([gin_file], bindings).active():
        return Setup().agent.weights.params["params"]


def count(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("gin_file", "parameters", "first_limit"),
    [
        ("atari/dqn.gin", 4_046_502, np.sqrt(6 / (256 + 2048))),
        ("atari/rainbow.gin", 4_200_402, np.sqrt(3 / np.sqrt(3) / 256)),
    ],
)
def test_published_sizes_and_initialisation(gin_file, parameters, first_limit):
    params = online_params(gin_file)
    assert count(params) == parameters
    first = params["torso"]["Conv_0"]
    assert np.abs(first["kernel"]).max() == pytest.approx(first_limit, rel=0.01)
    assert not first["bias"].any()


def test_twice_the_width_is_about_twice_the_parameters():
    ratio = count(online_params("atari/rainbow.gin", "create_torso.width = 2")) / 4_200_402
    assert ratio == pytest.approx(2, abs=0.05)


def test_bfloat16_rounds_the_torso_and_keeps_parameters_and_outputs_in_float32():
    agents = []
    for on in (False, True):
        with Config().extend(SMALL_RAINBOW, [f"create_torso.bfloat16 = {on}"]).active():
            agents.append(Setup().agent)
    frames = np.random.default_rng(0).integers(256, size=(4, 4, 84, 84), dtype=np.uint8)
    params = agents[1].weights.params
    exact, rounded = (agent.outputs_for(params, Inputs(frames)) for agent in agents)
    leaves = jax.tree.leaves([params, rounded.features, rounded.q_values])
    assert {leaf.dtype for leaf in leaves} == {np.dtype("float32")}
    assert 1e-4 < np.abs(rounded.features - exact.features).max() / exact.features.max() < 0.03


def test_stacks_become_channels_with_the_newest_last():
    stacks = np.random.default_rng(0).integers(256, size=(2, 3, 5, 4, 3), dtype=np.uint8)
    colour = np.concatenate(list(stacks.swapaxes(0, 1)), axis=-1) / 255
    np.testing.assert_allclose(torsos.to_input(stacks), colour, rtol=1e-6)
    np.testing.assert_allclose(torsos.to_input(stacks[..., 0]), colour[..., ::3], rtol=1e-6)


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize(
    ("torso", "strides", "padding"),
    [
        (torsos.NatureTorso, (4, 2, 1), "SAME"),
        (functools.partial(torsos.NatureTorso, padding="VALID"), (4, 2, 1), "VALID"),
        (torsos.SmallTorso, (5, 5), "SAME"),
    ],
)
@pytest.mark.parametrize("size", [(84, 84), (37, 50)])
def test_every_layer_variant_computes_plain_convolutions(
    torso, strides, padding, accelerator, size, monkeypatch
):
    monkeypatch.setattr(devices, "on_accelerator", lambda: accelerator)
    images = jax.random.uniform(jax.random.key(0), (17, *size, 4))
    variables = jax.jit(torso().init)(jax.random.key(1), images)

    def naive(variables):
        x, params = images, variables["params"]
        for number, stride in enumerate(strides):
            layer, layout = params[f"Conv_{number}"], ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, layer["kernel"], (stride, stride), padding, dimension_numbers=layout
            )
            x = jax.nn.relu(x + layer["bias"])
        return jax.nn.relu(x.reshape(17, -1) @ params["Dense_0"]["kernel"])

    expected = jax.jit(naive)(variables)
    assert jnp.abs(expected).max() > 0.05
    np.testing.assert_allclose(jax.jit(torso().apply)(variables, images), expected, atol=1e-5)


def test_impala_has_the_published_shape():
    shapes = jax.eval_shape(torsos.ImpalaTorso().init, jax.random.key(0), jnp.zeros((1, 64, 64, 3)))
    convolutions = 448 + 4 * 2320 + 4640 + 4 * 9248 + 5 * 9248
    assert count(shapes) == convolutions + (8 * 8 * 32 + 1) * 256


@pytest.mark.parametrize("size", [(8, 8), (7, 10), (1, 3)])
def test_max_pool_equals_flaxs_in_value_and_gradient_even_on_ties(size):
    x = jax.random.randint(jax.random.key(0), (2, *size, 3), -2, 2).astype(float)
    ours, our_gradient = jax.vjp(max_pool, x)
    theirs, their_gradient = jax.vjp(lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"), x)
    np.testing.assert_array_equal(ours, theirs)
    weights = jax.random.normal(jax.random.key(1), ours.shape)
    np.testing.assert_allclose(our_gradient(weights)[0], their_gradient(weights)[0], atol=1e-6)


def test_the_motion_torso_takes_grey_frames_alone():
    network = ValueNetwork(torsos.MotionTorso(), 2, torsos.XAVIER_UNIFORM, linear_head, 0)

    def shapes(*frame):
        inputs = Inputs(np.zeros((1, 4, *frame), np.uint8))
        return jax.eval_shape(network.init, jax.random.key(0), inputs)["params"]["torso"]

    assert shapes(48, 48)["Conv_0"]["kernel"].shape == (3, 3, 4, 16)
    with pytest.raises(UserError, match="needs grey frames"):
        shapes(48, 48, 3)


def test_a_linear_decay_keeps_its_last_rate():
    rates = [linear_decay(count, first=0.8, last=0.2, updates=3) for count in (0, 1, 3, 9)]
    np.testing.assert_allclose(rates, [0.8, 0.6, 0.2, 0.2], rtol=1e-6)
