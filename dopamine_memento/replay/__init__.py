"""Stored experience, and ways of sampling it."""
