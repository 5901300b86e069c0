"""One run: its configuration, loop, evaluation, logs and checkpoints."""
