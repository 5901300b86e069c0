"""Forms of the same computation that suit the CPU, each beside the plain one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dopamine_memento.networks.convolutions import convolve_patches
from dopamine_memento.networks.products import dense_product
from dopamine_memento.replay import compiling


def draw(*shapes, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.integers(-2, 3, shape), dtype) for shape in shapes]


def convolve(x, kernel, strides=(1, 1), padding="VALID"):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


def derivatives(function, x, kernel):
    """Whole numbers go in, so every form gives the same ones exactly."""

    def loss(x, kernel):
        return jnp.sum(function(x, kernel) ** 2)

    gradient = jax.grad(loss, (0, 1))
    return jax.device_get(
        [
            jax.jvp(function, (x, kernel), (x[::-1], kernel[::-1])),
            gradient(x, kernel),
            jax.jvp(gradient, (x, kernel), (x[::-1], kernel[::-1])),
            jax.vmap(gradient, (0, None))(x[:, None], kernel),
        ]
    )


@pytest.mark.parametrize("rows", [3, 9])
def test_the_dense_product_has_the_derivatives_of_the_plain_one(rows):
    def product(x, kernel):
        return dense_product(x, kernel, (((1,), (0,)), ((), ())), precision=None)

    x, kernel = draw((rows, 7), (7, 5))
    np.testing.assert_equal(derivatives(product, x, kernel), derivatives(jnp.matmul, x, kernel))


def test_a_small_batchs_gradient_compiles_with_the_kernel_on_the_left(optimised):
    def gradient(x, kernel, change):
        return jax.vjp(lambda x: dense_product(x, kernel, None), x)[1](change)

    compiled = jax.jit(gradient, compiler_options=compiling.devices.compiler_options())
    text = compiled.lower(*draw((32, 300), (300, 64), (32, 64))).compile().as_text()
    (product,) = [line for line in text.splitlines() if " dot(" in line]
    assert "f32[300,32]" in product and "rhs_contracting_dims={0}" in product


def test_patches_of_stride_one_have_the_derivatives_of_a_convolution():
    def patches(x, kernel):
        return convolve_patches(x, kernel, (1, 1), "VALID")

    x, kernel = draw((2, 6, 5, 3), (3, 3, 3, 4))
    np.testing.assert_equal(derivatives(patches, x, kernel), derivatives(convolve, x, kernel))


@pytest.mark.parametrize(
    ("layer", "is_scanned"),
    [(convolve, False), (jax.jit(convolve), False), (convolve_patches, True)],
    ids=["convolution", "nested convolution", "patches"],
)
def test_only_a_convolution_keeps_a_block_from_being_one_scan(layer, is_scanned, monkeypatch):
    def update(kernel, x, _):
        traces.append(x.shape)
        total = layer(x, kernel, *[(1, 1), "VALID"] * is_scanned).sum()
        return kernel + 1, total

    traces, scans, scan = [], [], jax.lax.scan
    monkeypatch.setattr(jax.lax, "scan", lambda *given: scans.append(1) or scan(*given))
    batches, kernel = draw((3, 2, 4, 4, 1), (3, 3, 1, 2))
    expected = [convolve(x, kernel + number).sum() for number, x in enumerate(batches)]
    _, totals = compiling.compile_block(update)(kernel, np.array(batches), None)
    np.testing.assert_array_equal(totals, expected)
    assert (len(traces), len(scans)) == (1, is_scanned)
