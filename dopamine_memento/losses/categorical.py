"""The distributional loss of C51 (Bellemare et al. 2017)."""

import dataclasses

import jax
import jax.numpy as jnp


def project(atoms: jax.Array, probabilities: jax.Array, support: jax.Array) -> jax.Array:
    """Equation 7: shares each atom's mass between its neighbours on an evenly spaced support."""
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    distances = jnp.abs(jnp.clip(atoms, support[0], support[-1]) - support[:, None])
    return jnp.sum(jnp.clip(1 - distances / spacing, 0, 1) * probabilities, axis=1)


@dataclasses.dataclass(frozen=True)
class CategoricalLoss:
    """A `ValueLoss` on the logits of atoms from `vmin` to `vmax`."""

    outputs_per_action: int
    vmin: float
    vmax: float

    @property
    def support(self) -> jax.Array:
        return jnp.linspace(self.vmin, self.vmax, self.outputs_per_action)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softmax(outputs) * self.support, axis=-1)

    def target(self, next_output: jax.Array, reward: jax.Array, discount: jax.Array) -> jax.Array:
        return project(reward + discount * self.support, jax.nn.softmax(next_output), self.support)

    def __call__(self, output: jax.Array, target: jax.Array) -> jax.Array:
        return -jnp.sum(target * jax.nn.log_softmax(output))

    def floor(self, target: jax.Array) -> jax.Array:
        """The target's entropy. The cross-entropy less this is the KL divergence."""
        return jnp.sum(jax.scipy.special.entr(target))
