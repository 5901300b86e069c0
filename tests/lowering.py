"""Lowers a block of updates for an accelerator that this machine need not have."""

from unittest import mock

import jax


def lower_block(block, weights, batches, states, platform, num_slots):
    """Returns the shapes of the block's outputs, with a store of `num_slots` frames on the device.

    The block must be one loop, which gathers its own frames and keeps the weights' types.
    """
    store = batches.observation.frames.store
    mirror = jax.ShapeDtypeStruct((num_slots, store.host[0].size), store.host.dtype)

    def with_mirror(mirror, *arguments):
        with mock.patch.object(store, "mirror", mirror):
            return block(*arguments)

    exported = jax.export.export(jax.jit(with_mirror), platforms=[platform])(
        mirror, weights, batches, states
    )
    lines, frames = exported.mlir_module().splitlines(), "<{}x{}xui8>".format(*mirror.shape)
    assert any("stablehlo.while" in line and frames in line for line in lines)
    assert any("stablehlo.gather" in line and frames in line for line in lines)
    after, outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    assert _types(after) == _types(weights)
    return jax.tree.map(lambda output: output.shape, outputs)


def _types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)
