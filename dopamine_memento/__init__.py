"""Find out whether an RL agent has stalled through interference, and get past the stall.

The functions below load on first use, so that environment workers never import JAX.
"""

import importlib
from typing import Any

_MODULE_OF = {
    "train": "runs",
    "evaluate": "scoring",
    "run_experiment": "experiment",
    "measure_interference": "interference.measure",
    "write_report": "reports.page",
    "run_sweep": "sweeps.sweep",
    "export_dataset": "datasets.export",
    "load_results": "reports.tables",
    "preview_augmentations": "previews",
    "benchmark": "benchmarks.suite",
    "load_baselines": "reports.baselines",
    "UserError": "messages",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
