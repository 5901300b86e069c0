"""The configurations of a diagnosis's parent and forks, checked before anything trains."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.gin_files import Key, Origin
from dopamine_memento.memento.forks import check_can_fork, open_parent
from dopamine_memento.messages import UserError, say
from dopamine_memento.reports.verdict import CAUSES
from dopamine_memento.store.run_directory import DiagnosisLayout, RunDirectory
from dopamine_memento.training.remedies import switch_of
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.stored_run import StoredRun, config_at, settings_of
from dopamine_memento.workflows.diagnosis import own_forks
from dopamine_memento.workflows.diagnosis.settings import Diagnosis, Question
from dopamine_memento.workflows.sweep.grid import Resources
from dopamine_memento.workflows.train import create_hooks

_OWN_FORKS, _WORKERS = "Diagnosis.own_forks", "Runner.num_workers"
_OF_EVERY_FORK = {
    "Runner.evaluation_steps": 0,
    "Runner.step_budget": None,
    "Runner.time_budget_seconds": None,
    "Runner.learning_check": None,
    "Runner.keep_policy_period": None,
    "Runner.profile_steps": 0,
    "Remedies.average": True,
    "Remedies.start_step": None,
}


class Trial(NamedTuple):
    """One fork, before it has a length or a random stream."""

    cause: str
    compared_with: str
    lines: list[str]  # That apply its change to any run.
    config: Config


@dataclasses.dataclass(frozen=True)
class Plan:
    whole: Config
    settings: Diagnosis
    resources: Resources
    parent: Config
    existing: StoredRun | None  # The parent, unless the diagnosis trains its own.
    parent_steps: int  # As far as they are known before it has trained.
    frames_per_step: int
    trials: dict[str, Trial]
    untested: dict[str, str]  # Why, by cause.

    def fork_length(self, parent_steps: int) -> tuple[int, int]:
        """Its iterations, and the steps of each, which are about as many as the parent's."""
        runner, steps = settings_of(self.parent), self.settings.fork_share * parent_steps
        iterations = max(1, round(steps / runner.training_steps))
        return iterations, max(runner.num_envs, round(steps / iterations))

    def replicate(self, name: str, number: int, length: tuple[int, int]) -> Config:
        seed = zlib.crc32(repr((self.parent.get("Runner.seed"), name, number)).encode())
        names = ("Runner.num_iterations", "Runner.training_steps", "Runner.seed")
        return self.trials[name].config.set(dict(zip(names, (*length, seed), strict=True)))


def steps_of(run: StoredRun) -> int:
    """Without those by which its last round overshot, and with those of its own parent."""
    own = min(run.progress().steps, settings_of(run.config()).planned_steps)
    return own + run.steps_before


def plan_diagnosis(config: Config, layout: DiagnosisLayout | None = None) -> Plan:
    """`layout` is that of the diagnosis, if it has begun."""
    stored = config_at(layout.path) if layout else Config()
    is_stored = config.get(_OWN_FORKS) == stored.get(_OWN_FORKS)
    config = config.resuming(stored)
    own = config.filter(lambda key: key.configurable in ("Diagnosis", "Resources"))
    with own.active():
        settings, resources = Diagnosis(), Resources()
        own.check_all_used()
        own = own.operative()
    changes = {
        name: own_forks.read_lines(lines, layout.config if layout and is_stored else None)
        for name, lines in (settings.own_forks or {}).items()
    }
    own = own.set({_OWN_FORKS: {x: own_forks.as_lines(changes[x]) for x in changes} or None})
    rest = config.without("Diagnosis", "Resources")
    existing = _existing_parent(settings, stored, layout)
    # The jobs may need every accelerator, so this process must not take one.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        parent, tuning = _parent_and_tuning(rest, existing)
        setup, parent = _build(parent)
        if not layout:
            with parent.active():
                setup.check_environment(launches=False)
        steps = steps_of(existing) if existing else setup.runner.total_steps
        _check_lengths(setup, steps, settings.fork_share * steps)
        trials = dict(_trials(settings, parent, setup, tuning, changes))
    unusable = {name: why for name, why in trials.items() if isinstance(why, str)}
    usable = {name: trial for name, trial in trials.items() if isinstance(trial, Trial)}
    untested = {CAUSES[name]: why for name, why in unusable.items()}
    base = rest if existing else parent.filter(lambda key: not _only_tunes(key, parent))
    frames = setup.game.spec.frames_per_step
    whole = base.merge(tuning).merge(own)
    return Plan(whole, settings, resources, parent, existing, steps, frames, usable, untested)


def _existing_parent(
    settings: Diagnosis, stored: Config, layout: DiagnosisLayout | None
) -> StoredRun | None:
    """Once a diagnosis has its copy of the run, the run itself may train on, move or go."""
    binding, path = "Diagnosis.parent_dir", settings.parent_dir
    if not (layout and layout.parent.exists):
        return None if path is None else open_parent(path, binding)
    copy = StoredRun(layout.parent.path)
    another = UserError(f"{layout.path} diagnoses another parent. Use a new base_dir.")
    if (path is None) != (stored.get(binding) is None):
        raise another
    if path is None:
        return None
    if path != stored.get(binding) or RunDirectory(path).exists:
        if (run := StoredRun(path)).manifest["id"] != copy.manifest["id"]:
            raise another
        if run.progress().steps != (steps := copy.progress().steps):
            say(f"This diagnosis is of {path} as it was at step {steps:,}. It has changed since.")
    return copy


def _only_tunes(key: Key, parent: Config) -> bool:
    """Whether it is a setting of a remedy that the parent does not have."""
    switch = key.configurable == "Remedies" and switch_of(key.parameter)
    return bool(switch) and not parent.get(f"Remedies.{switch}")


def _parent_and_tuning(config: Config, existing: StoredRun | None) -> tuple[Config, Config]:
    parent = existing.config() if existing else config
    tuning = config.filter(lambda key: _only_tunes(key, parent))
    config = config.filter(lambda key: key not in tuning.bindings)
    if not existing:
        return config, tuning
    for key, value in config.bindings.items():
        if str(key) != _WORKERS and value != parent.bindings.get(key, ...):
            raise UserError(
                f"{key} would have no effect: the parent has its own configuration. To try this "
                f"change, list it in {_OWN_FORKS}."
            )
    return parent.without("Fork").merge(config.resuming(parent)), tuning


def _build(config: Config, steps_before: int = 0) -> tuple[Setup, Config]:
    with config.active():
        setup = Setup().for_training()
        create_hooks(setup, steps_before)
        config.check_all_used()
        return setup, config.operative()


def _check_lengths(parent: Setup, parent_steps: int, fork_steps: float) -> None:
    agent = parent.agent
    needed, bindings = agent.first_update
    if parent_steps < needed:
        raise UserError(
            f"A parent of {parent_steps:,} steps has learned nothing: its first update needs "
            f"{needed:,}. Train it for longer, or lower {bindings}."
        )
    if isinstance(agent, ReplayAgent):
        needed -= agent.min_replay_history
    if fork_steps < 4 * needed:
        raise UserError(
            f"A fork of {fork_steps:,.0f} steps would hardly learn, as its agent learns every "
            f"{needed:,} steps. Raise Diagnosis.fork_share."
        )


def _trials(
    settings: Diagnosis, parent: Config, setup: Setup, tuning: Config, changes: Mapping[str, Config]
) -> Iterator[tuple[str, Trial | str]]:
    """Each fork, or the reason why it cannot be had."""
    failed: dict[str, str] = {}
    averaging = tuning.filter(lambda key: switch_of(key.parameter) == "average")
    for name, question in settings.questions.items():
        change = changes[name] if name in changes else _remedies(question, tuning)
        other = question.compared_with
        if other in setup.remedies.chosen:  # Then `continued` has it too.
            other = "continued"
        try:
            if name in setup.remedies.chosen and name not in changes:
                raise UserError("The parent already has this remedy.")
            if other in failed:
                raise UserError(failed[other])
            if name in changes:
                own_forks.check_comparable(change, parent)
            fork, config = _build(
                _as_fork(parent.merge(averaging).merge(change)), setup.runner.total_steps
            )
            check_can_fork(setup, fork)
            if name == "practice":
                with config.active():
                    fork.check_environment(launches=True)
            yield name, Trial(CAUSES.get(name, name), other, own_forks.as_lines(change), config)
        except UserError as error:
            if name == "continued" or name in changes:
                raise UserError(f"The fork {name}: {error}") from None
            failed[name] = str(error).splitlines()[0]
            yield name, failed[name]
    asked = {remedy for question in settings.questions.values() for remedy in question.remedies}
    for key in tuning.bindings:
        is_meant = tuning.origins[key] is not Origin.STORED
        if is_meant and switch_of(key.parameter) not in {"average", *asked}:
            raise UserError(f"{key} would have no effect: Diagnosis.forks leaves its fork out.")


def _remedies(question: Question, tuning: Config) -> Config:
    switches: dict[str, Any] = {f"Remedies.{name}": True for name in question.remedies}
    own = tuning.filter(lambda key: switch_of(key.parameter) in question.remedies)
    return Config().set(switches).merge(dataclasses.replace(own, imports=()))


def _as_fork(config: Config) -> Config:
    hooks = dict.fromkeys([*map(repr, config.get("Runner.hooks") or ()), "@KeepLateWeights"])
    return config.set(_OF_EVERY_FORK).extend([], [f"Runner.hooks = [{', '.join(hooks)}]"])
