"""Pseudo-count bonuses from a context-tree-switching density model (Bellemare et al. 2016).

Each pixel of a 42×42, 8-level image has its own depth-4 tree. Late in a run, the switching rate
and the change that one frame makes are both below float32's resolution. So counts are integers,
weights are log-odds, and the change is derived directly, not as a difference of two predictions.
"""

from typing import NamedTuple

import cv2
import gin
import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento.interfaces import EnvSpec, NonNegative, Step
from dopamine_memento.messages import UserError
from dopamine_memento.rewards.transforms import RewardTransform

SIZE = 42
_SYMBOLS = 8
_DEPTH = 4
# Where each level begins among a tree's nodes; the last entry is their number.
_LEVEL_STARTS = np.cumsum([0, *(_SYMBOLS**level for level in range(_DEPTH + 1))])
_MAX_GAIN = 25.0


class CTSModel(NamedTuple):
    counts: jax.Array  # [pixels × nodes, symbols]
    log_odds: jax.Array  # [pixels × inner nodes], of a node's own prediction against its child's.
    frames: jax.Array


class _Prediction(NamedTuple):
    """A symbol's probability, its complement, and how much seeing the symbol raises it."""

    value: jax.Array
    complement: jax.Array
    rise: jax.Array


def create_model(size: int = SIZE) -> CTSModel:
    return CTSModel(
        counts=jnp.zeros((size**2 * _LEVEL_STARTS[-1], _SYMBOLS), jnp.int32),
        log_odds=jnp.zeros(size**2 * _LEVEL_STARTS[-2], jnp.float32),
        frames=jnp.zeros((), jnp.int32),
    )


def to_symbols(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, (SIZE, SIZE), interpolation=cv2.INTER_AREA) // (256 // _SYMBOLS)


def _paths(image: jax.Array) -> jax.Array:
    """[levels, pixels]: each pixel's nodes, by its left, upper, upper-left, upper-right pixels."""
    padded = jnp.pad(image, 1)
    nodes = [jnp.zeros_like(image)]
    for neighbour in (padded[1:-1, :-2], padded[:-2, 1:-1], padded[:-2, :-2], padded[:-2, 2:]):
        nodes.append(nodes[-1] * _SYMBOLS + neighbour)
    return jnp.stack(nodes).reshape(_DEPTH + 1, -1) + _LEVEL_STARTS[:-1, None]


def _estimate(matching: jax.Array, total: jax.Array) -> _Prediction:
    """(n(x) + 1/8) / (n + 1)."""
    complement = (total - matching + (1 - 1 / _SYMBOLS)) / (total + 1.0)
    value = (matching + 1 / _SYMBOLS) / (total + 1.0)
    return _Prediction(value, complement, complement / (total + 2.0))


def _switch(
    own: _Prediction, child: _Prediction, log_odds: jax.Array, rate: jax.Array
) -> tuple[_Prediction, jax.Array]:
    """A node's output w·p + (1 − w)·q, and the change that the symbol makes to its log-odds."""
    weight, rest = jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds)
    mixed = weight * own.value + rest * child.value
    lead = jnp.where(own.value > 0.5, child.complement - own.complement, own.value - child.value)
    # The posterior weights, a share `rate` of which then switches sides.
    kept, lost = weight * own.value / mixed, rest * child.value / mixed
    switched = rate * (lost - kept)
    weight_change = weight * rest * lead / mixed + switched
    rise = (kept + switched) * own.rise + (lost - switched) * child.rise + weight_change * lead
    odds = rate / (1 - rate)
    switching = jnp.log1p(odds * lost / kept) - jnp.log1p(odds * kept / lost)
    output = _Prediction(mixed, weight * own.complement + rest * child.complement, rise)
    return output, jnp.log(own.value / child.value) + switching


def update(model: CTSModel, image: jax.Array, active: jax.Array) -> tuple[CTSModel, jax.Array]:
    """Learns an image of symbols, if `active`, and returns its prediction gain."""
    image = image.astype(jnp.int32)
    symbols, paths, pixels = image.ravel(), _paths(image), jnp.arange(image.size)
    nodes = pixels * _LEVEL_STARTS[-1] + paths
    inner_nodes = pixels * _LEVEL_STARTS[-2] + paths[:-1]
    counts, log_odds = model.counts[nodes], model.log_odds[inner_nodes]
    seen = symbols[:, None] == jnp.arange(_SYMBOLS)
    own = _estimate(jnp.sum(counts * seen, axis=-1), counts.sum(axis=-1))
    rate = 1 / (model.frames + 2.0)

    output, changes = _Prediction(*(field[-1] for field in own)), []
    for level in reversed(range(_DEPTH)):
        at_level = _Prediction(*(field[level] for field in own))
        output, change = _switch(at_level, output, log_odds[level], rate)
        changes.append(change)

    # Writing values derived from the reads orders the two, so that XLA can update in place.
    learned = CTSModel(
        model.counts.at[nodes].set(counts + seen * active, unique_indices=True),
        model.log_odds.at[inner_nodes].set(
            log_odds + jnp.stack(changes[::-1]) * active, unique_indices=True
        ),
        model.frames + active,
    )
    return learned, jnp.sum(jnp.log1p(output.rise / output.value)) * active


def _update_in_order(
    model: CTSModel, images: jax.Array, active: jax.Array
) -> tuple[CTSModel, jax.Array]:
    return jax.lax.scan(lambda model, item: update(model, *item), model, (images, active))


update_in_order = jax.jit(_update_in_order, donate_argnums=0)


def bonus(gains: np.ndarray, beta: float) -> np.ndarray:
    return beta * np.sqrt(np.expm1(np.clip(gains, 0, _MAX_GAIN)))


@gin.configurable(allowlist=["beta"])
class CTSBonus(RewardTransform):
    """Adds a bonus, scaled by `beta`, for the frame that each action was taken from."""

    def __init__(self, spec: EnvSpec, beta: NonNegative = 0.0005) -> None:
        super().__init__(spec)
        if len(spec.frame_shape) != 2 or spec.frame_dtype != "uint8":
            raise UserError(f"CTSBonus needs grey frames of bytes, which {spec.game} lacks.")
        self._beta = beta
        self.weights = create_model()

    def __call__(self, rewards: np.ndarray, before: Step, after: Step) -> np.ndarray:
        images = np.stack([to_symbols(frame) for frame in before.observation[:, -1]])
        self.weights, gains = update_in_order(self.weights, images, ~after.is_first)
        return rewards + bonus(np.asarray(gains, np.float64), self._beta)
