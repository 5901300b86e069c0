"""Noisy nets, duelling, double Q, SAC, the recurrent policy, DrAC, its bandit and Mixreg."""

import collections

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dopamine_memento as dm
from dopamine_memento import UserError, devices
from dopamine_memento.agents import regularisers
from dopamine_memento.agents.bandit import Bandit
from dopamine_memento.agents.sac import soft_value
from dopamine_memento.config.configuration import Config
from dopamine_memento.losses import policy
from dopamine_memento.memento.relay import Relay
from dopamine_memento.networks import layers
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay.ring import Transitions
from dopamine_memento.replay.rollouts import Minibatch, shuffled_blocks
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import make_step, policy_bindings, results, started, task_bindings
from tests.test_object_encoders import cswm_bindings, monet_bindings
from tests.test_options import SWITCHES, bindings_for
from tests.test_policy_agents import CELLS, flat

NO_EPSILON = ["JaxDQNAgent.epsilon_fn = @identity_epsilon", "JaxDQNAgent.epsilon_train = 0"]


@gin.configurable
class Spot(gymnasium.Env):
    """One step: the action that names the side of a bright spot pays 1."""

    observation_space = gymnasium.spaces.Box(0, 255, (6, 6, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._side = int(self.np_random.integers(2))
        return spot(self._side), {}

    def step(self, action):
        return spot(self._side), float(action == self._side), True, False, {}


def spot(side):
    frame = np.zeros((6, 6, 3), np.uint8)
    frame[2:4, 3 * side : 3 * side + 3, 0] = 255
    return frame


@gin.configurable
def redden_to_green(key, images):
    return jnp.roll(images, 1, axis=-1)


@gin.configurable
def mirror(key, images):
    return images[:, :, :, ::-1]


def with_biases(params, **biases):
    """A network of zeros, but for the biases of the named layers."""

    def value(path, leaf):
        name = "_".join(key.key for key in path[1:-1])
        return np.float32(biases[name]) if name in biases and leaf.ndim == 1 else leaf * 0

    return jax.tree.map_with_path(value, params)


def one_transition():
    cell = Inputs(CELLS.frames[:1])
    return Transitions(cell, np.array([1]), np.float32([1]), np.float32([0.5]), cell)


def test_a_noisy_layer_by_hand(monkeypatch):
    layer, x = layers.NoisyDense(2, 0.5), np.float32([[1, 2, 0, 0]])
    params = layer.init(jax.random.key(0), x, None)["params"]
    assert set(flat(params["deviation"])) == {0.25} and np.abs(flat(params["mean"])).max() < 0.5
    many = layer.apply({"params": params}, x.repeat(4000, axis=0), np.arange(4000))
    # E f(ε)² = √(2/π), once for the output's factor and once for the inputs'.
    spread = (2 / np.pi) ** 0.5
    np.testing.assert_allclose(many.var(axis=0), 0.25**2 * spread * (5 * spread + 1), rtol=0.1)

    params["mean"] = {"kernel": np.ones((4, 2)), "bias": np.array([0.0, 10])}
    monkeypatch.setattr(layers, "factorised_noise", lambda *_: jnp.array([2.0, -3, 9, 9, 1, -2]))
    assert layer.apply({"params": params}, x, None).tolist() == [[3, 13]]
    noisy = layer.apply({"params": params}, x, np.array([7]))
    assert noisy.tolist() == [[3 + 0.25 * (2 - 6 + 1), 13 + 0.25 * (2 - 6 + 1) * -2]]


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 12), (True, 1 + 0.5 * 8)])
def test_duelling_and_double_q_by_hand(double, target):
    agent, _ = started(
        task_bindings("Chain", JaxDQNAgent__dueling=True, JaxDQNAgent__double_dqn=double)
    )
    weights = agent.weights._replace(
        params=with_biases(agent.weights.params, head=[3, 1], state_value=[0]),
        target=with_biases(agent.weights.params, head=[1, 5], state_value=[10]),
    )
    assert agent.apply(weights.target, Inputs(CELLS.frames[:1])).q_values.tolist() == [[8, 12]]
    assert agent.targets(weights, one_transition()).tolist() == [[target]]


@pytest.mark.parametrize("scale", [0, 0.5])
def test_only_noisy_nets_explore_with_epsilon_zero(scale, tmp_path):
    bindings = task_bindings("Chain", JaxDQNAgent__noise_scale=scale, JaxDQNAgent__gamma=0.8)
    bindings = [binding for binding in bindings if "epsilon_decay_period" not in binding]
    agent, rounds = started([*bindings, *NO_EPSILON])
    for _ in range(24):
        next(rounds)
    ring, actions = agent.experience, collections.defaultdict(set)
    for step in ring.transition_ids(ring.rows[:-1]):
        actions[ring.inputs(step).frames.argmax()].add(ring.read("previous_action", step + 8))
    assert not agent.updates and max(map(len, actions.values())) == (2 if scale else 1)
    if scale:
        dm.train(tmp_path, [], [*bindings, *NO_EPSILON, "Runner.training_steps = 2000"])
        assert set(dm.evaluate(tmp_path, num_episodes=5)["length"]) == {4}


@pytest.mark.parametrize("settings", [{"noise_scale": 0.5}, {"noise_scale": 0.5, "lstm_units": 8}])
def test_noise_and_memory_are_the_same_in_acting_and_updating(settings):
    """With one minibatch a phase, every ratio must be 1; with no learning, every KL must be 0."""
    overrides = {"minibatch_size": 128, "num_epochs": 1, "ratio_clip": 1e-4} | settings
    overrides = {f"PPOAgent__{name}": value for name, value in overrides.items()}
    agent, rounds = started(policy_bindings("Recall", "ppg", Recall__length=6, **overrides))
    noises = set()
    for _ in range(16 * 9):
        next(rounds)
        noises.add(str(agent.noise))
    summary = agent.pop_summary()
    assert summary["clip_fraction"] == 0 and abs(summary["kl"]) < 1e-7 < summary["auxiliary_kl"]
    assert len(noises) == (10 if "noise_scale" in settings else 1)

    overrides |= {"create_optimizer__learning_rate": 0, "PPOAgent__minibatch_size": 40}
    agent, rounds = started(policy_bindings("Recall", "ppg", Recall__length=6, **overrides))
    for _ in range(16 * 9):
        next(rounds)
    assert abs(agent.pop_summary()["auxiliary_kl"]) < 1e-7


@pytest.mark.parametrize("noisy_value", [False, True])
def test_ppos_value_head_can_go_without_noise(noisy_value):
    noisy = {"PPOAgent__noise_scale": 0.5, "PPOAgent__noisy_value": noisy_value}
    agent, _ = started(policy_bindings("Chain", **noisy))
    heads = agent.weight_shapes.params["params"]
    assert "deviation" in heads["policy"] and ("deviation" in heads["value"]) == noisy_value


def test_the_lstm_equals_a_naive_twin_that_forgets_at_each_start():
    agent, _ = started(policy_bindings("Recall", PPOAgent__lstm_units=3))
    params, rng = agent.weights.params, np.random.default_rng(0)
    frames, memory = rng.normal(size=(8, 1, 2)), rng.normal(size=(2, 6))
    is_first = np.array([0, 0, 1, 0, 1, 0, 0, 0], bool)
    found = agent.apply(params, Inputs(frames, is_first=is_first, memory=memory)).memory

    dense = params["params"]["torso"]["Dense_0"]
    (gates,) = params["params"]["memory"].values()
    for step, frame in enumerate(frames[:, 0]):
        if step % 4 == 0:
            cell, hidden = np.split(memory[step // 4], 2)
        cell, hidden = cell * ~is_first[step], hidden * ~is_first[step]
        x = np.maximum(frame @ dense["kernel"] + dense["bias"], 0)
        i, f, g, o = (
            x @ gates[f"i{n}"]["kernel"]
            + hidden @ gates[f"h{n}"]["kernel"]
            + gates[f"h{n}"]["bias"]
            for n in "ifgo"
        )
        cell = cell / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        hidden = np.tanh(cell) / (1 + np.exp(-o))
        np.testing.assert_allclose(found[step], np.r_[cell, hidden], atol=1e-5)


def test_sequence_minibatches_hold_each_step_once_in_order_with_its_memory():
    agent, rounds = started(policy_bindings("Recall", "ppg"))
    for _ in range(33):
        next(rounds)
    ring, places = agent.experience, np.arange(32 * 8).reshape(32, 8)
    (block,) = shuffled_blocks(
        ring, range(32), 40, np.random.default_rng(0), places[::16, :, None], action=places
    )
    sequences = block.action.reshape(6, 3, 16)
    assert (np.diff(sequences) == 8).all()
    assert (block.observation.memory == sequences[..., :1]).all()
    assert sorted(block.action[block.mask]) == list(ring.transition_ids(range(32)))


@pytest.mark.parametrize(
    ("agent", "units"), [("ppo", 0), ("ppo", 16), pytest.param("ppg", 16, marks=pytest.mark.slow)]
)
def test_only_a_recurrent_policy_recalls(agent, units, tmp_path):
    overrides = {"PPOAgent__lstm_units": units, "Runner__training_steps": 4000}
    dm.train(tmp_path, [], policy_bindings("Recall", agent, **overrides))
    score = dm.evaluate(tmp_path, num_episodes=300)["return"].mean()
    assert score > 0.95 if units else 0.4 < score < 0.6


def test_a_stage_takes_over_from_the_relay_with_a_blank_memory():
    seen = []
    stages = [lambda _: lambda step: np.zeros(1, int)]
    stages.append(lambda _: lambda step: seen.append(step.is_first[0]) or np.ones(1, int))
    act = Relay(stages, [2], [0])
    for time in range(4):
        act(make_step([0], episode_step=[time], score=[time], is_first=[time == 0]))
    assert seen == [True, False]


def test_mixreg_by_hand():
    numbers = np.array([1.0, 5])
    batch = Minibatch(
        Inputs(np.uint8([[[0]], [[200]]]), previous_action=np.array([3, 4])),
        action=np.array([0, 1]),
        **dict.fromkeys(("value_target", "old_value", "advantage", "old_log_probability"), numbers),
    )
    mixed = regularisers.mix(batch, np.array([1, 0]), np.array([0.75, 0.5]))
    assert mixed.observation.frames.ravel().tolist() == [50, 100]
    for column in (mixed.value_target, mixed.old_value, mixed.advantage, mixed.old_log_probability):
        assert column.tolist() == [2, 3]
    assert (list(mixed.action), list(mixed.observation.previous_action)) == ([0, 1], [3, 4])

    many = jax.tree.map(lambda column: column.repeat(1000, axis=0), batch)
    advantages = regularisers.Mixreg().rewrite(jax.random.key(0), many).advantage
    assert (
        advantages[:1000].max() <= 3 <= advantages[1000:].min()
        and len(set(advantages.tolist())) > 500
    )


def test_mixreg_makes_the_value_linear_between_states():
    def bend(*bindings):
        settings = ["MLPTorso.hidden_units = (32, 32)", "PPOAgent.reward_scaling = 'none'"]
        agent, rounds = started([*policy_bindings("Chain"), *settings, *bindings])
        for _ in range(16 * 50):
            next(rounds)
        frames = np.float32([(a + b) / 2 for a in CELLS.frames for b in CELLS.frames])
        values = agent.apply(agent.weights.params, Inputs(frames)).value
        ends = np.diag(values := np.reshape(values, (4, 4)))
        return np.abs(values - (ends + ends[:, None]) / 2).mean()

    assert bend("PPOAgent.regulariser = @Mixreg") < bend() / 2


def test_dracs_penalty_by_hand_leaves_the_clean_prediction_alone():
    drac = regularisers.DrAC([mirror, redden_to_green], weight=0.1)
    batch = Minibatch(Inputs(spot(0)[None, None]), mask=np.ones(1))

    def predict(batch):
        green = batch.observation.frames[..., 1].sum() / (6 * 255)
        return Outputs(log_probabilities=np.log([[0.5, 0.5]]), value=3 * green[None])

    def penalty(value):
        clean = Outputs(log_probabilities=np.log([[0.25, 0.75]]), value=value[None])
        return drac.penalty(jax.random.key(0), 1, predict, batch, clean)[0]

    kl = 0.25 * np.log(0.5) + 0.75 * np.log(1.5)
    assert jax.value_and_grad(penalty)(1.0) == pytest.approx((0.1 * (kl + 2**2 / 2), 0))


def test_an_augmentations_bindings_do_not_outlast_their_run():
    def penalty(padding):
        drac = ["PPOAgent.regulariser = @DrAC", "DrAC.choices = [@crop, @crop]"]
        config = Config().extend([], [*policy_bindings("Spot", crop__padding=padding), *drac])
        batch = Minibatch(Inputs(np.array([[spot(0)]] * 4)), mask=np.ones(4))

        def predict(batch):
            brightness = batch.observation.frames.mean((1, 2, 3, 4))
            return Outputs(log_probabilities=np.zeros((4, 1)), value=brightness)

        with config.active():
            return regularisers.DrAC().penalty(jax.random.key(0), 0, predict, batch, predict(batch))

    assert penalty(0)[0] == 0 < penalty(3)[0]


def test_drac_makes_the_policy_invariant_to_its_augmentation():
    def divergence(weight):
        drac = ["PPOAgent.regulariser = @DrAC", "DrAC.choices = [@redden_to_green]"]
        agent, rounds = started([*policy_bindings("Spot", DrAC__weight=weight), *drac])
        scores = [episode.score for _ in range(16 * 25) for episode in next(rounds)[1]]
        assert np.mean(scores[-100:]) > 0.9
        frames, params = np.array([[spot(0)], [spot(1)]]), agent.weights.params
        clean, changed = (
            agent.apply(params, Inputs(x)) for x in (frames, redden_to_green(None, frames))
        )
        return policy.kl_divergence(clean.log_probabilities, changed.log_probabilities).mean()

    assert divergence(0.1) < divergence(0) / 10


def test_the_bandit_by_hand():
    bandit = Bandit(2, exploration=0.5, window=2)
    assert [bandit.choose(mean) for mean in (99, 0.1, 0.8, 0.2, -0.4)] == [0, 1, 1, 1, 0]
    assert bandit.upper_bound(0) == pytest.approx(0.1 + 0.5 * np.sqrt(np.log(5) / 2))
    assert bandit.upper_bound(1) == pytest.approx(-0.1 + 0.5 * np.sqrt(np.log(5) / 4))


@pytest.mark.parametrize("better", range(3))
def test_the_bandit_settles_on_the_better_arm(better):
    bandit, rng, arms = Bandit(3, 0.1, 10), np.random.default_rng(0), [0]
    for _ in range(300):
        arms.append(bandit.choose(0.2 * (arms[-1] == better) + rng.normal(0, 0.05)))
    assert arms[-200:].count(better) > 180


def test_ucb_drac_shuns_an_augmentation_that_hides_the_answer(tmp_path):
    drac = ["PPOAgent.regulariser = @DrAC", "DrAC.choices = [@mirror, @redden_to_green]"]
    overrides = {"DrAC__weight": 3.0, "Runner__training_steps": 2000, "DrAC__window_rollouts": 3}
    overrides["DrAC__exploration"] = 0.5
    bindings = policy_bindings("Spot", PPOAgent__reward_scaling="none", **overrides)
    last = dm.train(tmp_path, [], [*bindings, *drac]).iloc[-1]
    assert last["train_arm_1_share"] > 0.8 and last["train_average_return"] > 0.9


def sac_bindings(task="Chain", **overrides):
    dqn = task_bindings(task, **overrides)
    return [binding.replace("JaxDQNAgent", "SACAgent").replace("jax_dqn", "sac") for binding in dqn]


def test_sac_by_hand():
    agent, _ = started(sac_bindings(SACAgent__target_entropy_share=0.5))
    logits = np.log([0.25, 0.75])
    online = with_biases(
        agent.weights.params, first_critic_head=[1, 2], second_critic_head=[0, 6], actor_head=logits
    )
    online["params"]["log_temperature"] = np.log(np.float32(2))
    target = with_biases(online, first_critic_head=[4, 9], second_critic_head=[5, 8])
    weights = agent.weights._replace(params=online, target=target)
    entropy = -(0.25 * logits[0] + 0.75 * logits[1])
    expected = 1 + 0.5 * (0.25 * 4 + 0.75 * 8 + 2 * entropy)
    batch = one_transition()._replace(target=agent.targets(weights, one_transition()))
    assert batch.target[0, 0] == pytest.approx(expected)
    losses = agent.losses(online, batch)
    assert losses[0] == pytest.approx(((expected - 2) ** 2 + (expected - 6) ** 2) / 2)

    # Plain descent shows the gradient, and an importance of 0 leaves the critics' own loss out.
    agent.optax_optimizer = optax.sgd(1.0)
    weights = weights._replace(optimizer=agent.optax_optimizer.init(online))
    after, (_, statistics) = agent.update(weights, batch._replace(importance=0.0))
    gradients = jax.tree.map(np.subtract, online, after.params)["params"]
    assert statistics["policy_loss"] == pytest.approx(-(0.25 * 0 + 0.75 * 2 + 2 * entropy))
    assert gradients["log_temperature"] == pytest.approx(entropy - 0.5 * np.log(2))
    assert not flat([gradients["first_critic"], gradients["second_critic"]]).any()
    assert gradients["actor"]["head"]["bias"].all()
    assert soft_value(logits, np.zeros(2), 1) == pytest.approx(entropy)
    many = Inputs(CELLS.frames[:1].repeat(2000, axis=0), noise=np.arange(2000))
    actions = agent.act(online, many).action
    assert actions.mean() == pytest.approx(0.75, abs=0.03)


def test_sac_reaches_the_soft_values_of_its_learned_temperature(tmp_path):
    settings = {"gamma": 0.8, "update_period": 1, "initial_temperature": 0.2}
    settings |= {"target_entropy_share": 0.7, "epsilon_decay_period": 1}
    overrides = {f"SACAgent__{name}": value for name, value in settings.items()}
    last = dm.train(tmp_path, [], sac_bindings(Runner__training_steps=3000, **overrides)).iloc[-1]
    assert last["train_entropy"] == pytest.approx(0.7 * np.log(2), abs=0.02)
    with StoredRun(tmp_path).restored() as (setup, _):
        params = setup.agent.weights.params
        outputs = setup.agent.apply(params, CELLS)
    alpha, values = float(np.exp(params["params"]["log_temperature"])), np.zeros(5)
    for _ in range(200):  # Soft value iteration.
        q_values = np.c_[0.8 * values[:4], 0.8 * values[1:] + [0, 0, 0, 1]]
        values[:4] = alpha * np.logaddexp(*(q_values.T / alpha))
    assert alpha < 0.15
    np.testing.assert_allclose(outputs.critics, np.stack([q_values] * 2, -1), atol=0.02)
    best = np.exp((q_values - values[:4, None]) / alpha)
    np.testing.assert_allclose(jax.nn.softmax(outputs.logits), best, atol=0.06)


@pytest.mark.parametrize(
    ("name", "earlier"),
    [
        ("sac", {"SACAgent.initial_temperature": 1.0, "SACAgent.target_entropy_share": 0.98}),
        ("ppo_noisy", {"PPOAgent.noisy_value": None}),
    ],
)
def test_a_run_from_before_a_shipped_file_changed_keeps_its_settings(name, earlier):
    now = Config().extend([f"procgen/{name}.gin"])
    lines = [f"{key} = {value}" for key, value in earlier.items() if value is not None]
    stored = now.filter(lambda key: str(key) not in earlier).extend([], lines)
    assert now.differences(stored, ()) and not now.resuming(stored).differences(stored, ())


SIX_PARTS = {f"JaxRainbowAgent__{name}": True for name in ("dueling", "double_dqn")}
EVERY_POLICY_PART = [
    *policy_bindings("Spot", "ppg", PPOAgent__noise_scale=0.5, PPOAgent__lstm_units=4),
    "PPOAgent.regulariser = @DrAC",
    "DrAC.choices = [@cutout, @flip]",
    "AuxiliaryPhase.augmentation = @translate",
]
METHODS = {
    "rainbow": task_bindings(
        "Chain", "JaxRainbowAgent", JaxRainbowAgent__noise_scale=0.5, **SIX_PARTS
    ),
    "sac": sac_bindings(),
    "mixreg": [*policy_bindings("Chain"), "PPOAgent.regulariser = @Mixreg"],
    "noisy recurrent ucb-drac": EVERY_POLICY_PART,
    "recurrent": policy_bindings("Recall", "ppg", PPOAgent__lstm_units=4),
    "options": bindings_for("Recall", "ppg_options", **SWITCHES),
    "c-swm": cswm_bindings(),
    "monet": monet_bindings(),
}


SLOW_TO_COMPILE = ("noisy recurrent ucb-drac", "c-swm", "monet")


def marked(methods):
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW_TO_COMPILE)) for x in methods]


@pytest.mark.parametrize("method", SLOW_TO_COMPILE)
def test_the_larger_methods_resume_exactly(method, tmp_path):
    for name, lengths in (("unbroken", [2]), ("resumed", [1, 2])):
        for length in lengths:
            dm.train(tmp_path / name, [], [*METHODS[method], f"Runner.num_iterations = {length}"])
    assert results(tmp_path / "resumed") == results(tmp_path / "unbroken")


@pytest.mark.usefixtures("stand_in_figure_files")
@pytest.mark.parametrize("method", marked(METHODS))
def test_each_resumes_exactly_and_serves_memento_and_interference(method, tmp_path):
    dm.train(tmp_path / "unbroken", [], [*METHODS[method], "Runner.num_iterations = 3"])
    quick = ["Interference.num_updates = 2", "Interference.rollout_steps = 400"]
    quick += ["Interference.min_transitions = 9", "Interference.min_probes = 9"]
    quick += ["Experiment.memento_iterations = 1", "Experiment.num_episodes = 2"]
    experiment = dm.run_experiment(tmp_path / "both", [], [*METHODS[method], *quick])
    # The continued parent is a resumed copy.
    assert results(tmp_path / "both/continued_1") == results(tmp_path / "unbroken")
    assert experiment.parent.interference["loss_before"][0] > 0


@pytest.mark.parametrize("method", marked(["rainbow", "sac", "noisy recurrent ucb-drac"]))
def test_the_accelerators_path_learns_the_same(method, monkeypatch):
    def learned(accelerator):
        monkeypatch.setattr(devices, "on_accelerator", lambda: accelerator)
        owner = "PPOAgent" if "drac" in method else "ReplayBuffer"
        agent, rounds = started([*METHODS[method], f"{owner}.frames_on_device = {accelerator}"])
        for _ in range(65):
            next(rounds)
        assert agent.updates > 20
        return flat([agent.weights, agent.reward_moments])

    np.testing.assert_allclose(learned(True), learned(False), atol=1e-3)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["PPOAgent.regulariser = @DrAC"], "DrAC.choices needs images"),
        (["PPOAgent.regulariser = @Mixreg", "PPOAgent.lstm_units = 4"], "single steps"),
        (["PPOAgent.lstm_units = 4", "PPOAgent.minibatch_size = 8"], "whole sequence"),
        (["PPOAgent.lstm_units = 4", "PPOAgent.value_head = 'separate'"], "one network"),
        (["DrAC.weight = 1"], "would have no effect"),
    ],
)
def test_parts_that_do_not_fit_are_refused(bindings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        dm.train(tmp_path, [], [*policy_bindings("Chain"), *bindings])


ALTERNATIVES = {
    "coinrun_check": ["ppo_noisy", "ppg_options", "ppo_cswm", "ppo_monet"],
    "coinrun_check_cheap": [
        "dqn",
        "rainbow",
        "rainbow_noisy",
        "sac",
        "ppg_recurrent",
        "ppg_options",
        "ppo_noisy",
        "ppo_mixreg",
        "ppo_recurrent",
        "ppo_drac",
        "ppo_ucb_drac",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "check"), [(name, check) for check, names in ALTERNATIVES.items() for name in names]
)
def test_each_learns_a_level_of_coinrun_across_a_resume(name, check, tmp_path):
    files = [f"procgen/{file}.gin" for file in (name, "small", check)]
    # A busy machine must not fail it, so its budget is in steps.
    bindings = ["Runner.time_budget_seconds = None"]
    with pytest.raises(UserError, match="check has failed"):
        dm.train(tmp_path, files, [*bindings, "Runner.step_budget = 1000"])
    table = dm.train(tmp_path, files, [*bindings, "Runner.num_iterations = 12"])
    assert table["ended_by"].iloc[-1] == "learning_check"
