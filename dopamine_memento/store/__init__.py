"""Run directories, checkpoints and logs. Only `weights` and `checkpoints` import JAX."""
