"""What goes into a network, and what comes out of it."""

from typing import NamedTuple, Self

import jax

from dopamine_memento.interfaces import Step, Tree


class Inputs(NamedTuple):
    """Each field has a row for each step of a batch, unless it says otherwise."""

    frames: Tree  # [batch, stack, *frame], newest last.
    context: Tree = None  # The score, or the value of `Runner.context_fn`.
    previous_action: Tree = None  # -1 at the start of a game.
    is_first: Tree = None
    # Of a recurrent network: [sequences, size], before the first step of each sequence.
    memory: Tree = None
    # Of noisy nets: a seed for each step, or one for all. None gives the mean weights.
    noise: Tree = None
    # The network's output `carry` of the step before, if it has one. Unlike a memory, it is stored
    # with each step, and no gradient flows through it.
    carry: Tree = None
    extras: Tree = None  # By name: whatever a loss term hands to the network.

    @classmethod
    def of(cls, step: Step, memory: Tree = None, noise: Tree = None) -> Self:
        return cls(
            step.observation, step.context, step.previous_action, step.is_first, memory, noise
        )


@jax.tree_util.register_pytree_node_class
class Outputs(dict[str, Tree]):
    """Arrays by name, each with a row for each step. `outputs.value` is `outputs["value"]`."""

    def __getattr__(self, name: str) -> Tree:
        if name not in self:
            raise AttributeError(f"The network has no output {name!r}, only {', '.join(self)}.")
        return self[name]

    def tree_flatten(self) -> Tree:
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: Tree, arrays: Tree) -> Self:
        return cls(zip(names, arrays, strict=True))
