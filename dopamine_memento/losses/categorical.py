"""The projection of C51 (Bellemare et al. 2017)."""

import jax
import jax.numpy as jnp


def project(atoms: jax.Array, probabilities: jax.Array, support: jax.Array) -> jax.Array:
    """Equation 7: shares each atom's mass between its neighbours on an evenly spaced support."""
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    distances = jnp.abs(jnp.clip(atoms, support[0], support[-1]) - support[:, None])
    return jnp.sum(jnp.clip(1 - distances / spacing, 0, 1) * probabilities, axis=1)
