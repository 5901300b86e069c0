"""Runs and experiments, as read from their directories."""

import functools
from pathlib import Path

import pandas as pd

from dopamine_memento import storage
from dopamine_memento.interfaces import State
from dopamine_memento.reports import statistics
from dopamine_memento.training.run_directory import (
    EXPERIMENT_FILE,
    RunDirectory,
    final_score,
    read_rows,
)

# Present in every table of metrics, even one without rows.
_COLUMNS = ["iteration", "agent_steps", "frames", "train_average_return", "train_max_return"]


class Run:
    def __init__(self, path: str | Path) -> None:
        self.directory = RunDirectory(path)
        self.manifest = self.directory.read_manifest()
        self.game: str = self.manifest["game"]
        self.memento: State | None = self.manifest["memento"]
        self.frames_before: int = self.memento["frames_before"] if self.memento else 0
        rows = read_rows(self.directory.metrics)
        self.score = final_score(rows)
        self.finished = len(rows) >= self.manifest["num_iterations"] or (
            bool(rows) and "ended_by" in rows[-1]
        )
        table = pd.DataFrame(rows)
        table[_COLUMNS] = table.reindex(columns=_COLUMNS).astype(float)
        self.metrics = table

    @property
    def frames(self) -> int:
        """All the training behind this agent, that of earlier stages included."""
        return self.frames_before + int(self.metrics["frames"].to_numpy().max(initial=0))

    @functools.cached_property
    def trend(self) -> statistics.Trend:
        return statistics.trend(self.metrics["train_average_return"].to_numpy())


class ExperimentLayout:
    """Where an experiment keeps its runs. Stage 0 is the parent."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / EXPERIMENT_FILE
        self.config = self.path / "experiment.gin"
        self.curves = self.path / "curves.png"
        self.superseded = self.path / "superseded"

    def stage(self, number: int) -> RunDirectory:
        return RunDirectory(self.path / (f"memento_{number}" if number else "parent"))

    def continued(self, number: int) -> RunDirectory:
        """The control for a Memento stage: the stage before it, trained on."""
        return RunDirectory(self.path / f"continued_{number}")


class Stage:
    """A Memento agent with its controls. `returns` holds each one's fresh episodes, by name."""

    def __init__(self, layout: ExperimentLayout, number: int, returns: State) -> None:
        self.number = number
        self.parent = Run(layout.stage(number - 1).path)
        self.memento = Run(layout.stage(number).path)
        self.continued = Run(layout.continued(number).path)
        self.returns: dict[str, list[float] | None] = returns

    def gain(self, over: str, of: str = "memento") -> statistics.Estimate | None:
        these, those = self.returns[of], self.returns[over]
        return statistics.difference(these, those) if these and those else None


class ExperimentResult:
    """`stages` lists the Memento stages that have been scored."""

    def __init__(self, path: str | Path) -> None:
        self.layout = layout = ExperimentLayout(path)
        record = storage.read_json(layout.record)
        self.stages = [
            Stage(layout, number, scores["returns"])
            for number, scores in enumerate(record["scores"], 1)
        ]
        self.finished = len(self.stages) == record["num_stages"]
        self.parent = Run(layout.stage(0).path)
