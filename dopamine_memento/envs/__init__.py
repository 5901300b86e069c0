"""Games, and the lanes and worker processes that play them. Nothing here imports JAX."""
