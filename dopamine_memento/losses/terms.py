"""Extra terms of the loss, which any agent adds to its own."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from dopamine_memento.interfaces import Tree
from dopamine_memento.networks.inputs import Outputs

Statistics = dict[str, jax.Array]
# The agents log these themselves.
_TAKEN = {"loss", "policy_loss", "value_loss", "entropy", "kl", "temperature", "gradient_norm"}


class LossTerm:
    """Subclass it, and list the class in `create_agent.loss_terms`. Its methods must be pure.

    They may read three attributes. `agent.apply(params, inputs)` runs the network again, and `key`
    is new at each update. `state` holds arrays, in dicts and lists, that a hook may replace
    between updates, and that checkpoints save.
    """

    agent: Any
    key: jax.Array
    state: Tree = None
    in_auxiliary_phase = False  # Whether PPG applies it there as well.
    needs_next_observation = False  # Whether an on-policy agent's batch must have that field.

    def rewrite(self, key: jax.Array, batch: Tree) -> Tree:
        """May change the batch before any loss sees it."""
        return batch

    def __call__(self, params: Tree, batch: Tree, outputs: Outputs) -> Tree:
        """What to add to the loss, which is logged; or that and a dict of statistics to log."""
        return 0.0, {}


class BoundTerms:
    """An agent's terms within one update."""

    def __init__(self, agent: Any, terms: Iterable[tuple[LossTerm, Tree]], seed: Tree) -> None:
        """`terms` pairs each with its state."""
        self._terms: list[tuple[LossTerm, jax.Array]] = []
        for number, (term, state) in enumerate(terms):
            rewrite_key, key = jax.random.split(jax.random.key(jnp.ravel(seed)[0] + number))
            vars(bound := copy.copy(term)).update(agent=agent, key=key, state=state)
            self._terms.append((bound, rewrite_key))

    def rewrite(self, batch: Tree) -> Tree:
        for term, key in self._terms:
            batch = term.rewrite(key, batch)
        return batch

    def __call__(self, params: Tree, batch: Tree, outputs: Outputs) -> tuple[Tree, Statistics]:
        total, statistics = 0.0, Statistics()
        for term, _ in self._terms:
            result = term(params, batch, outputs)
            name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(term).__name__).lower()
            loss, own = result if isinstance(result, tuple) else (result, {name: result})
            total += loss
            statistics |= {f"{key}_term" if key in _TAKEN else key: own[key] for key in own}
        return total, statistics
