"""All the runs below a directory, grouped into variants."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError
from dopamine_memento.reports.results import Diagnosed, ExperimentResult, Run
from dopamine_memento.reports.settings import variant_settings
from dopamine_memento.store.run_directory import (
    DiagnosisLayout,
    ExperimentLayout,
    RunDirectory,
    SweepLayout,
)

_MAX_SETTINGS_IN_LABEL = 3
_MAX_PANELS = 12


@dataclasses.dataclass(eq=False)
class Variant:
    """The runs, over games and seeds, of one configuration in one role."""

    agent: str
    role: str  # Empty for an agent that simply trains from the game's start.
    settings: dict[str, str]
    runs: list[Run]
    label: str = ""
    # What all its runs chose on the axes of their sweep.
    choices: State = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def originals(self) -> list[Run]:
        """A copy is no further seed: of runs that repeat each other, this keeps the longest."""
        kept: dict[int, list[Run]] = collections.defaultdict(list)
        for run in sorted(self.runs, key=lambda run: (-run.frames, not run.finished)):
            if not any(map(run.repeats, peers := kept[run.manifest["seed"]])):
                peers.append(run)
        return [run for run in self.runs if run in kept[run.manifest["seed"]]]

    @property
    def scored_runs(self) -> list[Run]:
        """An unfinished run's last tenth does not compare with a finished one's.

        Forks share their parent's training, so they are not seeds, and only `judge` compares them.
        """
        return [r for r in self.originals if r.finished and r.score is not None and not r.fork]

    def distance(self, other: "Variant") -> int:
        return len(self.settings.items() ^ other.settings.items())


class Study:
    """`baseline` is a run of the variant with which variants of another kind are compared."""

    def __init__(self, base_dir: str | Path, baseline: str | Path | None = None) -> None:
        self.path = Path(base_dir).expanduser()
        if not self.path.is_dir():
            raise UserError(f"{self.path} is not a directory.")
        self.name = self.path.resolve().name
        self.experiments: list[ExperimentResult] = []
        self.diagnoses: list[Diagnosed] = []
        self.diagnosis_of: dict[Run, Diagnosed] = {}
        self.runs: list[Run] = []
        # A continued parent, by the run that it was forked from.
        self.forked_from: dict[Run, Run] = {}
        self._extra_iterations: dict[Run, str] = {}
        self._read_run = functools.cache(Run)
        self._sweeps: dict[Path, dict[str, State]] = {}
        for path in _discover(self.path):
            if ExperimentLayout(path).exists:
                self._add_experiment(path)
            elif DiagnosisLayout(path).exists:
                self._add_diagnosis(path)
            else:
                self._add_run(path)
        if not self.runs:
            raise UserError(f"There is no run in or below {self.path}.")
        self._by_id = {r.manifest["id"]: r for r in self.runs if r not in self.forked_from}
        self._own_settings = variant_settings(self.runs)
        self.variants = self._group()
        self.variant_of = {run: variant for variant in self.variants for run in variant.runs}
        self.games = sorted({run.game for run in self.runs})
        # MinAtar's games have the same names.
        self.atari_games = sorted({r.game for r in self.runs if r.manifest["suite"] == "atari"})
        self.baselines = self._choose_baselines(baseline)

    @property
    def is_one_experiment(self) -> bool:
        return len(self.experiments) == 1 and all(
            run.directory.path.parent == self.experiments[0].layout.path for run in self.runs
        )

    @property
    def lone_diagnosis(self) -> State | None:
        """The record of a finished diagnosis, if the study holds nothing else."""
        is_alone = len(self.diagnoses) == 1 and len(self.diagnosis_of) == len(self.runs)
        return self.diagnoses[0].record if is_alone else None

    def parent_of(self, run: Run) -> Run | None:
        """A Memento run's, if it is here."""
        return self._by_id.get(run.memento["parent_id"]) if run.memento else None

    def on_one_axis(self, run: Run, rows: pd.DataFrame) -> pd.DataFrame:
        """Counts earlier stages' frames in, and drops what a control copied from its parent."""
        rows = rows.assign(frames=rows["frames"] + run.frames_before)
        parent = self.forked_from.get(run)
        return rows[rows["frames"] > parent.frames] if parent else rows

    def examples(self, runs: Sequence[Run], limit: int = _MAX_PANELS) -> tuple[list[Run], str]:
        """One run of each game and variant, for figures with a panel for each, and a note.

        Whatever the limit, every variant has a run among them.
        """
        by_variant: dict[Variant, dict[str, Run]] = {variant: {} for variant in self.variants}
        for run in sorted(runs, key=lambda run: (run.game, not run.finished)):
            by_variant[self.variant_of[run]].setdefault(run.game, run)
        each = [list(games.values()) for games in by_variant.values() if games]
        in_turn = [run for turn in itertools.zip_longest(*each) for run in turn if run]
        chosen = in_turn[: max(limit, len(each))]
        return chosen, f" Shown: {len(chosen)} of {len(runs)} runs." * (len(chosen) < len(runs))

    def choices(self, run: Run) -> State:
        """By axis, if the run or the experiment or diagnosis around it is of a sweep."""
        path, diagnosis = run.directory.path.absolute(), self.diagnosis_of.get(run)
        for point in [diagnosis.layout.path.absolute()] if diagnosis else [path, path.parent]:
            if (sweep := SweepLayout(point.parent)).has_run(point.name):
                if sweep.path not in self._sweeps:
                    self._sweeps[sweep.path] = sweep.choices()
                return self._sweeps[sweep.path].get(point.name, {})
        return {}

    def fork_of(self, run: Run) -> tuple[str, int] | None:
        """The fork's name and the replicate's number, if the run is a diagnosis's fork."""
        diagnosis = self.diagnosis_of.get(run)
        return diagnosis.layout.fork_in(run.directory) if diagnosis else None

    def seed(self, run: Run) -> int:
        """A fork's is its parent's, where that is here: it is no further seed."""
        diagnosis = self.diagnosis_of.get(run)
        parent = (
            diagnosis.parent if diagnosis else run.fork and self._by_id.get(run.fork["parent_id"])
        )
        return (parent or run).manifest["seed"]

    def _add_diagnosis(self, path: Path) -> None:
        layout = DiagnosisLayout(path)
        runs = [self._add_run(run.path) for run in layout.runs()]
        name = self.name if path == self.path else path.relative_to(self.path).as_posix()
        record = layout.read_record() if layout.record.exists() else None
        diagnosis = Diagnosed(name, layout, runs[0] if layout.parent.exists else None, record)
        self.diagnoses.append(diagnosis)
        self.diagnosis_of |= dict.fromkeys(runs, diagnosis)

    def _add_run(self, path: Path) -> Run:
        run = self._read_run(path)
        if path != self.path:
            run.name = path.relative_to(self.path).as_posix()
        self.runs.append(run)
        return run

    def _add_experiment(self, path: Path) -> None:
        layout = ExperimentLayout(path)
        if not layout.stage(0).exists:
            return
        self.experiments.append(experiment := ExperimentResult(path, self._read_run))
        number = 0
        while layout.stage(number).exists:
            stage = self._add_run(layout.stage(number).path)
            number += 1
            if layout.continued(number).exists:
                fork = self._add_run(layout.continued(number).path)
                self.forked_from[fork] = stage
                # Only a scored stage's control is known to have trained as long as its Memento.
                fork.finished &= number <= len(experiment.stages)
                memento = layout.stage(number)
                length = memento.read_manifest()["num_iterations"] if memento.exists else None
                self._extra_iterations[fork] = str(length)

    def _settings(self, run: Run) -> dict[str, str]:
        """What makes a run's variant: its own settings, and how its parent's differ from them."""
        if parent := self.forked_from.get(run):
            # Its own length is a count of steps, which differs a little from seed to seed.
            return self._settings(parent) | {"extra_iterations": self._extra_iterations[run]}
        if self.fork_of(run) and (parent := self.diagnosis_of[run].parent):
            return self._settings(parent)  # Its role names what it changes.
        own = self._own_settings[run]
        parent = self.parent_of(run)
        inherited = self._settings(parent).items() - own.items() if parent else set()
        return own | {f"{key}.parent_{_parameter(key)}": value for key, value in sorted(inherited)}

    def _group(self) -> list[Variant]:
        variants: dict[object, Variant] = {}
        for run in self.runs:
            stage = run.memento["stage"] if run.memento else 0
            role = "" if not stage else "Memento" if stage == 1 else f"Memento {stage}"
            role = f"{role} continued".strip() if run in self.forked_from else role
            if fork := self.fork_of(run):
                role = f"fork {fork[0]}"
            elif run.fork:
                role = f"fork {role}".strip()
            agent, settings = _agent_name(run), self._settings(run)
            key = (agent, role, *sorted(settings.items()))
            choices = self.choices(run)
            variant = variants.setdefault(key, Variant(agent, role, settings, [], choices=choices))
            variant.runs.append(run)
            variant.choices = {a: c for a, c in variant.choices.items() if choices.get(a) == c}
        ordered = sorted(variants.values(), key=lambda v: (bool(v.role), v.agent, v.role))
        _label(ordered)
        return ordered

    def _choose_baselines(self, chosen: str | Path | None) -> list[Variant]:
        plain = [variant for variant in self.variants if not variant.role]
        if chosen is not None:
            wanted = Path(chosen).expanduser().resolve()
            named = [v for v in plain if wanted in [r.directory.path.resolve() for r in v.runs]]
            if not named:
                raise UserError(f"The baseline {chosen} is not a parent run below {self.path}.")
            return named
        parent_ids = {run.memento["parent_id"] for run in self.runs if run.memento}
        parents = [v for v in plain if any(run.manifest["id"] in parent_ids for run in v.runs)]
        swept = {run.name: variant for variant in plain for run in variant.scored_runs}
        order = self._sweeps.get(self.path.absolute(), {})
        first = [swept[name] for name in order if name in swept][:1]
        # Failing those, the variant from which the others depart least; of equals, the shortest.
        central = sorted(
            plain, key=lambda v: (sum(map(v.distance, plain)), v.runs[0].manifest["num_iterations"])
        )
        return parents or first or central[:1]


def _parameter(key: str) -> str:
    return key.rpartition(".")[2]


def _agent_name(run: Run) -> str:
    agent: str = run.manifest["agent"].removesuffix("_options")
    name = {"jax_dqn": "DQN", "jax_rainbow": "Rainbow"}.get(agent, agent)
    name = name.upper() if name in ("pqn", "sac", "ppo", "ppg") else name
    replay = [
        run.settings.get(f"JaxRainbowAgent.{key}") for key in ("update_horizon", "replay_scheme")
    ]
    name = "C51" if replay == ["1", "'uniform'"] else name
    ours = ("Runner.", "JaxDQNAgent.", "JaxRainbowAgent.", "PPOAgent.", "PQNAgent.")
    own = {_parameter(key): value for key, value in run.settings.items() if key.startswith(ours)}
    parts = {
        "CTS": "CTSBonus" in own.get("reward_transforms", ""),
        "options": agent != run.manifest["agent"],
        "C-SWM": own.get("network", "").endswith("CSWMTorso"),
        "MONet": own.get("network", "").endswith("MONetTorso"),
        "noisy": own.get("noise_scale", "0") not in ("0", "0.0"),
        "LSTM": own.get("lstm_units", "0") != "0",
        "UCB": run.settings.get("DrAC.choices", "").count("@") > 1,
        **{name: own.get("regulariser", "").endswith(name) for name in ("DrAC", "Mixreg")},
    }
    return "-".join([name, *(part for part, is_there in parts.items() if is_there)])


def _discover(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        path = Path(folder)
        if path.resolve() in visited:
            subfolders.clear()
            continue
        visited.add(path.resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if any(kind(path).exists for kind in (ExperimentLayout, RunDirectory, DiagnosisLayout)):
            subfolders.clear()
            yield path


def _label(variants: Sequence[Variant]) -> None:
    """Names each variant by its agent and role, and by where it departs from most peers."""
    taken: collections.Counter[str] = collections.Counter()
    for variant in variants:
        peers = [v for v in variants if (v.agent, v.role) == (variant.agent, variant.role)]
        # A default that was filled in for a part which the variant lacks says nothing about it.
        written = {key for run in variant.runs for key in run.settings}
        unused = {key for peer in peers for run in peer.runs for key in run.settings} - written
        varied = [
            f"{_parameter(key)}={value}"
            for key, value in variant.settings.items()
            if key not in unused
            and 2 * sum(peer.settings.get(key) == value for peer in peers) <= len(peers)
        ]
        chosen = variant.choices.items()
        varied = [
            f"{a}={c}" for a, c in chosen if any(p.choices.get(a, c) != c for p in peers)
        ] or varied
        if len(varied) > _MAX_SETTINGS_IN_LABEL:
            varied[_MAX_SETTINGS_IN_LABEL:] = ["…"]
        label = f"{variant.agent} {variant.role}".strip()
        label += f" ({', '.join(varied)})" if varied else ""
        taken[label] += 1
        variant.label = label + (f" #{taken[label]}" if taken[label] > 1 else "")
