"""Four published measures of a network that may be stalling."""

from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento.interfaces import State, Tree
from dopamine_memento.interference.matrix import Examples, FrozenLoss, chunks
from dopamine_memento.networks.inputs import Inputs
from dopamine_memento.networks.torsos import Torso
from dopamine_memento.replay.compiling import compile_on_batch

_DORMANT_SHARE_OF_THE_MEAN = 0.025
_SHARE_OF_SINGULAR_VALUES = 0.99
_GRADIENTS_COMPARED = 64
_UPDATES_TRIED = 3


def dormant_share(activity: Sequence[np.ndarray]) -> float:
    """Sokar et al. (2023), from each layer's mean absolute activation by unit."""
    is_dormant = [layer <= _DORMANT_SHARE_OF_THE_MEAN * layer.mean() for layer in activity]
    return float(np.concatenate(is_dormant).mean())


def feature_rank(features: np.ndarray) -> int:
    """Kumar et al. (2021): the fewest singular values that make 99% of the sum of all."""
    sums = np.cumsum([0, *np.linalg.svdvals(features.astype(np.float64))])
    return int(np.searchsorted(sums, _SHARE_OF_SINGULAR_VALUES * sums[-1]))


@jax.jit
def _add_direction(total: Tree, count: Tree, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    norm = jnp.linalg.norm(gradient)
    return total + gradient / jnp.where(norm > 0, norm, 1), count + (norm > 0)


def mean_cosine(gradients: Iterable[jax.Array]) -> float | None:
    """Over all pairs of gradients that are not 0. Their directions' sum holds every product."""
    total, count = jnp.zeros(()), jnp.zeros((), int)
    for gradient in gradients:
        total, count = _add_direction(total, count, gradient)
    if (number := int(count)) < 2:
        return None
    return (float(jnp.sum(total**2)) - number) / (number * (number - 1))


class NetworkProbes:
    """Compiled once for any number of measurements."""

    def __init__(self, loss: FrozenLoss) -> None:
        self._agent, self._gradient = loss.agent, loss.gradient
        self._look_inside = compile_on_batch(self._features_and_activity)
        self._updated_params = compile_on_batch(lambda *given: self._agent.update(*given)[0].params)

    def measure(self, examples: Examples, num_states: int, rng: np.random.Generator) -> State:
        agent, count = self._agent, len(examples.ids)
        params = agent.weights.params
        positions = rng.choice(count, min(num_states, count), replace=False)
        pieces = [(examples[piece].observation, mask) for piece, mask in chunks(positions)]
        inside = jax.device_get([self._look_inside(params, *piece) for piece in pieces])
        features = np.concatenate([piece[0] for piece in inside])[: len(positions)]
        activity = jax.tree.map(lambda *sums: sum(sums), *(piece[1] for piece in inside))
        if not np.isfinite(features).all():  # The checkpoint will say that training diverged.
            return {}

        def greedy(params: Tree) -> np.ndarray:
            actions = [agent.greedy_actions(params, inputs) for inputs, _ in pieces]
            return np.concatenate(actions)[: len(positions)]

        before, changed = greedy(params), []
        for _ in range(_UPDATES_TRIED):
            drawn = rng.integers(count, size=agent.examples_per_update)
            batch = agent.training_batch(examples[drawn], examples.ring, examples.ids[drawn], rng)
            after = self._updated_params(agent.weights, batch, agent.term_states)
            changed.append(greedy(after) != before)
        singles = positions[:_GRADIENTS_COMPARED, None]
        return {
            "alignment": mean_cosine(self._gradient(params, examples[x], 1.0) for x in singles),
            "churn": float(np.mean(changed)),
            "dormant_share": dormant_share(activity),
            "feature_rank": feature_rank(features),
        }

    def _features_and_activity(
        self, params: Tree, inputs: Inputs, mask: jax.Array
    ) -> tuple[jax.Array, list[jax.Array]]:
        """A unit is a channel. A network that is no `Torso` shows only its features."""
        layers: list[jax.Array] = []

        def watch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            result = call(*args, **kwargs)
            if not (isinstance(context.module, Torso) and context.method_name == "activation"):
                return result

            def activate(x: jax.Array) -> jax.Array:
                layers.append(result(x))
                return layers[-1]

            return activate

        with nn.intercept_methods(watch):
            features = self._agent.apply(params, inputs).features
        activity = [
            mask @ jnp.abs(x.astype(jnp.float32)).reshape(len(x), -1, x.shape[-1]).mean(axis=1)
            for x in layers or [features]
        ]
        return features.reshape(len(features), -1), activity
