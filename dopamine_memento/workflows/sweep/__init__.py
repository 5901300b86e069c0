"""Grids of runs, and running them on this machine or on Ray."""
