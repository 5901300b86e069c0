"""Runs and experiments, as read from their directories."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from dopamine_memento.interfaces import Snapshot, State
from dopamine_memento.reports import statistics
from dopamine_memento.store import records, snapshots
from dopamine_memento.store.log_reading import final_score, read_metrics
from dopamine_memento.store.run_directory import DiagnosisLayout, ExperimentLayout, RunDirectory

# Present in every table of metrics, even one without rows.
WHEN = ["iteration", "agent_steps", "frames"]
_COLUMNS = [*WHEN, "train_average_return", "train_max_return", "eval_average_return"]
PROBES = ["others_change", "own_change", "alignment", "churn", "dormant_share", "feature_rank"]


def _take_probes(rows: list[State]) -> list[State]:
    """Takes the matrices out of rows of metrics."""
    return [
        matrices | {key: row[key] for key in WHEN}
        for row in rows
        if (matrices := row.pop(records.PROBE_MATRICES, None))
    ]


class Run:
    def __init__(self, path: str | Path) -> None:
        self.directory = RunDirectory(path)
        self.manifest = self.directory.read_manifest()
        self.name = self.directory.path.resolve().name
        self.memento: State | None = self.manifest["memento"]
        self.fork: State | None = self.manifest.get("fork")
        origin = self.fork or self.memento
        self.frames_before: int = origin["frames_before"] if origin else 0
        rows = read_metrics(self.directory)
        probes = _take_probes(rows)  # Those of a whole study would fill the memory.
        self.last_probe = probes[-1] if probes else None
        self.probed_iterations: list[int] = [probe["iteration"] for probe in probes]
        self.score = final_score(rows)
        self.metrics = table = pd.DataFrame(rows)
        table[_COLUMNS] = table.reindex(columns=_COLUMNS).astype(float)
        self.version: list[Any] = [self.manifest["id"], rows[-1]["agent_steps"] if rows else 0]
        self.ended_by: str | None = rows[-1].get("ended_by") if rows else None
        self.finished = self.directory.is_finished
        # The competition judges the final policy on evaluation levels.
        on_procgen = self.manifest["suite"] == "procgen"
        self.judged_on_evaluation = on_procgen and bool(table["eval_average_return"].notna().any())

    @functools.cached_property
    def game(self) -> str:
        if self.manifest["game"] != "AtariEnv":
            return self.manifest["game"]
        # Version 0.1 gave that name to every Atari game that a user had wrapped.
        function = self.settings.get("Runner.create_environment_fn", "")
        name = re.split(r"[@./]", function)[-1]
        arguments = [
            f"{key.rpartition('.')[2]}={value}"
            for key, value in self.settings.items()
            if re.split(r"[./]", key)[-2:-1] == [name]
        ]
        return f"AtariEnv ({', '.join([function, *arguments])})"

    @property
    def judged_score(self) -> float | None:
        """What comparisons between variants use."""
        if self.judged_on_evaluation:
            return self.metrics["eval_average_return"].iloc[-1]
        return self.score

    @property
    def status(self) -> str:
        if not self.finished:
            return "unfinished"
        return "cut short by its time budget" if self.ended_by == "time_budget" else "finished"

    @property
    def frames(self) -> int:
        """All the training behind this agent, that of earlier stages included."""
        return self.frames_before + int(self.metrics["frames"].to_numpy().max(initial=0))

    def repeats(self, other: "Run") -> bool:
        """Whether this is a copy of `other`, or of its beginning, or the same run made again."""
        if (self.game, self.manifest["seed"]) != (other.game, other.manifest["seed"]):
            return False
        is_copy = self.manifest["id"] == other.manifest["id"]
        return is_copy or self._history.equals(other._history[: len(self._history)])

    @functools.cached_property
    def _history(self) -> pd.DataFrame:
        # A last iteration that a budget cut short differs from the whole one of a longer run.
        rows = self.metrics[:-1] if self.ended_by and len(self.metrics) > 1 else self.metrics
        return rows.reindex(columns=[*_COLUMNS, "train_loss"]).astype(float)

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        return self.directory.read_settings()

    @functools.cached_property
    def interference(self) -> State | None:
        path = self.directory.interference
        return self._read_measurement(path) if path.exists() else None

    @property
    def interference_is_stale(self) -> bool:
        return (self.interference or {}).get("agent_steps", math.inf) < self.version[1]

    @functools.cached_property
    def earlier_interference(self) -> list[State]:
        """The measurements of kept policies."""
        return [*filter(None, map(self._read_measurement, self.directory.earlier_interference()))]

    def _read_measurement(self, path: Path) -> State | None:
        measured = records.read(path, records.Measurement)
        # A run that was copied over another leaves the other's measurement behind.
        if measured.get("run_id", self.manifest["id"]) != self.manifest["id"]:
            return None
        steps, ends = measured.get("agent_steps", 0), self.metrics["agent_steps"]
        frames_a_step = (self.metrics["frames"] / ends).iloc[0] if len(ends) else math.nan
        return {"iteration": int((ends < steps).sum()), "frames": steps * frames_a_step} | measured

    @functools.cached_property
    def probe_values(self) -> pd.DataFrame:
        """A row for each iteration that was probed."""
        probed = self.metrics.iloc[self.probed_iterations]
        values = probed.reindex(columns=[f"probe_{name}" for name in PROBES]).astype(float)
        return probed[WHEN].join(values.set_axis(PROBES, axis=1))

    def read_probes(self) -> list[State]:
        """The matrices of every iteration that was probed."""
        return _take_probes(read_metrics(self.directory)) if self.last_probe else []

    def launch_states(self) -> list[Snapshot]:
        """A Memento run's start states; for any other run, its highest recent plateau."""
        paths = self.directory.start_state_paths() or [self.directory.best_plateau]
        return [snapshots.load(path) for path in paths if path.exists()]

    @functools.cached_property
    def trend(self) -> statistics.Trend:
        return statistics.trend(self.metrics["train_average_return"].to_numpy())


@dataclasses.dataclass(frozen=True)
class Stage:
    """A Memento agent with its controls. `returns` holds each one's fresh episodes, by name."""

    number: int
    parent: Run
    memento: Run
    continued: Run
    returns: dict[str, list[float] | None]
    # The share of the relay's episodes in which this stage acted. None if it was not recorded.
    handed_over: float | None

    def gain(self, over: str, of: str = "memento") -> statistics.Estimate | None:
        """None for a relay that is not known to have handed over: it may be the parent alone."""
        if "relay" in (of, over) and not self.handed_over:
            return None
        these, those = self.returns[of], self.returns[over]
        return statistics.difference(these, those) if these and those else None


@dataclasses.dataclass(frozen=True, eq=False)
class Diagnosed:
    """A diagnosis among other runs. It has a record once it is finished."""

    name: str
    layout: DiagnosisLayout
    parent: Run | None
    record: State | None


class ExperimentResult:
    """`stages` lists the Memento stages that have been scored, and not trained on since."""

    def __init__(self, path: str | Path, read_run: Callable[[Path], Run] = Run) -> None:
        self.layout = layout = ExperimentLayout(path)
        record = layout.read_record()
        self.parent = parent = read_run(layout.stage(0).path)
        self.stages: list[Stage] = []
        for number, scores in enumerate(record["scores"], 1):
            memento = read_run(layout.stage(number).path)
            continued = read_run(layout.continued(number).path)
            if scores["versions"][-3:] != [run.version for run in (parent, memento, continued)]:
                break
            played = scores["returns"], scores.get("handed_over")
            self.stages.append(Stage(number, parent, memento, continued, *played))
            parent = memento
        self.finished = len(self.stages) == record["num_stages"]
