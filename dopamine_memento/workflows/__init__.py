"""The commands, each as a Python function."""
