"""Models made of an agent's own model: with its weights split in two, or with a new head."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from dopamine_memento.interfaces import Tree
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.networks.torsos import Torso

_NEVER = jnp.finfo(jnp.float32).max


class Wrapper:
    """Has a Flax module's `init` and `apply`. Its parameters are the model's, with more beside.

    Until it is put to use it computes what the model does, so `is_in_use = False` only saves time.
    """

    is_in_use = True

    def __init__(self, model: Any) -> None:
        self.model = model

    def restrain(self, steps: Tree) -> Tree:
        """The optimiser's steps, with zeros for what must not learn."""
        raise NotImplementedError


def optimise(
    model: Any, optimizer: optax.GradientTransformation, gradients: Tree, state: Tree, params: Tree
) -> tuple[Tree, Tree]:
    """`optimizer.update`, for a model that may be wrapped."""
    steps, new_state = optimizer.update(gradients, state, params)
    if isinstance(model, SplitWeights) and model.is_in_use:
        # Adam would take a full step on each part of the batch, and the added noise would count
        # against the split. So both copies divide by the gradients of the whole batch.
        both = jax.tree.map(jnp.hypot, _early(gradients), gradients["late"])
        _, pooled = optimizer.update(optax.tree.zeros_like(gradients) | both, state, params)
        new_state = _map_squares(lambda _, x: x | {"late": _early(x)}, new_state, pooled)
    return (model.restrain(steps) if isinstance(model, Wrapper) else steps), new_state


def _map_squares(change: Callable[..., Tree], state: Tree, *others: Tree) -> Tree:
    """Changes the mean squared gradients in an optimiser's state, if it keeps any."""

    def visit(path: Tree, node: Tree, *rest: Tree) -> Tree:
        return change(node, *rest) if jax.tree_util.keystr(path[-1:]) == ".nu" else node

    return jax.tree.map_with_path(
        visit, state, *others, is_leaf=lambda node: isinstance(node, dict) and "params" in node
    )


def find(model: Any, kind: type[Wrapper]) -> Any:
    return model if isinstance(model, kind) else find(model.model, kind)


def _without(params: Tree, *names: str) -> Tree:
    return {name: value for name, value in params.items() if name not in names}


def _early(params: Tree) -> Tree:
    return _without(params, "late", "handover")


class SplitWeights(Wrapper):
    """A second copy of all weights, `late`, serves the contexts from `handover` on.

    Each state is valued by the copy that owns it, so targets cross the hand-over by themselves.
    """

    def init(self, key: jax.Array, inputs: Inputs) -> Tree:
        params = self.model.init(key, inputs)
        return params | {"late": jax.tree.map(jnp.copy, params), "handover": jnp.float32(_NEVER)}

    def apply(self, params: Tree, inputs: Inputs, rngs: Tree) -> Outputs:
        early = self.model.apply(_early(params), inputs, rngs=rngs)
        if not self.is_in_use:
            return early
        late = self.model.apply(params["late"], inputs, rngs=rngs)
        is_late = jnp.asarray(inputs.context, jnp.float32) >= params["handover"]
        return jax.tree.map(lambda *rows: jax.vmap(jnp.where)(is_late, *rows), late, early)

    def restrain(self, steps: Tree) -> Tree:
        early, late = _early(steps), steps["late"]
        if isinstance(self.model, Wrapper):
            early, late = self.model.restrain(early), self.model.restrain(late)
        return early | {"late": late, "handover": jnp.zeros(())}

    @staticmethod
    def has_begun(params: Tree) -> bool:
        return bool(params["handover"] < _NEVER)

    @staticmethod
    @jax.jit
    def begin(weights: Tree, handover: float) -> Tree:
        """Copies the parameters, the target network and the optimiser's state."""

        def is_split(node: Tree) -> bool:
            return isinstance(node, dict) and "late" in node

        def copied(path: Tree, node: Tree) -> Tree:
            if not is_split(node):
                return node
            is_network = len(path) == 1
            return node | {"late": _early(node)} | ({"handover": handover} if is_network else {})

        return jax.tree.map_with_path(copied, weights, is_leaf=is_split)


class InjectedHead(Wrapper):
    """Plasticity injection (Nikishin et al. 2023): old head + new head − the new head's start.

    Only the new head and the encoder learn. The encoder is a `Torso`'s `encode`, and the head is
    all that follows it; of any other network, the head is the whole. A new head has no memory.
    """

    def init(self, key: jax.Array, inputs: Inputs) -> Tree:
        self._encoders: set[tuple[str, ...]] = set()
        with self._recording() as encodings:
            params = self.model.init(key, inputs)
        with _reusing(encodings):
            new = self.model.init(jax.random.fold_in(key, 1), inputs._replace(memory=None))
        return params | {"injected": new, "injected_start": jax.tree.map(jnp.copy, new)}

    def apply(self, params: Tree, inputs: Inputs, rngs: Tree) -> Outputs:
        with self._recording() as encodings:
            old = self.model.apply(
                _without(params, "injected", "injected_start"), inputs, rngs=rngs
            )
        if not self.is_in_use:
            return old
        with _reusing(encodings):
            new, start = (
                self.model.apply(head, inputs._replace(memory=None), rngs=rngs)
                for head in (params["injected"], jax.lax.stop_gradient(params["injected_start"]))
            )
        outputs = Outputs(old)
        for name in new.keys() - {"features"}:
            if jnp.issubdtype(old[name].dtype, jnp.floating):
                outputs[name] = old[name] + (new[name] - start[name])
        # These are not linear in the heads.
        if "logits" in outputs:
            outputs["log_probabilities"] = jax.nn.log_softmax(outputs.logits)
        if "critics" in outputs:
            outputs["q_values"] = outputs.critics.min(axis=-1)
        return outputs

    def restrain(self, steps: Tree) -> Tree:
        def learns(collection: str, *path: str) -> bool:
            if collection != "params":
                return self.is_in_use and collection == "injected"
            in_encoder = any(path[: len(layer)] == layer for layer in self._encoders)
            # A parameter outside all layers, such as SAC's temperature, is no part of a head.
            return not self.is_in_use or in_encoder or len(path) == 1

        return jax.tree.map_with_path(
            lambda path, step: step * learns(*(entry.key for entry in path)), steps
        )

    @staticmethod
    def begin(weights: Tree) -> Tree:
        """The new head takes the old one's squared gradients, or its first steps would be long."""

        def inherit(squares: Tree) -> Tree:
            new = _counterpart(squares["injected"]["params"], squares["params"])
            late = {"late": inherit(squares["late"])} if "late" in squares else {}
            return squares | late | {"injected": {"params": new}}

        return weights._replace(optimizer=_map_squares(inherit, weights.optimizer))

    @staticmethod
    def has_begun(params: Tree) -> bool:
        pairs = (jax.tree.leaves(jax.device_get(params[x])) for x in ("injected", "injected_start"))
        return any((new != start).any() for new, start in zip(*pairs, strict=True))

    @contextlib.contextmanager
    def _recording(self) -> Iterator[dict[Tree, jax.Array]]:
        encodings: dict[Tree, jax.Array] = {}

        def record(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            result, torso = call(*args, **kwargs), context.module
            if _is_encoding(context):
                encodings[torso.path] = result
                if torso.is_initializing():  # The layers so far are the encoder's.
                    self._encoders |= {(*torso.path, x) for x in torso.variables.get("params", ())}
            return result

        with nn.intercept_methods(record):
            yield encodings


def _counterpart(new: Tree, old: Tree) -> Tree:
    """The old model's arrays in the new head's layout, where it has them."""
    if not isinstance(new, dict):
        return old if jnp.shape(old) == new.shape else new

    def old_name(name: str) -> str:
        # Flax numbers the layers of each kind, and the old model's count includes the encoder's.
        kind, _, number = name.rpartition("_")
        counts = [sum(other.rpartition("_")[0] == kind for other in x) for x in (old, new)]
        return f"{kind}_{int(number) + counts[0] - counts[1]}" if number.isdigit() else name

    return {name: _counterpart(own, old.get(old_name(name), own)) for name, own in new.items()}


def _is_encoding(context: Any) -> bool:
    return isinstance(context.module, Torso) and context.method_name == "encode"


def _reusing(encodings: dict[Tree, jax.Array]) -> contextlib.AbstractContextManager[None]:
    def reuse(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        return encodings[context.module.path] if _is_encoding(context) else call(*args, **kwargs)

    return nn.intercept_methods(reuse)
