"""Measure whether learning one part of a game damages another, and get past a stall.

The functions below load on first use, so that environment workers never import JAX.
"""

import importlib

# Under `python -m`, even `typing` would be looked for in the working directory first.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MODULE_OF = {
    "train": "workflows.train",
    "evaluate": "workflows.evaluate",
    "run_experiment": "workflows.experiment",
    "diagnose": "workflows.diagnosis.diagnose",
    "measure_interference": "interference.measure",
    "write_report": "reports.page",
    "run_sweep": "workflows.sweep.sweep",
    "export_dataset": "datasets.export",
    "load_results": "reports.tables",
    "preview_augmentations": "workflows.previews",
    "preview_slots": "workflows.previews",
    "benchmark": "workflows.benchmark.suite",
    "load_policy": "policies.policy",
    "make_environment": "policies.environment",
    "find_plateaus": "policies.outside",
    "load_baselines": "reports.baselines",
    "load_published": "reports.published",
    "UserError": "messages",
}
__all__ = list(_MODULE_OF)
# These may be called in the folder of a downloaded run.
_OPEN_ANY_RUN = {
    "evaluate",
    "measure_interference",
    "write_report",
    "export_dataset",
    "load_results",
    "load_policy",
    "make_environment",
    "preview_slots",
}


def __getattr__(name: str) -> "Any":
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dopamine_memento.user_code import libraries_only

    with libraries_only():
        found = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return libraries_only()(found) if name in _OPEN_ANY_RUN else found
