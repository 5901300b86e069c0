"""A study's findings in full sentences, with every number and caveat."""

import collections
from collections.abc import Iterator, Sequence

from dopamine_memento.reports import diagnosis_findings, diagnosis_summary, findings, measurements
from dopamine_memento.reports.catching_up import catch_ups
from dopamine_memento.reports.comparisons import Comparison, describe_relays
from dopamine_memento.reports.findings import count
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.statistics import Trend
from dopamine_memento.reports.study import Study

# A study this small is described run by run.
_MAX_RUNS_IN_WORDS = 3


def describe_scores(study: Study, comparisons: Sequence[Comparison]) -> list[str]:
    """As paragraphs."""
    if record := study.lone_diagnosis:
        return diagnosis_findings.answer(record)
    paragraphs = list(diagnosis_summary.describe(study, diagnosis_summary.groups(study)))
    if len(study.diagnosis_of) < len(study.runs):
        return paragraphs + _describe_runs(study, comparisons)
    return paragraphs + [f"Before their diagnoses, {c.describe()}" for c in comparisons]


def _describe_runs(study: Study, comparisons: Sequence[Comparison]) -> list[str]:
    if study.is_one_experiment:
        (experiment,) = study.experiments
        paragraphs = [findings.describe_run(experiment.parent, "The parent")]
        paragraphs += [" ".join(findings.describe_stage(stage)) for stage in experiment.stages]
        if not experiment.finished:
            paragraphs.append("The experiment is unfinished: not every stage has current scores.")
    elif len(study.runs) <= _MAX_RUNS_IN_WORDS:
        paragraphs = [
            " ".join(
                [findings.describe_run(run, f"The run {run.name}")]
                + (findings.describe_launch(run) if run.memento else [])
            )
            for run in study.runs
        ]
        paragraphs += [c.describe() for c in comparisons if not c.paired]
    else:
        paragraphs = [*describe_stalls(study), *(c.describe() for c in comparisons)]
        paragraphs += describe_relays(study)
        if forks := sum(bool(run.fork) for run in study.runs):
            paragraphs.append(
                f"Forks share their parent's training, so they are not compared as seeds. That "
                f"leaves out {count(forks, 'run')}."
            )
        if left_out := len(study.runs) - forks - sum(len(v.scored_runs) for v in study.variants):
            paragraphs.append(
                f"The comparisons leave out {count(left_out, 'run')}: unfinished, copies, or "
                "without a training score. The table of runs names them."
            )
        if short := sum(run.finished and run.ended_by == "time_budget" for run in study.runs):
            paragraphs.append(
                f"A time budget cut {count(short, 'run')} short. The comparisons include such "
                "runs, though they trained for fewer steps; the table of runs names them."
            )
    return paragraphs + [found.describe() for found in catch_ups(study, comparisons)]


def describe_stalls(study: Study) -> Iterator[str]:
    for variant in (variant for variant in study.variants if not variant.role):
        runs = [run for run in variant.originals if run.finished]
        trends = collections.Counter(run.trend for run in runs)
        games = len({run.game for run in runs})
        yield (
            f"Of {count(len(runs), 'finished run')} of {variant.label} on "
            f"{count(games, 'game')}, {trends[Trend.STALLED]} had stalled, "
            f"{trends[Trend.IMPROVING]} were still improving, "
            f"{trends[Trend.DECLINING]} were getting worse and {trends[Trend.UNCLEAR]} are unclear."
        )


def staleness(run: Run) -> str:
    steps = (run.interference or {}).get("agent_steps", 0)
    return f" (measured earlier, at step {steps:,})" if run.interference_is_stale else ""


def describe_interference(study: Study) -> Iterator[str]:
    measured = {run: run.interference for run in study.runs if run.interference}
    if len(measured) <= _MAX_RUNS_IN_WORDS:
        for run, measurement in measured.items():
            sentences = findings.describe_interference(measurement)
            yield " ".join([f"The losses of {run.name}{staleness(run)}.", *sentences])
    if len(study.runs) > 1:
        yield from describe_losses_by_variant(study)


def describe_losses_by_variant(study: Study) -> Iterator[str]:
    for kind, when in measurements.MEASURED.items():
        for variant in study.variants:
            games = measurements.measured_runs(variant, kind).values()
            changes = [c for runs in games for c in measurements.others_change(runs, kind).values()]
            if len(changes) > 1:
                yield (
                    f"After training on one context, the others' loss rose in "
                    f"{sum(change > 0 for change in changes)} of {len(changes)} runs of "
                    f"{variant.label}, {when}."
                )
