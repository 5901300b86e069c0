"""`experiment`: parent, Memento stages, controls, interference and report in one resumable go."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from dopamine_memento.agents import schedules
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.gin_files import import_named
from dopamine_memento.interfaces import Snapshot, State
from dopamine_memento.interference.measure import measure_run
from dopamine_memento.interference.settings import Interference
from dopamine_memento.memento.inheritance import Memento
from dopamine_memento.memento.relay import handover_of, play_relay
from dopamine_memento.memento.stages import Experiment
from dopamine_memento.messages import UserError, say
from dopamine_memento.reports.figures import experiment_curves
from dopamine_memento.reports.page import PAGE, write_report
from dopamine_memento.reports.results import ExperimentResult
from dopamine_memento.store import copies, storage
from dopamine_memento.store.run_directory import (
    ExperimentLayout,
    RunDirectory,
    SweepLayout,
    check_unclaimed,
    locked,
)
from dopamine_memento.training.evaluation import PolicyFactory, play_episodes
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun, config_at, settings_of
from dopamine_memento.user_code import libraries_only
from dopamine_memento.workflows.train import train_with

_PARENT_DIR = "Memento.parent_dir"


@dataclasses.dataclass(frozen=True)
class Plan:
    whole: Config
    stages: list[Config]  # The parent first.
    num_episodes: int
    interference: Config | None


def run_experiment(
    base_dir: str | Path, gin_files: Sequence[str | Path] = (), gin_bindings: Sequence[str] = ()
) -> ExperimentResult:
    """Runs or resumes the experiment in `base_dir`.

    Without gin files, an existing experiment goes on with its own configuration and the bindings.
    """
    layout = ExperimentLayout(base_dir)
    with libraries_only(layout.exists):
        import_named(gin_files, gin_bindings)
        stored = config_at(layout.path)
        config = (Config() if gin_files else stored).extend(gin_files, gin_bindings)
        return run_experiment_with(layout, config.resuming(stored))


def run_experiment_with(layout: ExperimentLayout, config: Config) -> ExperimentResult:
    begun = layout.exists
    plan = plan_experiment(config, try_environment=not begun)
    _check_directory(layout, plan, begun)
    with locked(layout.path):
        # Earlier scores stay out of reports until their stage is known to be unchanged.
        old = layout.read_record() if begun else {}
        earlier = [*old.get("scores", []), *old.get("earlier_scores", [])]
        record: State = {
            "num_stages": len(plan.stages) - 1,
            "scores": [],
            "earlier_scores": earlier,
        }
        storage.write_json(layout.record, record)
        storage.write_text(layout.config, plan.whole.to_text())
        _train(layout.stage(0), plan.stages[0])
        for number, stage in enumerate(plan.stages[1:], 1):
            _train_stage(layout, number, stage)
            record["scores"].append(_score_stage(layout, number, plan.num_episodes, earlier))
            storage.write_json(layout.record, record)
        storage.write_json(layout.record, record | {"earlier_scores": []})
        if plan.interference:
            measure_run(StoredRun(layout.stage(0).path), plan.interference, reuse=True)
        result = ExperimentResult(layout.path)
        experiment_curves(result).savefig(layout.curves, dpi=150)
        write_report(layout.path)
    return result


def plan_experiment(config: Config, try_environment: bool = True) -> Plan:
    """Builds every stage's parts once, so that a bad binding stops the experiment at its start."""
    with config.active():
        settings = (setup := Setup().for_training()).runner
        if settings.learning_check:
            raise UserError(
                "Runner.learning_check is for `train`: it would cut the controls short."
            )
        parent = config.operative()
        if (memento := Memento()).parent_dir is not None:
            raise UserError(f"{_PARENT_DIR} would have no effect: an experiment trains its own.")
        if not memento.restart_exploration:
            memento.create_setup()  # Not every agent allows that.
        child = config.operative()
        if (experiment := Experiment()).measure_interference:
            Interference()
        config.check_all_used()
        lengths = experiment.stage_lengths(settings.num_iterations)
        children = [child.set({"Runner.num_iterations": length}) for length in lengths]
        whole = config.operative()
        _check_learning_rates(setup, memento, lengths)
        if try_environment:
            setup.check_environment(launches=True)
    added = {key: value for key, value in whole.bindings.items() if key not in child.bindings}
    own = {key: value for key, value in added.items() if key.configurable != "Experiment"}
    measuring = dataclasses.replace(whole, bindings={**parent.bindings, **own}) if own else None
    return Plan(whole, [parent, *children], experiment.num_episodes, measuring)


def _check_learning_rates(parent: Setup, memento: Memento, lengths: Sequence[int]) -> None:
    """Each Memento agent and its continued parent must learn, and at the same rate."""
    if memento.restart_schedule:
        raise UserError(
            "Memento.restart_schedule is for `train`: the continued parent would have another "
            "learning rate than the Memento agent."
        )
    runner, agent = parent.runner, parent.agent
    if runner.time_budget_seconds and not runner.step_budget:
        return  # Its length is unknown, so each stage is checked as it begins.
    earlier = [runner, *(dataclasses.replace(runner, num_iterations=x) for x in lengths[:-1])]
    if schedules.is_spent(agent, None, sum(agent.updates_in(x.total_steps) for x in earlier)):
        raise UserError(
            "The learning rate would come to 0 before the last Memento agent and its control "
            "begin. Bind a schedule that covers their training too."
        )


def _check_directory(layout: ExperimentLayout, plan: Plan, begun: bool) -> None:
    if not begun:
        runs = [layout.stage(number).path for number in range(len(plan.stages))]
        own = [layout.config, layout.curves, layout.path / PAGE, RunDirectory(layout.path).manifest]
        own += [layout.record, SweepLayout(layout.path).record]
        check_unclaimed(layout.path, [*runs, *own])
    else:
        layout.read_record()
    forks = map(layout.continued, range(1, len(plan.stages)))
    check_unclaimed(layout.path, [fork.path for fork in forks if not fork.exists])
    for number, config in enumerate(plan.stages):
        if (directory := layout.stage(number)).config.exists():
            run = StoredRun(directory.path)
            run.check_same_run(config, free=[_PARENT_DIR])
            run.check_not_longer_than(config)
            if directory.replay_was_dropped:
                is_forked_anew = (
                    number + 1 < len(plan.stages) and not layout.continued(number + 1).exists
                )
                if is_forked_anew or not run.is_finished(settings_of(config)):
                    directory.check_replay_remains()


def _train(directory: RunDirectory, config: Config) -> None:
    """Skips a finished run, whose replay would take long to load, if its weights are intact."""
    if directory.is_finished:
        with (run := StoredRun(directory.path)).restored() as (setup, checkpoint):
            finished = (
                run.is_finished(setup.runner) and checkpoint.path == run.checkpoints.paths()[-1]
            )
        if finished and not config.differences(run.config(), ignoring=["Runner.num_workers"]):
            return
    train_with(directory, config)


def _train_stage(layout: ExperimentLayout, number: int, config: Config) -> None:
    parent = StoredRun(layout.stage(number - 1).path)
    memento, continued = layout.stage(number), layout.continued(number)
    parent_dir = str(parent.directory.path)
    if memento.config.exists():
        existing = StoredRun(memento.path)
        origin = existing.manifest["memento"]
        if (origin["parent_id"], origin["parent_steps"]) == _version(parent):
            parent_dir = existing.config().get(_PARENT_DIR)  # The experiment may have moved.
        else:
            _supersede(layout, [continued.path, memento.path])
    _train(memento, config.set({_PARENT_DIR: parent_dir}))

    control = _continued_config(parent, StoredRun(memento.path))
    control = control.set({"Runner.num_workers": config.get("Runner.num_workers")})
    if continued.exists:
        fork = StoredRun(continued.path)
        if fork.manifest["id"] != parent.manifest["id"] or fork.is_longer_than(
            settings_of(control)
        ):
            _supersede(layout, [continued.path])
    if not continued.path.exists():
        copies.copy_run(parent.directory.path, continued.path, copies.reopen)
    _train(continued, control)


def _continued_config(parent: StoredRun, memento: StoredRun) -> Config:
    """The parent's own configuration, for as many more steps as the Memento agent took."""
    runs = (parent, memento)
    steps = sum(min(run.progress().steps, settings_of(run.config()).planned_steps) for run in runs)
    iteration_steps = settings_of(parent.config()).training_steps
    return parent.config().set(
        {
            "Runner.num_iterations": math.ceil(steps / iteration_steps),
            "Runner.step_budget": steps if steps % iteration_steps else None,
            "Runner.time_budget_seconds": None,
        }
    )


def _version(run: StoredRun) -> tuple[str, int]:
    return run.manifest["id"], run.progress().steps


def _supersede(layout: ExperimentLayout, paths: Sequence[Path]) -> None:
    aside = copies.supersede(paths, layout.superseded)
    say(f"What {paths[-1].name} rests on has changed, so it starts anew; see {aside}.")


def _score_stage(
    layout: ExperimentLayout, number: int, num_episodes: int, earlier: Sequence[State]
) -> State:
    """Plays each agent and control with the same epsilon, episode count and random streams."""
    chain = [StoredRun(layout.stage(stage).path) for stage in range(number + 1)]
    runs = [*chain, StoredRun(layout.continued(number).path)]
    scored = {"num_episodes": num_episodes, "versions": [list(_version(run)) for run in runs]}
    stored = next((scores for scores in earlier if scored.items() <= scores.items()), {})
    # A record from before hand-overs were counted has its relay played again.
    if stored and (stored["returns"]["relay"] is None or "handed_over" in stored):
        return stored

    say(f"Scoring stage {number} and its controls on {num_episodes} episodes each.")
    setups = []
    for run in runs:
        with run.restored() as (setup, _):
            setups.append(setup)
    *stages, continued = (setup.agent.policy for setup in setups)
    parent, memento = stages[-2:]
    handovers = [handover_of(run.manifest["memento"]) for run in chain[1:]]
    setup = setups[number]
    seed = setup.seed(Stream.SCORING)
    own_start, plateau = chain[-2].start_states(setup), chain[-1].start_states(setup)
    with chain[-1].config().active(), setup.open_evaluation_envs() as envs:

        def play(policy: PolicyFactory, starts: Sequence[Snapshot]) -> list[float]:
            episodes = play_episodes(envs, policy, seed, starts, num_episodes)
            return [episode.score for episode in episodes]

        returns = stored.get("returns") or {
            "parent": play(parent, own_start),
            "memento": play(memento, plateau),
            "frozen_parent": play(parent, plateau),
            "continued_parent": play(continued, plateau),
            "continued_parent_own_start": play(continued, own_start),
        }
        relay, handed_over = None, None
        if math.isfinite(handovers[-1]):
            relay, handed_over = play_relay(envs, stages, handovers, seed, num_episodes)
    return scored | {"returns": returns | {"relay": relay}, "handed_over": handed_over}
