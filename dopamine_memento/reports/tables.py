"""The logs of any run, experiment, diagnosis or sweep, as one DataFrame."""

from pathlib import Path
from typing import Literal

import pandas as pd

from dopamine_memento.messages import UserError
from dopamine_memento.reports.study import Study
from dopamine_memento.store.log_reading import read_rows


def load_results(
    base_dir: str | Path, log: Literal["metrics", "episodes"] = "metrics"
) -> pd.DataFrame:
    """A row per iteration, or per episode, of every run in or below `base_dir`.

    Each row also has its `run`, `game`, `seed`, `variant`, `role` and `finished`, and in a sweep a
    column for each other axis. A fork counts its own frames from 0, so where there are forks, rows
    also have `frames_before`, `fork` and `replicate`. A fork's `seed` is its parent's.
    """
    if log not in ("metrics", "episodes"):
        raise UserError(f"log must be 'metrics' or 'episodes', not {log!r}.")
    study = Study(base_dir)
    tables, has_forks = [], any(run.fork for run in study.runs)
    for run in study.runs:
        rows, variant = pd.DataFrame(read_rows(getattr(run.directory, log))), study.variant_of[run]
        own = {
            "run": run.name,
            "game": run.game,
            "seed": study.seed(run),
            "variant": variant.label,
            "role": variant.role,
            "finished": run.finished,
        }
        if has_forks:
            fork, replicate = study.fork_of(run) or ("", None)
            own |= {"frames_before": run.frames_before, "fork": fork, "replicate": replicate}
        others = {k: v for k, v in study.choices(run).items() if own.get(k, ...) != v}
        axes = {f"axis_{k}" if k in {*own, *rows} else k: v for k, v in others.items()}
        tables.append(pd.DataFrame(own | axes, rows.index).join(rows))
    return pd.concat(tables, ignore_index=True)
