"""Experience as RLDS datasets: writing ours, and reading ours or RL Unplugged's."""
