"""C-SWM and MONet."""

import itertools

import flax.linen as nn
import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.agents.cswm import ContrastiveLoss, GraphNetwork
from dopamine_memento.agents.monet import MONetLoss, UNet, divide_attention
from dopamine_memento.losses.terms import BoundTerms
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.networks.torsos import XAVIER_UNIFORM
from dopamine_memento.networks.wrappers import InjectedHead
from dopamine_memento.replay.rollouts import Minibatch, shuffled_blocks
from tests.helpers import policy_bindings, started, task_bindings

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


def draw_blocks(positions):
    """[..., block, axis] to [..., 5, 5, block]."""
    rows, columns = (np.eye(5, dtype=np.float32)[positions[..., axis]] for axis in range(2))
    return np.einsum("...br,...bc->...rcb", rows, columns)


def move_blocks(positions, actions):
    moves = np.eye(2, dtype=int)[actions // 4][..., None] * MOVES[actions % 4][..., None, :]
    return np.clip(positions + moves, 0, 4)


@gin.configurable
class Blocks(gymnasium.Env):
    """Two blocks on a grid. Each action moves one, and moving the first down pays."""

    observation_space = gymnasium.spaces.Box(0, 1, (5, 5, 2))
    action_space = gymnasium.spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._positions = self.np_random.integers(5, size=(2, 2))
        return draw_blocks(self._positions), {}

    def step(self, action):
        self._positions = move_blocks(self._positions, np.array(action))
        return draw_blocks(self._positions), float(action == 0), False, False, {}


def draw_squares(rng, count):
    """Images of a bright square on a dark ground, and the squares' masks."""
    offsets = np.arange(8) - rng.integers(6, size=(2, count, 1))
    rows, columns = (offsets >= 0) & (offsets < 3)
    inside = rows[:, :, None] & columns[:, None]
    dark, bright = rng.uniform(0, 0.4, (2, count, 1, 1, 3)).astype(np.float32)
    return np.where(inside[..., None], 0.6 + bright, dark), inside


@gin.configurable
class Squares(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (8, 8, 3))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return draw_squares(self.np_random, 1)[0][0], {}

    def step(self, action):
        return draw_squares(self.np_random, 1)[0][0], float(action), False, False, {}


@gin.configurable(denylist=["name", "parent"])
class PixelAttention(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.relu(nn.Dense(16)(x)))


def with_network(bindings, name, **settings):
    kept = [binding for binding in bindings if "MLPTorso.hidden_units" not in binding]
    own = [f"{name}.{key} = {value}" for key, value in settings.items()]
    return [*(binding.replace("MLPTorso", name) for binding in kept), *own]


def cswm_bindings(base=None, **overrides):
    sizes = {"num_slots": 2, "slot_size": 2, "mask_filters": (16,), "mask_kernel_size": 1}
    sizes |= {"slot_filters": (), "slot_units": 64, "graph_units": 64, "splits_actions": True}
    bindings = with_network(base or policy_bindings("Blocks"), "CSWMTorso", **sizes | overrides)
    return [*bindings, "create_agent.loss_terms = [@ContrastiveLoss]"]


def monet_bindings(base=None, **overrides):
    sizes = {"num_slots": 2, "slot_size": 8, "attention": "@PixelAttention", "encoder_units": 64}
    sizes |= {"encoder_filters": (), "decoder_filters": (32, 32), "decoder_kernel_size": 1}
    bindings = with_network(base or policy_bindings("Squares"), "MONetTorso", **sizes | overrides)
    return [*bindings, "create_agent.loss_terms = [@MONetLoss]"]


def fit_the_term_alone(agent, batches):
    """Adam at 1e-3 on the agent's loss term, without its own loss. Returns the parameters."""
    params, adam = agent.weights.params, optax.adam(1e-3)

    def loss(params, batch, seed):
        terms = BoundTerms(agent, [(agent.loss_terms[0], None)], seed)
        batch = terms.rewrite(batch)
        return terms(params, batch, agent.apply(params, batch.observation))[0]

    @jax.jit
    def update(params, state, batch, seed):
        steps, state = adam.update(jax.grad(loss)(params, batch, seed), state)
        return optax.apply_updates(params, steps), state

    state = adam.init(params)
    for seed, batch in enumerate(batches):
        params, state = update(params, state, batch, seed)
    return params


def test_the_graph_network_equals_a_naive_twin():
    rng, network = np.random.default_rng(0), GraphNetwork(5, XAVIER_UNIFORM)
    slots, actions = rng.normal(size=(1, 3, 4)), rng.normal(size=(1, 3, 2))
    params = network.init(jax.random.key(0), slots, actions)["params"]
    params = jax.tree.map(lambda x: rng.normal(size=x.shape), params)

    def function(name, *parts):
        def dense(number, x):
            return x @ params[f"{name}_{number}"]["kernel"] + params[f"{name}_{number}"]["bias"]

        x, norm = dense(1, np.maximum(dense(0, np.hstack(parts)), 0)), params[f"{name}_norm"]
        return dense(2, np.maximum((x - x.mean()) / x.std() * norm["scale"] + norm["bias"], 0))

    z, found = slots[0], network.apply({"params": params}, slots, actions)[0]
    for i in range(3):
        messages = sum(function("edge", z[i], z[j]) for j in range(3) if j != i)
        expected = function("node", z[i], actions[0, i], messages)
        np.testing.assert_allclose(found[i], expected, atol=1e-4)


def test_the_contrastive_loss_by_hand():
    zeros = np.zeros((2, 2, 2))
    predicted = np.array([[[1, 2], [0, 1]], [[0, 0], [0, 0]]])
    others = np.array([[[0.5, 0], [0, 0]], [[3, 0], [0, 0]]])
    losses = ContrastiveLoss().losses(predicted, zeros, zeros, others)
    assert losses.tolist() == [(5 + 1) / 2 / 0.5 + (1 - 0.25 / 2 / 0.5), 0]


def test_a_minibatch_pairs_each_step_with_the_next_of_its_own_episode():
    agent, rounds = started(cswm_bindings(policy_bindings("Blocks", PPOAgent__rollout_steps=32)))
    for _ in range(30):
        next(rounds)
    ring, rng = agent.experience, np.random.default_rng(0)
    (block,) = shuffled_blocks(ring, range(30), 240, rng, with_next=True)
    before, after = (x.frames[block.mask, 0] for x in (block.observation, block.next_observation))
    positions = np.stack(np.divmod(before.reshape(-1, 25, 2).argmax(axis=1), 5), axis=-1)
    moved = move_blocks(positions, block.next_observation.previous_action[block.mask])
    assert len(before) == 8 * (30 - 2) and (draw_blocks(moved) == after).all()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("optimised")
def test_each_slot_comes_to_hold_one_blocks_position(seed):
    agent, _ = started([*cswm_bindings(), f"Runner.seed = {seed}"])
    rng = np.random.default_rng(seed)

    def batch():
        positions, actions = rng.integers(5, size=(128, 2, 2)), rng.integers(8, size=128)
        before, after = (
            draw_blocks(x)[:, None] for x in (positions, move_blocks(positions, actions))
        )
        following = Inputs(after, previous_action=actions)
        return Minibatch(Inputs(before), mask=np.ones(128), next_observation=following)

    params = fit_the_term_alone(agent, (batch() for _ in range(2000)))
    positions = np.reshape(list(itertools.product(range(5), repeat=4)), (-1, 2, 2))
    slots = agent.apply(params, Inputs(draw_blocks(positions)[:, None])).slots

    def r_squared(slot, block):
        known, wanted = np.c_[slots[:, slot], np.ones(len(slots))], positions[:, block]
        errors = wanted - known @ np.linalg.lstsq(known, wanted)[0]
        return 1 - errors.var(axis=0).sum() / wanted.var(axis=0).sum()

    fits = np.array([[r_squared(slot, block) for block in range(2)] for slot in range(2)])
    fits = fits if fits[0, 0] > fits[0, 1] else fits[::-1]
    assert np.diag(fits).min() >= 0.95 and np.diag(fits[::-1]).max() <= 0.05


def test_attention_by_hand_takes_a_share_of_what_is_left():
    scopes = []

    def three_quarters(x):
        scopes.append(np.exp(x[..., -1]).item())
        return jnp.full((1, 1, 1, 1), np.log(3))

    masks = np.exp(divide_attention(three_quarters, np.zeros((1, 1, 1, 3)), 3))
    assert masks.ravel() == pytest.approx([3 / 4, 3 / 16, 1 / 16])
    assert scopes == pytest.approx([1, 1 / 4])


@given(st.floats(-200, 200), st.integers(2, 5))
def test_masks_sum_to_one_and_their_logarithms_stay_finite(logit, count):
    log_masks = divide_attention(lambda x: logit + x[..., -1:], np.zeros((1, 1, 1, 1)), count)
    assert np.isfinite(log_masks).all() and np.exp(log_masks).sum() == pytest.approx(1, abs=1e-5)


def test_the_u_net_takes_frames_of_any_size():
    shape = jax.eval_shape(
        UNet((4,) * 5, (4,)).init_with_output, jax.random.key(0), jnp.ones((2, 84, 21, 4))
    )[0]
    assert shape.shape == (2, 84, 21, 1)


def test_monets_loss_by_hand():
    """Two slots, and two equal pixels of one channel."""

    def pixels(first, second):
        return np.broadcast_to(np.reshape([first, second], (1, 2, 1, 1)), (1, 2, 1, 2))

    outputs = Outputs(
        image=np.full((1, 1, 2, 1), 0.5),
        colours=pixels(0.5 - 0.09, 0.5 + 2 * 0.11)[..., None],
        log_masks=np.log(pixels(0.25, 0.75)),
        mask_logits=pixels(7.0, 7.0),
        slots=np.array([[[2.0], [0.0]]]),
        log_variances=np.log([[[1.0], [4.0]]]),
    )
    likelihood = 0.25 / 0.09 * np.exp(-1 / 2) + 0.75 / 0.11 * np.exp(-2)
    expected = {
        "reconstruction_loss": -2 * np.log(likelihood) / 4,
        "slot_kl": (2**2 / 2 + (4 - np.log(4) - 1) / 2) / 4,
        "mask_kl": 2 * (0.25 * np.log(0.5) + 0.75 * np.log(1.5)) / 4,
    }
    term = MONetLoss(weight=2, slot_kl_weight=0.3)
    loss, parts = term(None, Minibatch(None, mask=np.ones(1)), outputs)
    assert parts == pytest.approx(expected, rel=1e-4)
    assert loss == pytest.approx(2 * np.dot([1, 0.3, 0.5], list(expected.values())), rel=1e-4)


@pytest.mark.parametrize(
    ("attention", "seed"),
    [
        ("@PixelAttention", 0),
        *(pytest.param("@PixelAttention", seed, marks=pytest.mark.slow) for seed in (1, 2)),
        *(pytest.param(None, seed, marks=pytest.mark.slow) for seed in (0, 1)),
        pytest.param(
            None, 2, marks=[pytest.mark.slow, pytest.mark.xfail(reason="The U-Net reaches 0.63.")]
        ),
    ],
)
def test_one_mask_comes_to_be_the_figure(attention, seed):
    bindings = monet_bindings(attention=attention, attention_filters=(8, 16))
    agent, _ = started([*bindings, f"Runner.seed = {seed}"])
    rng = np.random.default_rng(seed)
    images, inside = draw_squares(rng, 200)

    def best_overlap(params):
        masks = np.asarray(agent.outputs_for(params, Inputs(images[:, None])).masks)
        np.testing.assert_allclose(masks.sum(axis=1), 1, atol=1e-5)
        return max(
            (mask & inside).sum() / (mask | inside).sum() for mask in masks.swapaxes(0, 1) > 0.5
        )

    def batch():
        return Minibatch(Inputs(draw_squares(rng, 16)[0][:, None]), mask=np.ones(16))

    before = best_overlap(agent.weights.params)
    after = best_overlap(fit_the_term_alone(agent, (batch() for _ in range(1000))))
    assert before < 0.9 <= after


def test_the_policys_gradient_reaches_monets_attention_and_not_its_decoder():
    agent, _ = started(monet_bindings())
    inputs = Inputs(draw_squares(np.random.default_rng(0), 2)[0][:, None])
    gradients = jax.grad(lambda x: agent.apply(x, inputs).logits.sum())(agent.weights.params)
    norms = {name: optax.tree.norm(x) for name, x in gradients["params"]["torso"].items()}
    assert {name for name, norm in norms.items() if not norm} == {"Conv_0", "Conv_1", "Conv_2"}
    assert norms["PixelAttention_0"] > 0


def test_an_injected_head_inherits_the_statistics_of_the_layers_that_it_doubles():
    agent, _ = started([*cswm_bindings(), "Remedies.refresh = True"])
    numbers = itertools.count(1)
    marked = jax.tree.map(lambda x: np.full(x.shape, next(numbers)), agent.weight_shapes)
    squares = optax.tree.get(InjectedHead.begin(marked).optimizer, "nu")
    old, new = squares["params"], squares["injected"]["params"]
    for theirs, ours in (
        (old["torso"]["Dense_2"], new["torso"]["Dense_0"]),
        (old["policy"], new["policy"]),
    ):
        assert (theirs["kernel"] == ours["kernel"]).all()


def test_slots_are_drawn_beside_the_frames_that_they_come_from(tmp_path):
    dm.train(tmp_path, [], [*monet_bindings(num_slots=3), "Runner.num_iterations = 1"])
    chart = dm.preview_slots(tmp_path, num_frames=2, period_steps=13)  # Past an episode's end.
    frame, *masks = (axes.images[0].get_array() for axes in chart.axes[4:8])
    expected = dm.load_policy(tmp_path).apply(Inputs(np.asarray(frame)[None, None])).masks[0]
    np.testing.assert_allclose(masks, expected, atol=1e-5)
    np.testing.assert_allclose(chart.numbers["mean_mask"][3:], expected.mean((1, 2)), atol=1e-5)
    with pytest.raises(UserError, match="num_frames"):
        dm.preview_slots(tmp_path, num_frames=0)
    assert set(dm.load_results(tmp_path)["variant"]) == {"PPO-MONet"}


def test_a_network_without_slots_cannot_be_drawn(tmp_path):
    dm.train(tmp_path, [], policy_bindings("Chain"))
    with pytest.raises(UserError, match="has no slots"):
        dm.preview_slots(tmp_path)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (cswm_bindings(policy_bindings("Chain")), "needs images"),
        (monet_bindings(policy_bindings("Chain")), "needs images"),
        (cswm_bindings(slot_filters=(4, 4)), "at least 7 pixels"),
        (cswm_bindings(num_slots=3), "8 actions equally among 3 slots"),
        ([*cswm_bindings(), "create_agent.loss_terms = [@MONetLoss]"], "@MONetTorso"),
        ([*monet_bindings(), "create_agent.loss_terms = [@ContrastiveLoss]"], "@CSWMTorso"),
        ([*cswm_bindings(), "PPOAgent.regulariser = @Mixreg"], "next observations"),
        (cswm_bindings(task_bindings("Blocks", JaxDQNAgent__update_horizon=3)), "must be 1"),
    ],
)
def test_parts_that_do_not_fit_are_refused(bindings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        dm.train(tmp_path, [], bindings)
