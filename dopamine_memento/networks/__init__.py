"""Flax torsos and heads."""
