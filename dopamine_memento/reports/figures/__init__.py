"""The paper's figures. Each function returns a Matplotlib figure, whose `numbers` it shows."""

from dopamine_memento.reports.figures.curves import (
    experiment_curves,
    learning_curves,
    procgen_curves,
)
from dopamine_memento.reports.figures.diagnosis import fork_gains, named_causes
from dopamine_memento.reports.figures.improvement import improvement_bars, improvement_curves
from dopamine_memento.reports.figures.interference import (
    interference_traces,
    sampling_shares,
)
from dopamine_memento.reports.figures.intervals import estimates
from dopamine_memento.reports.figures.matrices import interference_matrices, matrix_history
from dopamine_memento.reports.figures.plateaus import launch_screens, score_trajectories
from dopamine_memento.reports.figures.probes import probe_curves

__all__ = [
    "estimates",
    "experiment_curves",
    "fork_gains",
    "improvement_bars",
    "improvement_curves",
    "interference_matrices",
    "interference_traces",
    "launch_screens",
    "learning_curves",
    "matrix_history",
    "named_causes",
    "probe_curves",
    "procgen_curves",
    "sampling_shares",
    "score_trajectories",
]
