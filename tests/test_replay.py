import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dopamine_memento.interfaces import EnvSpec
from dopamine_memento.messages import UserError
from dopamine_memento.replay import frames, sum_tree
from dopamine_memento.replay.buffer import ReplayBuffer
from dopamine_memento.replay.frames import look_up, mirror_of
from dopamine_memento.replay.ring import StepLayout, StepRing
from dopamine_memento.replay.samplers import PrioritizedSamplingDistribution, UniformSampler
from tests.helpers import make_step

SPEC = EnvSpec("test", "test", "test", (1,), "int32", 5)
GAMMA = 0.9


def create_buffer(lanes=1, capacity=8, horizon=1, stack=1, sampler=UniformSampler, mirror=False):
    rng = np.random.default_rng(0)
    buffer = ReplayBuffer(
        StepLayout(SPEC, stack), lanes, horizon, sampler, rng, capacity, 4, mirror
    )
    buffer.allocate()
    return buffer


def random_lane(rng, lane, lanes, rounds, stack):
    """Steps as dicts. Each frame is its step's id + 1; a launch opens with negative frames."""
    steps = []
    for row in range(rounds):
        # Now and then an episode is cut with no last step, as by a resume that cannot restore it.
        first = not steps or steps[-1]["is_last"] or rng.random() < 0.03
        last = not first and rng.random() < 0.25
        opening = (-int(rng.integers(3)) * np.arange(1, stack)).tolist()
        reward = 0.0 if first else float(rng.integers(-3, 4))
        steps.append(
            {
                "stack": [*(opening if first else steps[-1]["stack"][1:]), row * lanes + lane + 1],
                "previous_action": rng.integers(5),
                "reward": reward,
                "score": 0.0 if first else steps[-1]["score"] + reward,
                "is_first": first,
                "is_last": last,
                "is_terminal": last and rng.random() < 0.5,
            }
        )
    return steps


def naive_transition(steps, row, horizon):
    total, length = 0.0, 0
    while length < horizon and not steps[row + length + 1]["is_first"]:
        total += GAMMA**length * steps[row + length + 1]["reward"] / 2
        length += 1
    if length == 0:
        return None
    end = steps[row + length]
    discount = 0.0 if end["is_terminal"] else GAMMA**length
    action = steps[row + 1]["previous_action"]
    return [*steps[row]["stack"], action, total, discount, *end["stack"], steps[row]["score"]]


def add_round(buffer, played, row):
    fields = {name: [steps[row][name] for steps in played] for name in played[0][0]}
    step = make_step(np.array(fields.pop("stack"), np.int32)[..., None], **fields)
    buffer.add(step, step.reward / 2)


def read_out(buffer, ids, horizon):
    batch = buffer.ring.transitions(ids, horizon, GAMMA)
    batch = look_up(batch, mirror_of(batch))
    first, last = batch.observation.frames[..., 0], batch.next_observation.frames[..., 0]
    scores = buffer.ring.read("score", ids)
    return np.column_stack([first, batch.action, batch.reward, batch.discount, last, scores])


@given(
    lanes=st.integers(1, 5),
    capacity=st.integers(1, 70),
    horizon=st.sampled_from([1, 3, 10]),
    stack=st.integers(1, 4),
    sampler=st.sampled_from([UniformSampler, PrioritizedSamplingDistribution]),
    seed=st.integers(0, 1000),
    mirror=st.just(False),
)
@example(lanes=1, capacity=64, horizon=3, stack=4, sampler=UniformSampler, seed=0, mirror=False)
@example(lanes=3, capacity=16, horizon=3, stack=4, sampler=UniformSampler, seed=1, mirror=True)
def test_replay_equals_a_naive_twin(lanes, capacity, horizon, stack, sampler, seed, mirror):
    rng, rounds = np.random.default_rng(seed), 90
    played = [random_lane(rng, lane, lanes, rounds, stack) for lane in range(lanes)]
    buffer = create_buffer(lanes, capacity, horizon, stack, sampler, mirror)
    for newest in range(rounds):
        add_round(buffer, played, newest)
        stop = newest + 1 - horizon
        expected = {
            row * lanes + lane: transition
            for row in range(max(0, stop - math.ceil(capacity / lanes)), stop)
            for lane in range(lanes)
            if (transition := naive_transition(played[lane], row, horizon))
        }
        assert buffer.transition_ids().tolist() == list(expected)
        assert np.count_nonzero(buffer.sampler.masses.leaves) == len(expected)
        assert buffer.can_sample == bool(expected)
        if expected:
            ids = np.append(buffer.sample(2)[0], list(expected) if newest % 9 == 0 else [])
            ids = ids.astype(int)
            found = read_out(buffer, ids, horizon)
            np.testing.assert_allclose(found, [expected[i] for i in ids], atol=1e-5)
            buffer.report_losses(ids, rng.random(len(ids)))


class LateMirror:
    """A device that reads what it was sent only when it is waited for."""

    def __init__(self):
        self.sent, self.read = [], 0

    def write(self, mirror, first_slot, flat):
        self.sent.append((flat, flat.copy()))
        return self

    def block_until_ready(self):
        for now, then in self.sent[self.read :]:
            np.testing.assert_array_equal(now, then)
        self.read = len(self.sent)


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_no_frame_is_rewritten_while_its_upload_may_be_running(rows, monkeypatch):
    ring, device = StepRing(StepLayout(SPEC, 2), 3, rows, on_device=True), LateMirror()
    monkeypatch.setattr(frames, "_write", device.write)
    rng = np.random.default_rng(0)
    for _ in range(60):
        stacks = rng.integers(10**6, size=(3, 2, 1), dtype=np.int32)
        ring.add(make_step(stacks, is_first=rng.random(3) < 0.05), np.zeros(3))
    device.block_until_ready()
    assert device.read > 60  # The episodes' first frames too.


def create_tree(size, root_fan_out):
    """A narrow root gives a small tree the levels of a large one."""
    with mock.patch.object(sum_tree, "_ROOT_FAN_OUT", root_fan_out):
        return sum_tree.SumTree(size)


ROOTS = [1, 5, sum_tree._ROOT_FAN_OUT]


@given(
    st.lists(st.sampled_from([0, 0, 1, 2, 7]), min_size=1, max_size=1200).filter(any),
    st.sampled_from(ROOTS),
)
def test_the_sum_tree_equals_a_cumulative_sum(masses, root):
    tree = create_tree(len(masses), root)
    tree.set(np.arange(len(masses)), np.array(masses))
    units = np.arange(sum(masses))
    expected = np.searchsorted(np.cumsum(masses), units, side="right")
    np.testing.assert_array_equal(tree.find((units + 0.5) / sum(masses)), expected)
    np.testing.assert_array_equal(tree.find(np.array([0.0, 1.0])), expected[[0, -1]])


@given(st.integers(0, 2**32), st.sampled_from(ROOTS))
def test_rounding_never_leads_the_sum_tree_to_an_empty_leaf(seed, root):
    rng = np.random.default_rng(seed)
    masses = 10.0 ** rng.uniform(-9, 9, 700) * (rng.random(700) < 0.1)
    tree = create_tree(len(masses), root)
    tree.set(np.arange(len(masses)), masses)
    edges = masses.cumsum() / masses.sum()
    fractions = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 2), [0, 1]])
    assert masses[tree.find(fractions)].min() > 0


@pytest.mark.parametrize("root", ROOTS)
def test_the_sum_tree_follows_changes_however_many_come_between_reads(root):
    rng, masses = np.random.default_rng(0), np.zeros(5000, int)
    tree = create_tree(len(masses), root)
    for _ in range(50):
        for _ in range(rng.integers(1, 4)):
            indices = rng.choice(len(masses), 40, replace=False)
            masses[indices] = rng.integers(4, size=40)
            tree.set(indices, masses[indices])
        units = np.arange(masses.sum())
        expected = np.searchsorted(masses.cumsum(), units, side="right")
        np.testing.assert_array_equal(tree.find((units + 0.5) / masses.sum()), expected)
        assert tree.total == masses.sum()


def add_plain_steps(buffer, count):
    for _ in range(count):
        buffer.add(make_step(np.ones((1, 1, 1), np.int32)), np.zeros(1))


def test_priorities_weights_and_frequencies():
    buffer = create_buffer(sampler=PrioritizedSamplingDistribution)
    add_plain_steps(buffer, 4)
    assert buffer.sampler.masses.leaves[:4].tolist() == [1, 1, 1, 0]
    buffer.report_losses(np.arange(3), np.array([1.0, 16.0, 0.25]))
    buffer.report_losses(np.array([1]), np.array([4.0]))
    add_plain_steps(buffer, 1)
    priorities = np.array([1, 2, 0.5, 4])  # The new item has the highest ever seen.
    ids, weights = buffer.sample(5000)
    np.testing.assert_allclose(np.bincount(ids.ravel()) / ids.size, priorities / 7.5, atol=0.01)
    assert (ids[:, 2:] == 3).all()  # It covers the last two of each batch's four slices.
    expected = np.sqrt(priorities[ids].min(axis=1, keepdims=True) / priorities[ids])
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


def test_uniform_sampling_ignores_losses():
    buffer = create_buffer()
    add_plain_steps(buffer, 5)
    buffer.report_losses(np.arange(4), np.array([100.0, 0, 0, 0]))
    ids, weights = buffer.sample(5000)
    np.testing.assert_allclose(np.bincount(ids.ravel()) / ids.size, 0.25, atol=0.01)
    assert (weights == 1).all()


def test_a_late_loss_does_not_reach_the_slots_next_owner():
    buffer = create_buffer(capacity=4, sampler=PrioritizedSamplingDistribution)
    add_plain_steps(buffer, 8)
    before = buffer.sampler.masses.leaves.copy()
    buffer.report_losses(np.arange(3), np.full(3, 9.0))
    np.testing.assert_array_equal(buffer.sampler.masses.leaves, before)


def test_a_buffer_too_big_for_the_machine_is_refused():
    spec = EnvSpec("test", "test", "test", (10_000, 10_000), "uint8", 2)
    buffer = ReplayBuffer(StepLayout(spec, 4), 1, 1, UniformSampler, np.random.default_rng(0))
    with pytest.raises(UserError, match=r"GB.*ReplayBuffer.max_capacity"):
        buffer.allocate()
