"""Finds the schedules of the learning rate in any Optax optimiser's state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from dopamine_memento.agents.agent import Agent, Weights
from dopamine_memento.interfaces import Tree

# A schedule that was meant to end with the run may have a few updates left.
_MARGIN = 1.05


def _is_schedule(node: Tree) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def has_schedule(agent: Agent) -> bool:
    return any(map(_is_schedule, jax.tree.leaves(agent.weight_shapes, is_leaf=_is_schedule)))


def with_counts(tree: Tree, change: Callable[[Tree], Tree]) -> Tree:
    """The tree, with `change` applied to each schedule's count of updates."""

    def changed(node: Tree) -> Tree:
        if not _is_schedule(node):
            return node
        return node._replace(count=jnp.full_like(node.count, change(node.count)))

    return jax.tree.map(changed, tree, is_leaf=_is_schedule)


def is_spent(agent: Agent, weights: Weights | None = None, more_updates: int = 0) -> bool:
    """Whether a schedule will have brought the steps to 0. The weights default to its own."""
    if not has_schedule(agent):
        return False

    @jax.jit
    def moves(weights: Weights) -> jax.Array:
        params = agent.apply_gradients(weights, optax.tree.ones_like(weights.params)).params
        return optax.tree.norm(optax.tree.sub(params, weights.params)) > 0

    weights = weights or agent.weights
    later = with_counts(weights, lambda count: jnp.ceil(_MARGIN * (count + more_updates)))
    # An optimiser that gathers gradients over several updates also stands still at times.
    return bool(moves(with_counts(weights, lambda _: 1)) and not moves(later))
