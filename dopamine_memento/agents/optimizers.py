"""Dopamine's two optimisers, and the gradient step that every learner takes."""

from collections.abc import Callable
from typing import Annotated, Literal

import gin
import jax
import optax
from annotated_types import Ge, Lt

from dopamine_memento.interfaces import NonNegative, Positive, Tree
from dopamine_memento.messages import ignore

OptimizerName = Literal["adam", "rmsprop"]
_Decay = Annotated[float, Ge(0), Lt(1)]


@gin.configurable(denylist=["name"])
def create_optimizer(
    name: OptimizerName,
    learning_rate: NonNegative = 6.25e-5,
    beta1: _Decay = 0.9,
    beta2: _Decay = 0.999,
    eps: Positive = 1.5e-4,
    centered: bool = False,
    learning_rate_scale: Positive = 1.0,
) -> optax.GradientTransformation:
    """`beta2` is also RMSProp's decay. RMSProp starts as TensorFlow 1's did, which DQN used.

    `learning_rate_scale` lets one override adjust the different rates of several agents.
    """
    learning_rate *= learning_rate_scale
    if name == "rmsprop":
        ignore("create_optimizer", "beta1", because="RMSProp has no momentum")
        return optax.rmsprop(
            learning_rate, beta2, eps, initial_scale=1.0, eps_in_sqrt=True, centered=centered
        )
    if centered:
        ignore("create_optimizer", "centered", because="it applies to 'rmsprop' only")
    return optax.adam(learning_rate, beta1, beta2, eps)


def descend(
    optimizer: optax.GradientTransformation,
    objective: Callable[[Tree], tuple[jax.Array, Tree]],
    params: Tree,
    optimizer_state: optax.OptState,
) -> tuple[Tree, optax.OptState, Tree, Tree]:
    """One step down `objective(params) -> (loss, extras)`. Also returns gradients and extras."""
    gradients, extras = jax.grad(objective, has_aux=True)(params)
    steps, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optax.apply_updates(params, steps), optimizer_state, gradients, extras
