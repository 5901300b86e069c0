"""The absl entry points: flags, then one library call."""
