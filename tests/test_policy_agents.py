import functools

import jax
import numpy as np
import pytest

from dopamine_memento import UserError, devices, measure_interference, run_experiment, train
from dopamine_memento.agents.ppg import AuxiliaryPhase
from dopamine_memento.agents.ppo import PPOAgent
from dopamine_memento.config.configuration import Config
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.replay.compiling import compile_block
from dopamine_memento.replay.frames import FrameStore
from dopamine_memento.replay.rollouts import Minibatch, Rollout
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import policy_bindings, started
from tests.lowering import lower_block
from tests.test_interference import QUICK

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

CELLS = Inputs(np.eye(4, dtype=np.float32)[:, None])


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.mark.parametrize(
    ("agent", "head"),
    [
        ("ppo", "shared"),
        ("ppg", "shared"),
        *(pytest.param("ppg", head, marks=pytest.mark.slow) for head in ("detached", "separate")),
    ],
)
def test_agents_solve_a_chain_and_learn_its_values(agent, head, tmp_path):
    overrides = {"PPOAgent__value_head": head, "PPOAgent__reward_scaling": "none"}
    table = train(
        tmp_path, [], policy_bindings("Chain", agent, Runner__training_steps=4000, **overrides)
    )
    assert table["train_average_length"].iloc[-1] < 4.2
    with StoredRun(tmp_path).restored() as (setup, _):
        values = setup.agent.apply(setup.agent.weights.params, CELLS).value
    np.testing.assert_allclose(values, 0.8 ** np.arange(3, -1, -1), atol=0.03)


def test_the_first_ratio_of_each_policy_phase_is_one():
    """With one minibatch a phase, every ratio is a first one; auxiliary phases come between."""
    bindings = policy_bindings(
        "ConflictingCorridor",
        "ppg",
        PPOAgent__minibatch_size=128,
        PPOAgent__num_epochs=1,
        PPOAgent__ratio_clip=1e-5,
        PPOAgent__stack_size=3,
        PPOAgent__previous_action=True,
        AuxiliaryPhase__dropout=0.3,
    )
    agent, rounds = started(bindings)
    for _ in range(16 * 10):
        next(rounds)
    summary = agent.pop_summary()
    assert agent.updates == 10 + 2 * 2 * 4 and summary["auxiliary_kl"] > 0
    assert summary["clip_fraction"] == 0 and abs(summary["kl"]) < 1e-7
    assert abs(summary["policy_loss"]) < 1e-6  # Advantages are standardised over real steps.


def test_the_whole_policy_loss_and_both_gradient_clips():
    bindings = policy_bindings(
        "Chain", PPOAgent__max_gradient_element=1, PPOAgent__max_gradient_norm=2
    )
    agent, _ = started(bindings)
    clipped, _ = agent.clipping.update(
        gradient := np.array([9.0] * 4 + [-0.5] * 48), agent.clipping.init(gradient)
    )
    np.testing.assert_allclose(clipped, [0.5] * 4 + [-0.25] * 48)
    # A network of zeros has a uniform policy and values of 0.
    weights = agent.weights._replace(params=jax.tree.map(np.zeros_like, agent.weights.params))
    batch = Minibatch(
        CELLS,
        value_target=np.array([2.0, -1, 99, 99]),
        mask=np.array([True, True, False, False]),
        old_log_probabilities=np.log([[0.25, 0.75]] * 4),
        old_value=np.array([0.0, -1, 99, 99]),
        action=np.array([0, 1, 0, 0]),
        advantage=np.array([1.0, 3, 99, 99]),
        old_log_probability=np.log([0.25, 0.75, 0.25, 0.25]),
        entropy_weight=0.01,
        seed=0,
    )
    _, statistics = jax.jit(agent.update)(weights, batch)
    expected = -(1.2 * 1 + 2 / 3 * 3) / 2 + 0.25 * (4 + 1) / 2 - 0.01 * np.log(2)
    assert statistics["loss"] == pytest.approx(expected)
    _, statistics = jax.jit(functools.partial(AuxiliaryPhase().update, agent))(weights, batch)
    assert statistics["auxiliary_value_loss"] == pytest.approx((4 + 1) / 4)
    assert statistics["auxiliary_kl"] == pytest.approx(0.25 * np.log(0.5) + 0.75 * np.log(1.5))


def test_the_auxiliary_phase_lowers_the_value_error_while_the_policy_stays(monkeypatch):
    compile_for, seen = AuxiliaryPhase.compile_for, []

    def watched(agent, phase, rows):
        ring = agent.experience
        acted, targets = Rollout.read(ring, rows).acted, agent.value_targets
        before = agent.predict_stored(ring, rows, None, 1)
        phase(rows)
        after = agent.predict_stored(ring, rows, None, 1)
        changes = before.log_probabilities - after.log_probabilities
        kl = (np.exp(before.log_probabilities) * changes).sum(axis=-1)[acted].mean()
        seen.append((*(((p.value - targets) ** 2)[acted].mean() for p in (before, after)), kl))

    def compile_watched(settings, agent):
        return functools.partial(watched, agent, compile_for(settings, agent))

    monkeypatch.setattr(AuxiliaryPhase, "compile_for", compile_watched)
    overrides = {"PPOAgent__value_weight": 0, "AuxiliaryPhase__num_epochs": 6}
    _, rounds = started(policy_bindings("Chain", "ppg", **overrides))
    while not seen:
        next(rounds)
    ((error_before, error_after, kl),) = seen
    assert error_after < error_before / 3 and kl < 0.01


@pytest.mark.parametrize("scaling", ["fragment", "discounted_return"])
def test_the_reset_step_reaches_no_loss_or_statistic(scaling, monkeypatch):
    """Nonsense in place of what is recorded for a reset step changes nothing."""
    act, observe = PPOAgent.select_actions, PPOAgent.observe

    def act_with_nonsense(agent, step):
        (actions,) = act(agent, step)
        time = agent.experience.rows[-1] % 16
        agent.recorded.log_probabilities[time, step.is_last] = -7
        agent.recorded.value[time, step.is_terminal] = 1e4
        yield np.where(step.is_last, 1 - actions, actions)

    def learn():
        bindings = policy_bindings("ConflictingCorridor", "ppg", PPOAgent__reward_scaling=scaling)
        agent, rounds = started(bindings)
        steps = sum(next(rounds)[0] for _ in range(16 * 5))
        assert steps < 0.8 * 16 * 5 * 8
        return flat([agent.weights, agent.reward_moments]).tolist(), agent.pop_summary()

    clean = learn()
    monkeypatch.setattr(PPOAgent, "select_actions", act_with_nonsense)
    monkeypatch.setattr(
        PPOAgent, "observe", lambda a, step, r: observe(a, step, r + 500 * step.is_first)
    )
    assert learn() == clean


def test_the_entropy_weight_doubles_while_frames_repeat(tmp_path):
    overrides = {"PPOAgent__adaptive_entropy": True, "Runner__training_steps": 1500}
    table = train(tmp_path, [], policy_bindings("Chain", Runner__num_iterations=3, **overrides))
    assert table["train_entropy_weight"].iloc[0] > 0.011 and table["train_no_op_rate"].iloc[0] > 0.1
    assert table["train_entropy_weight"].iloc[-1] == pytest.approx(0.01)
    events = b"".join(path.read_bytes() for path in (tmp_path / "tensorboard").iterdir())
    tags = "Entropy Kl ClipFraction ExplainedVariance ValueTargetDeviation NoOpRate GradientNorm"
    for tag in [*tags.split(), "ClippedGradientNorm", "GradientCosine"]:
        assert f"Train/{tag}".encode() in events


@pytest.mark.parametrize("head", ["shared", "detached", "separate"])
def test_only_a_shared_value_head_trains_the_policys_torso(head):
    agent, _ = started(policy_bindings("Chain", PPOAgent__value_head=head))

    def torso_gradient(field):
        def total(params):
            return agent.apply(params, CELLS)[field].sum()

        return flat(jax.grad(total)(agent.weights.params)["params"]["torso"])

    assert torso_gradient("value").any() == (head == "shared")
    assert torso_gradient("auxiliary_values").any()


def test_the_recipes_network():
    with Config().extend(["procgen/ppg.gin"]).active():
        agent = Setup().agent
    network, variables = agent.model, agent.weights.params
    torso = variables["params"]["torso"]
    assert torso["Conv_0"]["kernel"].shape == (3, 3, 6, 32)
    assert np.abs(torso["Conv_0"]["kernel"]).max() == pytest.approx(54**-0.5, rel=0.01)
    assert torso["Dense_0"]["kernel"].shape == (8 * 8 * 64 + 15, 256)
    assert variables["params"]["policy"]["kernel"].shape == (256 + 15, 15)

    frames = np.random.default_rng(0).integers(256, size=(4, 2, 16, 16, 3), dtype=np.uint8)
    inputs = Inputs(frames, previous_action=np.zeros(4, int))
    variables = jax.jit(network.init)(jax.random.key(0), inputs)

    @jax.jit
    def after_first_pool(**rngs):
        _, state = network.apply(variables, inputs, rngs=rngs, capture_intermediates=True)
        return state["intermediates"]["torso"]["Dropout_0"]["__call__"][0]

    factors = np.divide(after_first_pool(dropout=jax.random.key(1)), after_first_pool())
    assert np.ptp(factors, axis=(1, 2)).max() < 1e-5  # Whole channels go together.
    np.testing.assert_allclose(np.unique(factors.round(3)), [0, 1.111])


def test_the_accelerators_path_learns_the_same(monkeypatch):
    def learned(accelerator):
        monkeypatch.setattr(devices, "on_accelerator", lambda: accelerator)
        overrides = {"PPOAgent__frames_on_device": accelerator, "PPOAgent__stack_size": 2}
        agent, rounds = started(policy_bindings("Chain", "ppg", **overrides))
        for _ in range(16 * 9):
            next(rounds)
        return flat(agent.weights.params)

    np.testing.assert_allclose(learned(True), learned(False), atol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_both_phases_of_the_recipe_lower_for_accelerators(platform, monkeypatch):
    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    with Config().extend(["procgen/ppg.gin"]).active():
        agent = Setup().agent
        floats, ints = np.zeros((8, 1750), np.float32), np.zeros((8, 1750), np.int32)
        frames = FrameStore(agent.spec, 1, on_device=True).take(np.stack([ints] * 2, -1))
        inputs, old = Inputs(frames, floats, ints, ints == 0), np.stack([floats] * 15, -1)
        batches = Minibatch(inputs, floats, ints == 0, old, floats, ints, floats, floats)
        batches = batches._replace(entropy_weight=floats[:, 0], seed=ints[:, 0])
        auxiliary_block = compile_block(functools.partial(agent.auxiliary.update, agent))
        for block, loss in ((agent.update_block, "loss"), (auxiliary_block, "auxiliary_kl")):
            shapes = lower_block(block, agent.weight_shapes, batches, [], platform, 449_752)
            assert loss in shapes and set(shapes.values()) == {(8,)}


def test_memento_passes_the_plateau_with_ppo(tmp_path):
    overrides = {"Experiment__measure_interference": False, "Runner__training_steps": 5000}
    bindings = policy_bindings(
        "ConflictingCorridor", PPOAgent__entropy_weight=0.05, Memento__weights="random", **overrides
    )
    (stage,) = run_experiment(tmp_path, [], bindings).stages
    assert (
        np.mean(stage.returns["memento"]) > 7.5 and np.mean(stage.returns["continued_parent"]) < 5
    )


@pytest.mark.parametrize("second", [1, -1])
def test_interference_from_fresh_rollouts(second, tmp_path):
    overrides = {"TwoHalves__second": second, "PPOAgent__gamma": 0, "Runner__training_steps": 8}
    train(tmp_path, [], policy_bindings("TwoHalves", "ppg", **overrides))
    bindings = [*QUICK, "Interference.context_fn = @half", "Interference.rollout_steps = 3000"]
    measured = measure_interference(tmp_path, [], bindings)
    matrix = np.array(measured["relative_change"])
    assert measured["source"] == "fresh rollouts" and (np.diag(matrix) < -0.9).all()
    assert (np.sign(matrix[[0, 1], [1, 0]]) == -second).all()


def test_a_minibatch_larger_than_a_rollout_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"PPOAgent.minibatch_size \(999\) exceeds a rollout"):
        train(tmp_path, [], policy_bindings("Chain", PPOAgent__minibatch_size=999))
