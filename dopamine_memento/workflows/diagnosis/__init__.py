"""`diagnose`: forks of a stalled agent, each with one change, and the verdict on them."""
