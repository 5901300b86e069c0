"""The three phases of a diagnosis: the parent, the forks, and the best of those."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from dopamine_memento.config.configuration import Config
from dopamine_memento.config.setting_kinds import RESOURCES
from dopamine_memento.interfaces import State
from dopamine_memento.memento.forks import PARENT_DIR, version_of
from dopamine_memento.messages import UserError, say
from dopamine_memento.reports.page import PAGE
from dopamine_memento.reports.verdict import CONTROL
from dopamine_memento.store import copies, storage
from dopamine_memento.store.log_reading import read_rows
from dopamine_memento.store.run_directory import DiagnosisLayout, RunDirectory
from dopamine_memento.training.stored_run import StoredRun
from dopamine_memento.workflows.diagnosis.plan import Plan, steps_of
from dopamine_memento.workflows.diagnosis.progress_bar import following
from dopamine_memento.workflows.diagnosis.running import Workforce
from dopamine_memento.workflows.sweep.job import Job

_ONE_CONTEXT = (
    "The parent's games do not pass through two contexts, with 5% of their steps on either side. "
    "Train a parent whose Runner.context_fn rises as a game goes on."
)
_LEAST_PRACTICE = 0.05
_NO_PRACTICE = (
    "Too few games ended in time for the lanes to practise their late states. Raise "
    "Diagnosis.fork_share."
)


class Search:
    def __init__(self, layout: DiagnosisLayout, plan: Plan, workforce: Workforce) -> None:
        self._layout, self._plan, self._workforce = layout, plan, workforce
        self._trials, self._untested = dict(plan.trials), dict(plan.untested)
        self._numbers = range(plan.settings.replicates)
        self._length = plan.fork_length(plan.parent_steps)

    def measure(self) -> State:
        """All that the verdict rests on."""
        for cause, reason in self._untested.items():
            _say_untested(cause, reason)
        with following(self._runs_to_train, self._total_steps()) as bar:
            bar.set_description("parent")
            parent, survey = self._prepare_parent()
            self._length = self._plan.fork_length(steps := steps_of(parent))
            self._settle_handover(survey["handover"], *survey["handover_range"])
            bar.total = self._total_steps()
            bar.set_description("forks")
            trained = self._train_forks(parent, say if bar.disable else lambda _: None)
            forks = {name: self._record_of(name, parent) for name in self._trials}
            bar.set_description("best")
            best = self._keep_best(forks)
        fork_steps = math.prod(self._length)
        spent = {"parent": steps, "fork": fork_steps, "search": trained * fork_steps}
        return {
            "game": parent.manifest["game"],
            "agent": parent.manifest["agent"],
            "min_gain": self._plan.settings.min_gain,
            "frames": {name: count * self._plan.frames_per_step for name, count in spent.items()},
            "parent": {
                "id": parent.manifest["id"],
                "steps": steps,
                "episodes": survey["episodes"],
                "averages": bool(self._plan.parent.get("Remedies.average")),
            },
            "forks": forks,
            "untested": self._untested,
            "best": best,
        }

    def _runs_to_train(self) -> list[RunDirectory]:
        forks = [self._layout.replicate(x, n) for x in list(self._trials) for n in self._numbers]
        return forks if self._plan.existing else [self._layout.parent, *forks]

    def _total_steps(self) -> int:
        forks = len(self._trials) * len(self._numbers) * math.prod(self._length)
        return forks + (0 if self._plan.existing else self._plan.parent_steps)

    def _prepare_parent(self) -> tuple[StoredRun, State]:
        run, plan = self._layout.parent, self._plan
        job = self._workforce.job(
            run, "survey_parent" if plan.existing else "train_parent", plan.parent
        )
        if job.is_finished and storage.read_json(run.scores)["of"] != version_of(
            StoredRun(run.path)
        ):
            job.layout.receipt(job.name).unlink()  # The user has trained it on.
        self._run_or_raise(job)
        return StoredRun(run.path), storage.read_json(run.scores)

    def _settle_handover(self, found: float | None, low: float, high: float) -> None:
        split = self._trials.get("split")
        if found is None:
            self._give_up(dict.fromkeys(("practice", "split"), _ONE_CONTEXT))
        elif split and (chosen := split.config.get("Remedies.handover")) is not None:
            if not low < chosen <= high:
                why = f"Remedies.handover must be above {low:g} and at most {high:g}"
                self._give_up({"split": f"{why}, so that each copy has 5% of the parent's steps."})
        elif split:
            line = f"Remedies.handover = {found!r}"
            config = split.config.extend([], [line])
            self._trials["split"] = split._replace(lines=[*split.lines, line], config=config)

    def _give_up(self, reasons: Mapping[str, str]) -> None:
        """Drops these forks, and those that are compared with them."""
        for name, trial in list(self._trials.items()):
            if reason := reasons.get(name) or reasons.get(trial.compared_with):
                _say_untested(trial.cause, reason)
                self._untested[self._trials.pop(name).cause] = reason

    def _train_forks(self, parent: StoredRun, tell: Callable[[str], None]) -> int:
        """Returns how many replicates have been trained."""
        layout, origin, stale, jobs = self._layout, version_of(parent), [], {}
        # The slowest are last in the table. They go first, so that no core idles at the end.
        for name in reversed(self._trials):
            for number in self._numbers:
                run = layout.replicate(name, number)
                config = self._plan.replicate(name, number, self._length)
                config = config.set({PARENT_DIR: str(layout.parent.path)})
                resumed = _resumed(run, config, origin)
                stale += [] if resumed else [run.path]
                jobs[run] = name, resumed or config
        self._supersede(stale)
        planned = [
            self._workforce.job(run, "train_fork", x, origin) for run, (_, x) in jobs.items()
        ]
        failures = self._run(planned, tell)
        reasons = {
            name: f"The fork {name} failed: {failures[job.name]}"
            for job, (name, _) in zip(planned, jobs.values(), strict=True)
            if job.name in failures
        }
        if CONTROL in reasons:
            raise UserError(reasons[CONTROL])
        self._give_up(reasons)
        if (
            "practice" in self._trials
            and min(map(self._practised, self._numbers)) < _LEAST_PRACTICE
        ):
            self._give_up({"practice": _NO_PRACTICE})
        return len(planned) - len(failures)

    def _practised(self, number: int) -> float:
        """The share of a replicate's steps that lie in finished episodes from late states."""
        episodes = read_rows(self._layout.replicate("practice", number).episodes)
        late = sum(row["length"] for row in episodes if row.get("added_start"))
        return late / math.prod(self._length)

    def _record_of(self, name: str, parent: StoredRun) -> State:
        trial, runs = self._trials[name], (self._layout.replicate(name, n) for n in self._numbers)
        steps = steps_of(parent) - parent.steps_before + math.prod(self._length)
        iterations = math.ceil(steps / self._plan.parent.get("Runner.training_steps"))
        return {
            "cause": trial.cause,
            "compared_with": trial.compared_with,
            "gin": trial.lines or [f"Runner.num_iterations = {iterations}"],
            "replicates": [storage.read_json(run.scores) for run in runs],
        }

    def _keep_best(self, forks: State) -> State:
        scores = {
            (name, number, weights): np.mean(replicate[weights])
            for name, fork in forks.items()
            for number, replicate in enumerate(fork["replicates"])
            for weights in ("plain", "averaged")
        }
        name, number, weights = max(scores, key=scores.__getitem__)
        best, chosen = self._layout.best, self._layout.replicate(name, number)
        config = StoredRun(chosen.path).config().set({"Remedies.average": weights == "averaged"})

        def choose_weights(copy: RunDirectory) -> None:
            manifest = copy.read_manifest()
            storage.write_text(copy.config, config.to_text())
            manifest["settings"]["Remedies.average"] = repr(weights == "averaged")
            copy.write_manifest(manifest, finished=True)

        here = config.set({"Runner.num_workers": self._plan.parent.get("Runner.num_workers")})
        job = self._workforce.job(best, "score_best", here, rests_on=chosen.id)
        if not job.is_finished:
            self._supersede([best.path] * best.path.exists())
            copies.copy_run(chosen.path, best.path, choose_weights)
        self._run_or_raise(job)
        choice = {"fork": name, "replicate": number, "weights": weights}
        return choice | storage.read_json(best.scores)

    def _run(self, jobs: Sequence[Job], tell: Callable[[str], None] = say) -> dict[str, str]:
        # An earlier verdict must not pass for that of the settings that are now recorded.
        if self._layout.record.exists() and not all(job.is_finished for job in jobs):
            self._supersede([self._layout.path / PAGE, self._layout.record])
        return self._workforce.run(jobs, tell)

    def _run_or_raise(self, job: Job) -> None:
        if failures := self._run([job]):
            raise UserError(f"{job.name}: {failures[job.name]}")

    def _supersede(self, paths: Sequence[Path]) -> None:
        if paths:
            aside = copies.supersede(paths, self._layout.path / "superseded")
            what = (
                paths[0].name if len(paths) == 1 else f"{paths[-1].name} and {len(paths) - 1} more"
            )
            say(f"Moved {what} to {aside}, as the diagnosis has changed.")


def _say_untested(cause: str, reason: str) -> None:
    say(f"The cause {cause} cannot be tested. {reason}")


def _resumed(directory: RunDirectory, config: Config, origin: State) -> Config | None:
    """The configuration with which a replicate goes on, if it is the one asked for.

    Its length is part of what it is, since its remedies and its late weights depend on that.
    """
    if not directory.config.exists():
        return config
    stored = (run := StoredRun(directory.path)).config()
    if run.checkpoints.paths():  # It no longer needs the parent, which may have moved.
        config = config.set({PARENT_DIR: stored.get(PARENT_DIR)})
    is_ours = origin.items() <= (run.manifest.get("fork") or {}).items()
    return config if is_ours and not config.differences(stored, RESOURCES) else None
