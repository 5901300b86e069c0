import jax
import numpy as np
import pytest
from scipy import signal

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.networks import augmentations as aug
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.replay.rollouts import Minibatch

KEY = jax.random.key(0)
FRAME = np.random.default_rng(0).integers(1, 256, (24, 24, 3), np.uint8)


def draws(augment, frame=FRAME, count=200, **options):
    return np.array(augment(KEY, jax.numpy.array([[frame]] * count), **options))[:, 0]


@pytest.mark.parametrize("augment", aug.SHIPPED, ids=lambda f: f.__name__)
def test_a_whole_sequence_changes_alike_and_sequences_differ(augment):
    images = jax.numpy.broadcast_to(FRAME, (8 * 3, 2, *FRAME.shape))
    batch = Minibatch(Inputs(images, memory=np.zeros((8, 1))))  # A memory for each sequence.
    batch = jax.jit(aug.apply_to, static_argnums=1)(batch, augment, KEY)
    changed = np.array(batch.observation.frames)
    assert changed.shape == images.shape and changed.dtype == np.uint8
    sequences = changed.reshape(8, 6, -1)
    assert (sequences == sequences[:, :1]).all() and (changed != images).any()
    assert (len(np.unique(sequences, axis=0)) > 1) == (augment is not aug.greyscale)


def test_crops_flips_and_rotations_are_exactly_the_possible_ones():
    padded = np.pad(FRAME, [(1, 1), (1, 1), (0, 0)], "edge")
    for drawn, possible in (
        (draws(aug.crop, padding=1), [padded[i : i + 24, j : j + 24] for i, j in np.ndindex(3, 3)]),
        (draws(aug.flip), [FRAME, np.fliplr(FRAME)]),
        (draws(aug.rotate), [np.rot90(FRAME, turns) for turns in range(4)]),
    ):
        assert {frame.tobytes() for frame in drawn} == {frame.tobytes() for frame in possible}


@pytest.mark.parametrize("augment", [aug.cutout, aug.colour_cutout])
def test_a_cutout_is_one_box_of_one_colour(augment):
    sides, colours = set(), set()
    for frame in draws(augment, max_side=6):
        changed = (frame != FRAME).any(axis=-1)
        (colour,) = np.unique(frame[changed], axis=0)
        rows, columns = (np.ptp(places) + 1 for places in np.nonzero(changed))
        assert changed.sum() == rows * columns
        sides |= {rows, columns}
        colours.add(tuple(colour))
    assert sides == {2, 3, 4, 5, 6}
    assert colours == {(0, 0, 0)} if augment is aug.cutout else len(colours) > 190


def test_colours_by_hand():
    pixels = np.uint8([[[255, 0, 0], [0, 100, 100]]])
    assert draws(aug.greyscale, pixels, 1).tolist() == [[[[76] * 3, [70] * 3]]]
    red_and_black = np.array([[[[1.0, 0, 0], [0, 0, 0]]]])
    for factors, expected in (
        ((0.5, 1, 1, 0), [[0.5, 0, 0], [0, 0, 0]]),
        ((1, 0, 1, 0), [[0.1495] * 3] * 2),
        ((1, 1, 0, 0), [[0.299] * 3, [0] * 3]),
        ((1, 1, 1, 1 / 3), [[0, 1, 0], [0, 0, 0]]),
    ):
        adjusted = aug.adjust_colours(red_and_black, *factors)
        np.testing.assert_allclose(adjusted[0, 0], expected, atol=1e-6)
    assert (draws(aug.colour_jitter, count=1, strength=0, hue=0) == FRAME).all()


def test_a_random_convolution_equals_scipys_on_grey_frames():
    grey, kernel = FRAME[..., 0], jax.random.normal(jax.random.split(KEY, 1)[0], (3, 3))
    expected = signal.correlate2d(grey / 255, kernel, "same", "symm")
    expected = 255 * (expected - expected.min()) / np.ptp(expected)
    np.testing.assert_allclose(draws(aug.random_convolution, grey, 1)[0], expected, atol=0.51)


def test_a_colour_augmentation_on_grey_frames_is_refused_at_the_start(tmp_path):
    with pytest.raises(UserError, match="@greyscale needs colour"):
        dm.train(tmp_path, ["atari/ppg.gin"], ["AuxiliaryPhase.augmentation = @greyscale"])


def test_the_preview_shows_the_original_beside_each_function():
    chart = dm.preview_augmentations(FRAME, [aug.greyscale])
    original, grey = (np.array(axes.images[0].get_array()) for axes in chart.axes[:2])
    assert (original == FRAME).all() and (grey == draws(aug.greyscale, count=1)[0]).all()
