"""Remedies for a stall, as hooks. Their settings are in `training/remedies.py`."""
