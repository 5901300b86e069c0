"""Dopamine's two optimisers, and PQN's."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

import gin
import jax
import jax.numpy as jnp
import optax
from annotated_types import Ge, Lt

from dopamine_memento.interfaces import Count, NonNegative, Positive
from dopamine_memento.messages import ignore

Optimizer = Literal["adam", "radam", "rmsprop"] | Callable[[], optax.GradientTransformation]
_Decay = Annotated[float, Ge(0), Lt(1)]


@gin.configurable(denylist=["count"])
def linear_decay(
    count: jax.Array,
    first: NonNegative = 6.25e-5,
    last: NonNegative = 0.0,
    updates: Count = 12_500_000,
) -> jax.Array:
    """A schedule, for `create_optimizer.learning_rate = @linear_decay`.

    Args:
        first: The rate of the first update.
        last: The rate that it falls to, and then keeps.
        updates: How many updates it takes to get there.
    """
    return jnp.asarray(optax.linear_schedule(first, last, updates)(count))


@gin.configurable(denylist=["name"])
def create_optimizer(
    name: Optimizer,
    learning_rate: NonNegative | Callable[..., jax.Array] = 6.25e-5,
    beta1: _Decay = 0.9,
    beta2: _Decay = 0.999,
    eps: Positive = 1.5e-4,
    centered: bool = False,
    learning_rate_scale: Positive = 1.0,
) -> optax.GradientTransformation:
    """The optimiser that an agent's `optimizer` names.

    Args:
        learning_rate: A number, or a schedule: a function of the count of updates.
        beta1: Adam's decay of the mean gradient.
        beta2: The decay of the squared gradient. RMSProp's starts at 1, as TensorFlow 1's did.
        eps: Added to the root of the squared gradient; in RMSProp, under the root.
        centered: Whether RMSProp subtracts the square of the mean gradient.
        learning_rate_scale: Multiplies each step, so that one override serves any optimiser.
    """
    if callable(name):
        _, *unread, _ = inspect.signature(create_optimizer).parameters
        ignore("create_optimizer", *unread, because="the agent has an optimiser of its own")
        return optax.chain(name(), optax.scale(learning_rate_scale))
    rate: Any = learning_rate
    scaled = (
        (lambda count: learning_rate_scale * rate(count))
        if callable(rate)
        else learning_rate_scale * rate
    )
    if name == "rmsprop":
        ignore("create_optimizer", "beta1", because="RMSProp has no momentum")
        return optax.rmsprop(
            scaled, beta2, eps, initial_scale=1.0, eps_in_sqrt=True, centered=centered
        )
    if centered:
        ignore("create_optimizer", "centered", because="it applies to 'rmsprop' only")
    return (optax.radam if name == "radam" else optax.adam)(scaled, beta1, beta2, eps)
