"""What the report says: its findings, tables and figures, in order."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.reports import (
    diagnosis_findings,
    diagnosis_summary,
    figures,
    findings,
    normalised,
)
from dopamine_memento.reports.comparisons import Comparison, describe_relays
from dopamine_memento.reports.figures.style import Chart
from dopamine_memento.reports.findings import count
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.statistics import Estimate, Trend, format_number
from dopamine_memento.reports.study import Study

# Figures with a panel per run show one seed of each game and variant, up to this many.
_MAX_PANELS = 12
_MAX_TRACE_FIGURES = 4
# A study this small is described run by run.
_MAX_RUNS_IN_WORDS = 3


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    rows: pd.DataFrame


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    draw: Callable[[], Chart]


def _is_one_experiment(study: Study) -> bool:
    return len(study.experiments) == 1 and all(
        run.directory.path.parent == study.experiments[0].layout.path for run in study.runs
    )


def lone_diagnosis(study: Study) -> State | None:
    """The record of a finished diagnosis, if the study holds nothing else."""
    is_alone = len(study.diagnoses) == 1 and len(study.diagnosis_of) == len(study.runs)
    return study.diagnoses[0].record if is_alone else None


def _groups(study: Study) -> list[diagnosis_summary.Group]:
    return [] if lone_diagnosis(study) else diagnosis_summary.groups(study)


def answer_plots(study: Study) -> Iterator[Plot]:
    """The figures that belong with the opening, before any table."""
    if record := lone_diagnosis(study):
        caption = "Each fork changes one thing, and trains for as long as the others."
        draw = functools.partial(figures.fork_gains, record)
        yield Plot("fork_gains", "Each fork's gain", caption, draw)
    for number, group in enumerate(_groups(study), 1):
        draw = functools.partial(figures.improvement_bars, group.best)
        caption = "Seeds are averaged. A hatched bar is infinite: its baseline is 0."
        yield Plot(f"best_gains_{number}", f"The best agents of {group.label}", caption, draw)


def opening(study: Study, comparisons: Sequence[Comparison]) -> list[str]:
    """The finding, as paragraphs."""
    if record := lone_diagnosis(study):
        return diagnosis_findings.answer(record)
    paragraphs = list(diagnosis_summary.describe(study, _groups(study)))
    if len(study.diagnosis_of) < len(study.runs):
        return paragraphs + _describe_runs(study, comparisons)
    return paragraphs + [f"Before their diagnoses, {c.describe()}" for c in comparisons]


def _describe_runs(study: Study, comparisons: Sequence[Comparison]) -> list[str]:
    if _is_one_experiment(study):
        (experiment,) = study.experiments
        paragraphs = [findings.describe_run(experiment.parent, "The parent")]
        paragraphs += [" ".join(findings.describe_stage(stage)) for stage in experiment.stages]
        paragraphs += [findings.LIMIT_OF_THE_GAINS] if experiment.stages else []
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
        paragraphs = [*_describe_stalls(study), *(c.describe() for c in comparisons)]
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
    if not _is_one_experiment(study) and any(run.memento for run in study.runs):
        paragraphs.append(findings.LIMIT_OF_THE_GAINS)
    return paragraphs + _describe_interference(study)


def _describe_stalls(study: Study) -> Iterator[str]:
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


def _describe_interference(study: Study) -> list[str]:
    measured = {run: run.interference for run in study.runs if run.interference}
    if not measured:
        return ["Interference has not been measured."]
    if len(measured) <= _MAX_RUNS_IN_WORDS:
        return [
            f"The losses of {run.name}{_staleness(run)}. "
            + " ".join(findings.describe_interference(measurement))
            for run, measurement in measured.items()
        ]
    verdicts = collections.Counter(map(findings.interference_verdict, measured.values()))
    changes = pd.Series([findings.transfer(m, "off_diagonal").mean() for m in measured.values()])
    median = format_number(changes.dropna().median(), signed=True)
    return [
        f"Losses were measured in {len(measured)} runs. After training on one context, the others' "
        f"loss rose in {verdicts['rose']} of those and fell in {verdicts['fell']}. "
        f"The median change in the other contexts' loss, in percent, was {median}."
    ]


def _staleness(run: Run) -> str:
    steps = (run.interference or {}).get("agent_steps", np.inf)
    is_stale = steps < run.metrics["agent_steps"].max()
    return f" (measured earlier, at step {steps:,})" if is_stale else ""


def _shown(
    cells: dict[str, Estimate | int], signed: bool = False, unit: str = "%"
) -> dict[str, str | int]:
    return {
        name: cell.show(signed, unit) if isinstance(cell, Estimate) else cell
        for name, cell in cells.items()
    }


def summary_tables(
    study: Study, comparisons: Sequence[Comparison], groups: normalised.GameGroups
) -> Iterator[Table]:
    if record := lone_diagnosis(study):
        least = findings.format_share(record["min_gain"])
        caption = (
            "Mean return over whole games, at late checkpoints of every replicate. A cause needs "
            f"an interval above 0, and a gain of at least {least}."
        )
        yield Table("forks", "Forks", caption, diagnosis_findings.fork_table(record))
        return
    yield Table(
        "causes",
        "Causes",
        "How often each cause was named, of the diagnoses that tested it. Best's gain is over the "
        "fork continued, at equal frames; for all games it is their median.",
        diagnosis_summary.causes_table(_groups(study)),
    )
    yield Table(
        "diagnoses",
        "Diagnoses",
        "The best agent's fork, and its gain over the fork continued. For the rest of a diagnosis, "
        "report on its own folder.",
        diagnosis_summary.diagnoses_table(study),
    )
    for stage in study.experiments[0].stages if _is_one_experiment(study) else ():
        yield Table(
            f"stage_{stage.number}",
            f"Stage {stage.number} and its controls",
            f"Mean return of {len(stage.returns['memento'] or ())} fresh episodes each. The 95% "
            "intervals cover the choice of episodes, not of seeds, and need 20 episodes whose "
            "returns are not all equal.",
            findings.stage_table(stage),
        )
    yield Table(
        "improvement",
        "Improvement",
        "100 (score − baseline) / |baseline| for each game, with its seeds averaged. Comparisons "
        "with a control use fresh episodes, and the others the last tenth of training (on "
        "Procgen, the last evaluation). The 95% intervals come from the spread of the games if "
        "there are six or more (30 for the interquartile mean). With fewer, only the median has "
        "one, which needs three seeds of each game.",
        pd.DataFrame(
            {"Comparison": c.title, "Games": len(c.games)}
            | _shown({"Median": c.median(), "Interquartile mean": c.interquartile_mean()}, True)
            | _shown({"Games improved": c.share_improved()})
            for c in comparisons
        ),
    )
    yield Table(
        "normalised_scores",
        "Normalised scores",
        "On Atari, 0 is random play and 1 a human (Wang et al. 2016); games without those scores "
        "are left out. On Procgen they are R_min and R_max (Cobbe et al. 2020). Training is its "
        "last tenth, and evaluation the last one. Memento's scores include its start score. "
        "The 95% intervals need 20 games for the mean, six for the median and 30 runs for the "
        "interquartile mean.",
        pd.DataFrame(
            {"Variant": variant.label, "Phase": phase} | _shown(summary, unit="")
            for variant in study.variants
            for phase, scores in _final_scores(variant.scored_runs).items()
            if (summary := normalised.aggregate(scores, groups))
        ),
    )


def _final_scores(runs: Sequence[Run]) -> dict[str, dict[Run, float]]:
    runs = [run for run in runs if not run.memento or findings.compares_across_starts(run)]
    return {
        "training": {run: run.score for run in runs if run.score is not None},
        "evaluation": {run: run.metrics["eval_average_return"].iloc[-1] for run in runs},
    }


def detail_tables(study: Study) -> Iterator[Table]:
    regions = {"Own": "diagonal", "Lower": "backward", "Higher": "forward"}
    yield Table(
        "interference",
        "Changes in loss by run",
        "Mean change in held-out loss after training on one context: of its own, of lower ones "
        "(backward transfer) and of higher ones (forward). The ranges are over repeats.",
        pd.DataFrame(
            {"Run": run.name + _staleness(run), "Contexts": len(m["contexts"])}
            | {"By": m.get("context_function", "score").replace("_", " ")}
            | {"Merged": "yes" if m.get("merged") else "no"}
            | {"Others' loss": findings.interference_verdict(m)}
            | {name: findings.show_transfer(m, region) for name, region in regions.items()}
            for run in study.runs
            if (m := run.interference)
        ),
    )
    yield Table(
        "runs",
        "Runs",
        "The score is the mean training return over the last tenth of the iterations.",
        pd.DataFrame(
            {
                "Run": run.name,
                "Variant": (variant := study.variant_of[run]).label,
                "Game": run.game,
                "Seed": study.seed(run),
                "Iterations": f"{len(run.metrics)} of {run.manifest['num_iterations']}",
                "Status": run.status if run in variant.originals else "repeats a seed",
                "Steps": f"{run.metrics['agent_steps'].to_numpy().max(initial=0):,.0f}",
                "Score": format_number(run.score),
                "Curve": run.trend.name.lower(),
            }
            for run in study.runs
        ),
    )


def plots(study: Study, comparisons: Sequence[Comparison]) -> Iterator[Plot]:
    def plot(name: str, title: str, caption: str, draw: Callable[..., Chart], *on: object) -> Plot:
        return Plot(name, title, caption, functools.partial(draw, *on))

    def examples(runs: Sequence[Run], limit: int = _MAX_PANELS) -> tuple[list[Run], str]:
        chosen = study.examples(runs, limit)
        return chosen, f" Shown: {len(chosen)} of {len(runs)} runs." * (len(chosen) < len(runs))

    for name, title, metric in (
        ("mean_score", "Mean score (Figures 1, 9, 10 and 15)", "train_average_return"),
        ("highest_score", "Highest score (Figures 1, 9 and 10)", "train_max_return"),
        ("evaluation_score", "Evaluation score", "eval_average_return"),
    ):
        caption = "A line per run, broken where no episode ended. Memento's start score counts."
        if any(run.fork for run in study.runs):
            caption = (
                "A line per run, broken where no episode ended. Forks explore and start their "
                "episodes in different ways, so their training returns do not rank them."
            )
        yield plot(name, title, caption, figures.learning_curves, study, metric)

    caption = (
        "The mean over games and seeds: solid on training levels, dashed on evaluation levels."
    )
    yield plot("procgen_score", "Normalised Procgen score", caption, figures.procgen_curves, study)

    own = [run for run in study.runs if run not in study.forked_from and not study.fork_of(run)]
    runs, note = examples([run for run in own if run.memento] or own)
    caption = "Where Memento began; without Memento, the highest recent plateau." + note
    yield plot("launch_states", "Launch states (Figure 2)", caption, figures.launch_screens, runs)
    caption = "The score through the episode that each of those states came from." + note
    yield plot("plateaus", "Plateau points (Figure 3)", caption, figures.score_trajectories, runs)

    for number, comparison in enumerate(
        comparisons if len(study.games) > 1 else comparisons[:1], 1
    ):
        title = f"{comparison.title} (Figures 4, 11, 12 and 14)"
        caption = "A hatched bar is infinite: its baseline is 0."
        yield plot(f"improvement_{number}", title, caption, figures.improvement_bars, comparison)
    title = "Improvement against frames (Figures 5 and 13)"
    caption = "The median over games, against the baseline's final score."
    yield plot("improvement_curves", title, caption, figures.improvement_curves, comparisons)

    measured = [run for run in study.runs if run.interference]
    runs, note = examples(measured, _MAX_TRACE_FIGURES)
    for number, run in enumerate(runs, 1):
        caption = "Each context's held-out loss while one of them is trained on." + note
        title = f"Loss traces of {run.name} (Figure 6)"
        yield plot(f"traces_{number}", title, caption, figures.interference_traces, run)
    runs, note = examples(measured)
    red = "Red is a rise in loss, blue is a fall"
    for key, title, caption in (
        ("relative_change", "Interference matrix (Figure 7)", f"On held-out episodes. {red}"),
        ("relative_to_control", "The matrix less its control", f"The control trains on all. {red}"),
        (
            "gradient_cosines",
            "Cosines between the contexts' gradients",
            "Before any training. Red gradients are opposed, blue ones agree",
        ),
    ):
        caption += f", and grey is a gap.{note}"
        yield plot(key, title, caption, figures.interference_matrices, runs, key)

    runs, note = examples(own)
    caption = "Each score's share of the sampled transitions (solid) and of replay (dotted)." + note
    yield plot("sampling", "Sampling dynamics (Figure 8)", caption, figures.sampling_shares, runs)
