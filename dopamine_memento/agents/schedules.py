"""Finds the schedules of the learning rate in an Optax optimiser's state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from dopamine_memento.agents.agent import Agent, Weights
from dopamine_memento.interfaces import Tree

# A schedule that was meant to end with the run may have a few updates left.
_MARGIN = 1.05
# Compiled, a schedule that has ended at 0 gives a rounding error.
_NEGLIGIBLE_SHARE = 1e-5
# That of a schedule in `optax.inject_hyperparams`, which Optax does not export.
_InjectedState = type(jax.eval_shape(optax.schedules.WrappedSchedule(abs).init))


def _is_schedule(node: Tree) -> bool:
    return isinstance(node, (optax.ScaleByScheduleState, _InjectedState))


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
    def step_size(weights: Weights, share: float) -> jax.Array:
        weights = with_counts(weights, lambda count: jnp.ceil(share * (count + more_updates)))
        params = agent.apply_gradients(weights, optax.tree.ones_like(weights.params)).params
        return optax.tree.norm(optax.tree.sub(params, weights.params))

    # The rate may have warmed up from 0. Where all sizes are 0, the schedule is not the cause.
    *earlier, last = (step_size(weights or agent.weights, x) for x in (0.0, 1e-3, 0.1, _MARGIN))
    return bool(last < _NEGLIGIBLE_SHARE * max(earlier))
