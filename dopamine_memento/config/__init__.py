"""Gin files and bindings, checked before they take effect."""
