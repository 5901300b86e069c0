"""Agents that leave the library, and agents that come into it, as plain callables."""
