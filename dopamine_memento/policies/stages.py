"""Reads trained networks from a run, an experiment or a saved policy, and saves them."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import jax

from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config
from dopamine_memento.envs.shipping import WithBindings
from dopamine_memento.interfaces import EnvSpec, State
from dopamine_memento.memento.relay import handover_of
from dopamine_memento.messages import UserError
from dopamine_memento.policies.bindings import check_changes, without_training
from dopamine_memento.store import storage, weights
from dopamine_memento.store.run_directory import ExperimentLayout
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.runner import create_runner
from dopamine_memento.training.setup import build_agent, create_game
from dopamine_memento.training.stored_run import StoredRun

_PARAMS, _AVERAGE = "agent.params.", f"{weights.AVERAGE}."


class Stage:
    """One trained network, with the configuration that builds it and its environment."""

    def __init__(self, stored: Config, bindings: Sequence[str], record: State, path: Path) -> None:
        self.config = config = stored.extend([], bindings)
        check_changes(config, stored, is_saved_policy="spec" in record)
        self.number: int = record["number"]  # 0, or its place in a chain of Memento agents.
        self.iteration: int = record["iteration"]
        self.handover: float = record["handover"]
        with config.active():
            self.runner = runner = create_runner()
            self.context_fn = runner.context_fn and WithBindings(runner.context_fn)
            # A saved policy plays without its environment's package.
            spec = _read_spec(record["spec"]) if "spec" in record else create_game(runner).spec
            self.agent = agent = build_agent(runner, spec, self.number)
            config.check_all_used()
        agent.trace_within(config.active)
        self._environment: str | None = record.get("environment")
        self.params = weights.arrange(record["params"], agent.weight_shapes.params, path)

    def to_record(self) -> State:
        # A user's module may have registered a Gymnasium environment.
        playing = without_training(self.config, keep_imports=self.agent.spec.suite == "gymnasium")
        return {name: getattr(self, name) for name in ("number", "iteration", "handover")} | {
            "config": without_training(playing, "create_environment_fn").to_text(),
            "environment": self._environment or playing.to_text(),
            "spec": dataclasses.asdict(self.agent.spec),
            "params": jax.device_get(weights.by_name(self.params)),
        }


def _read_spec(fields: State) -> EnvSpec:
    return dataclasses.replace(EnvSpec(**fields), frame_shape=tuple(fields["frame_shape"]))


def environment_at(path: Path) -> tuple[Config, int]:
    """The configuration that builds the last stage's environment, and that stage's number."""
    if not path.is_file():
        return (run := runs_at(path)[-1]).config(), run.stage
    last = _read_file(path)[-1]
    return Config().add(gin_files.parse_stored(path, last["environment"])), last["number"]


def runs_at(path: str | Path) -> list[StoredRun]:
    """The run at `path`, or the stages of the experiment there."""
    if not (layout := ExperimentLayout(path)).exists:
        return [StoredRun(path)]
    record = layout.read_record()
    runs = [StoredRun(layout.stage(number).path) for number in range(len(record["scores"]) + 1)]
    if len(runs) <= record["num_stages"]:
        raise UserError(f"The experiment in {layout.path} is unfinished, so it has no relay yet.")
    return runs


def load_stages(path: str | Path, iteration: int | None, bindings: Sequence[str]) -> list[Stage]:
    path = Path(path).expanduser()
    gin_files.import_named([], bindings)
    if path.is_file():
        saved = _read_file(path)
        records = [(Config().add(gin_files.parse_stored(path, r["config"])), r) for r in saved]
    else:
        records = _read_runs(runs_at(path), iteration, bindings)
    if iteration is not None and (path.is_file() or len(records) > 1):
        raise UserError(f"An iteration can be chosen only in a run, which {path} is not.")
    return [Stage(config, bindings, record, path) for config, record in records]


def save_stages(stages: Sequence[Stage], path: Path) -> None:
    if path.exists():
        try:
            storage.load_tree(path)["policy_stages"]
        except (UserError, KeyError):
            raise UserError(f"{path} exists and is no saved policy. Choose another path.") from None
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.save_tree(path, {"policy_stages": [stage.to_record() for stage in stages]})


def _read_file(path: Path) -> list[State]:
    if not (records := storage.load_tree(path).get("policy_stages")):
        raise UserError(f"{path} is not a saved policy.")
    return records


def _read_runs(
    runs: Sequence[StoredRun], iteration: int | None, bindings: Sequence[str]
) -> list[tuple[Config, State]]:
    records = []
    for run in runs:
        if iteration is None or len(runs) > 1:
            newest, arrays = run.checkpoints.read_newest(
                lambda saved: (Progress.at(saved).last_iteration, saved.arrays())
            )
        else:
            newest = iteration
            arrays = weights.read_arrays(run.directory.kept_policy_path(iteration))
        config = run.config()
        part = _AVERAGE if config.extend([], bindings).get("Remedies.average") else _PARAMS
        record = {
            "number": run.stage,
            "iteration": newest,
            "handover": handover_of(run.manifest["memento"]) if run.stage else -math.inf,
            "params": {k.removeprefix(part): v for k, v in arrays.items() if k.startswith(part)},
        }
        records.append((config, record))
    return records
