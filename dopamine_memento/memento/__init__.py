"""The Memento experiment (Fedus et al. 2020): plateaus, start states and controls."""
