"""The logs and measurements of any run, experiment, diagnosis or sweep, as tidy DataFrames."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError
from dopamine_memento.reports import diagnosis_findings
from dopamine_memento.reports.played_scores import score_changes
from dopamine_memento.reports.results import WHEN, Run
from dopamine_memento.reports.study import Study
from dopamine_memento.store.log_reading import read_rows
from dopamine_memento.store.records import PROBE_MATRICES

_OF_AN_ENTRY = ["kind", *WHEN, "context_function", "trained", "measured", "relative_change"]
_OF_AN_ENTRY += ["control", "gradient_cosine", "loss_before", "score_change"]


def _metrics(study: Study, run: Run) -> pd.DataFrame:
    rows = pd.DataFrame(read_rows(run.directory.metrics))
    return rows.drop(columns=PROBE_MATRICES, errors="ignore")


def _episodes(study: Study, run: Run) -> pd.DataFrame:
    return pd.DataFrame(read_rows(run.directory.episodes))


def _probes(study: Study, run: Run) -> pd.DataFrame:
    return run.probe_values.astype(dict.fromkeys(WHEN, int))


def _entries(kind: str, measured: State) -> Iterator[State]:
    count = len(labels := measured["contexts"])
    gaps, scores = [None] * count, score_changes(measured)
    for row, column in np.ndindex(count, count):
        yield {name: measured.get(name) for name in (*WHEN, "context_function")} | {
            "kind": kind,
            "trained": labels[row],
            "measured": labels[column],
            "relative_change": measured["relative_change"][row][column],
            "control": measured.get("control", gaps)[column],
            "gradient_cosine": measured.get("gradient_cosines", [gaps] * count)[row][column],
            "loss_before": measured.get("loss_before", gaps)[column],
            "score_change": scores[row, column],
        }


def _interference(study: Study, run: Run) -> pd.DataFrame:
    newest = [run.interference] if run.interference else []
    kinds = {
        "probe": run.read_probes(),
        "kept policy": run.earlier_interference,
        "checkpoint": newest,
    }
    rows = [row for kind, each in kinds.items() for m in each for row in _entries(kind, m)]
    table = pd.DataFrame(rows, columns=_OF_AN_ENTRY)
    return table.astype(dict.fromkeys(_OF_AN_ENTRY[-5:], float))


def _controls(study: Study, run: Run) -> pd.DataFrame:
    rows = [
        (stage.number, agent, episode, value, stage.handed_over if agent == "relay" else None)
        for experiment in study.experiments
        for stage in experiment.stages
        if stage.memento is run
        for agent, returns in stage.returns.items()
        for episode, value in enumerate(returns or ())
    ]
    table = pd.DataFrame(rows, columns=["stage", "agent", "episode", "return", "handed_over"])
    return table.astype({"return": float, "handed_over": float})


def _diagnoses(study: Study, run: Run) -> pd.DataFrame:
    diagnosis = study.diagnosis_of.get(run)
    if not (diagnosis and diagnosis.record and diagnosis.parent is run):
        return pd.DataFrame()
    return diagnosis_findings.gains(diagnosis.record).assign(diagnosis=diagnosis.name)


_READERS: dict[str, Callable[[Study, Run], pd.DataFrame]] = {
    "metrics": _metrics,
    "episodes": _episodes,
    "probes": _probes,
    "interference": _interference,
    "controls": _controls,
    "diagnoses": _diagnoses,
}


def load_results(base_dir: str | Path, log: str = "metrics") -> pd.DataFrame:
    """One table for every run in or below `base_dir`. `log` says what a row is.

    - 'metrics' and 'probes': an iteration. 'episodes': an episode.
    - 'interference': an entry of a matrix.
    - 'controls': an episode on which a Memento stage or one of its controls was scored.
    - 'diagnoses': a fork's gain.

    Each row also has its `run`, `game`, `seed`, `variant`, `role` and `finished`, and in a sweep a
    column for each other axis. A fork counts its own frames from 0, so where there are forks, rows
    also have `frames_before`, `fork` and `replicate`. A fork's `seed` is its parent's.
    """
    if log not in _READERS:
        raise UserError(f"log must be one of {', '.join(map(repr, _READERS))}, not {log!r}.")
    study = Study(base_dir)
    tables, has_forks = [], log != "diagnoses" and any(run.fork for run in study.runs)
    for run in study.runs:
        rows, variant = _READERS[log](study, run), study.variant_of[run]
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
    # An empty table's columns have no type, and would take that of the others away.
    return pd.concat([t for t in tables if len(t)] or tables, ignore_index=True)
