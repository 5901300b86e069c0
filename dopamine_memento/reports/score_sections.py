"""The parts of a report that are about scores."""

from collections.abc import Iterator, Sequence

import pandas as pd

from dopamine_memento.reports import (
    diagnosis_findings,
    diagnosis_summary,
    figures,
    findings,
    narrative,
    normalised,
)
from dopamine_memento.reports.catching_up import CatchUp, catch_ups
from dopamine_memento.reports.cells import Shown, table_of
from dopamine_memento.reports.comparisons import Comparison
from dopamine_memento.reports.figures.style import BANDS
from dopamine_memento.reports.items import Item, Plot, Section, Table, Text
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.statistics import Estimate, format_number
from dopamine_memento.reports.study import Study


def diagnosis_section(study: Study) -> Section:
    if record := study.lone_diagnosis:
        least = findings.format_share(record["min_gain"])
        caption = (
            "Mean return over whole games, at late checkpoints of every replicate. A cause needs "
            f"an interval above 0, and a gain of at least {least}. "
            + diagnosis_findings.describe_intervals(record)
        )
        forks = Table("forks", "Forks", caption, diagnosis_findings.fork_table(record))
        remedy = Text("Lines for your gin file", [], diagnosis_findings.gin_text(record))
        limits = Text("What this leaves open", diagnosis_findings.details(record))
        return Section("Diagnosis", [remedy, forks], [limits])
    groups = diagnosis_summary.groups(study)
    causes = Table(
        "causes",
        "Causes",
        "How often each cause was named, of the diagnoses that tested it. Best's gain is over the "
        "fork continued, at equal frames; for all games it is their median.",
        diagnosis_summary.causes_table(groups),
    )
    each = Table(
        "diagnoses",
        "Each diagnosis",
        "The best agent's fork, and its gain over the fork continued. For the rest of a diagnosis, "
        "report on its own folder.",
        diagnosis_summary.diagnoses_table(study),
    )
    gains = [
        Plot.of_improvements(0, group.best)._replace(
            name=f"best_gains_{number}", title=f"The best agents of {group.label}"
        )
        for number, group in enumerate(groups, 1)
        if len(group.games) > 1
    ]
    return Section("Diagnoses", [causes], [*gains, each])


def curves(study: Study, published: pd.DataFrame | None = None) -> Iterator[Plot]:
    """The mean score comes first."""
    caption = BANDS if any(len(v.runs) > len(study.games) for v in study.variants) else ""
    if any(run.fork for run in study.runs):
        caption += " Forks explore and begin in different ways, so these returns do not rank them."
    elif any(run.memento for run in study.runs):
        caption += " Memento's start score counts."
    credit = " Dashed lines are Dopamine's published runs (Castro et al. 2018)."
    yield Plot.of(
        "mean_score",
        "Mean score (Figures 1, 9, 10 and 15)",
        caption + credit * (published is not None),
        figures.learning_curves,
        *(study, "train_average_return", published),
    )
    for name, title, metric in (
        ("highest_score", "Highest score (Figures 1, 9 and 10)", "train_max_return"),
        ("evaluation_score", "Evaluation score", "eval_average_return"),
    ):
        yield Plot.of(name, title, caption, figures.learning_curves, study, metric)


def score_section(
    study: Study,
    comparisons: Sequence[Comparison],
    groups: normalised.GameGroups,
    published: pd.DataFrame | None,
) -> Section:
    mean_score, *other_curves = curves(study, published)
    caption = "The mean over games and seeds: solid on training levels, dashed on evaluation ones."
    procgen = Plot.of(
        "procgen_score", "Normalised Procgen score", caption, figures.procgen_curves, study
    )
    folded: list[Item] = [Text("In full", narrative.describe_scores(study, comparisons))]
    folded += [*other_curves, _catch_up_table(study, comparisons)]
    folded += [] if study.lone_diagnosis else [_normalised_table(study, groups)]
    if of_many_games := [comparison for comparison in comparisons if len(comparison.games) > 1]:
        folded += [Plot.of_improvements(n, c) for n, c in enumerate(of_many_games, 1)]
        title = "Improvement against frames (Figures 5 and 13)"
        caption = "The median over games, against the baseline's final score."
        draw = figures.improvement_curves
        folded.append(Plot.of("improvement_curves", title, caption, draw, of_many_games))
    improvement = _improvement_table(comparisons)
    if not study.is_one_experiment:
        return Section("Scores", [improvement, mean_score, procgen], folded)
    stages = [
        Table(
            f"stage_{stage.number}",
            f"Stage {stage.number} and its controls",
            f"Mean return of {len(stage.returns['memento'] or ())} fresh episodes each. The 95% "
            "intervals cover the choice of episodes, not of seeds, and need 20 episodes whose "
            "returns are not all equal.",
            findings.stage_table(stage),
        )
        for stage in study.experiments[0].stages
    ]
    return Section("Scores", [*stages, mean_score, procgen], [*folded, improvement])


def _improvement_table(comparisons: Sequence[Comparison]) -> Table:
    def row(comparison: Comparison) -> dict[str, object]:
        median = comparison.median().show(True, "%")
        if all(len(c.games) == 1 for c in comparisons):
            ((_, seeds, score, baseline, _),) = comparison.by_game().itertuples(index=False)
            scores = {"Score": format_number(score), "Baseline": format_number(baseline)}
            return {"Seeds": seeds} | scores | {"Improvement": median}
        return {
            "Games": len(comparison.games),
            "Median": median,
            "Interquartile mean": comparison.interquartile_mean().show(True, "%"),
            "Games improved": comparison.share_improved().show(unit="%"),
        }

    return Table(
        "improvement",
        "Improvement",
        "100 (score − baseline) / |baseline| for a game, with its seeds averaged. Comparisons with "
        "a control use fresh episodes, and the others the last tenth of training (on Procgen, the "
        "last evaluation). Each 95% interval stands alone, and needs three seeds or six games.",
        table_of({"Comparison": c.title} | row(c) for c in comparisons),
    )


def _catch_up_table(study: Study, comparisons: Sequence[Comparison]) -> Table:
    def whole(number: float) -> Shown:
        return Shown(f"{number:,.0f}", number)

    def needed(found: CatchUp) -> str:
        if not found.gain > 0:
            return "no gain to match"
        if found.is_by_start_score:
            return Shown("0: its start score suffices", 0)
        return "never" if found.frames is None else whole(found.frames)

    return Table(
        "catching_up",
        "Frames that Memento needs to match longer training (Figure 5)",
        "The gain is the longer run's over the parent. Memento's frames are those from which on "
        "its training score, start score included, stayed at that gain or above.",
        table_of(
            {
                "Memento": found.memento,
                "Longer run": found.longer,
                "Its gain": Estimate(found.gain).show(True, "%"),
                "Its frames": whole(found.longer_frames),
                "Memento's frames": needed(found),
            }
            for found in catch_ups(study, comparisons)
        ),
    )


def _normalised_table(study: Study, groups: normalised.GameGroups) -> Table:
    def cells(summary: dict[str, Estimate | int]) -> dict[str, object]:
        unwanted = ("Games", "Median", "Interquartile mean") if len(study.games) == 1 else ()
        return {
            name: cell.show() if isinstance(cell, Estimate) else cell
            for name, cell in summary.items()
            if name not in unwanted
        }

    return Table(
        "normalised_scores",
        "Normalised scores",
        "On Atari, 0 is random play and 1 a human (Wang et al. 2016); games without those scores "
        "are left out. On Procgen they are R_min and R_max (Cobbe et al. 2020). Training is its "
        "last tenth, and evaluation the last one. Memento's scores include its start score. "
        "The 95% intervals need 20 games for the mean, six for the median and 30 runs for the "
        "interquartile mean.",
        table_of(
            {"Variant": variant.label, "Phase": phase} | cells(summary)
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


def runs_section(study: Study) -> Section:
    own = [run for run in study.runs if run not in study.forked_from and not study.fork_of(run)]
    runs, note = study.examples([run for run in own if run.memento] or own)
    caption = "Where Memento began; without Memento, the highest recent plateau." + note
    title = "Launch states (Figure 2)"
    screens = Plot.of("launch_states", title, caption, figures.launch_screens, runs)
    caption = "The score through the episode that each launch state came from." + note
    title = "Plateau points (Figure 3)"
    plateaus = Plot.of("plateaus", title, caption, figures.score_trajectories, runs)
    runs, note = study.examples(own)
    caption = "Each score's share of the sampled transitions (solid) and of replay (dotted)." + note
    title = "Sampling dynamics (Figure 8)"
    sampling = Plot.of("sampling", title, caption, figures.sampling_shares, runs)
    table = Table(
        "runs",
        "Every run",
        "The score is the mean training return over the last tenth of the iterations.",
        table_of(_run_row(study, run) for run in study.runs),
    )
    return Section("Runs", [], [screens, plateaus, sampling, table])


def _run_row(study: Study, run: Run) -> dict[str, object]:
    variant, done, planned = study.variant_of[run], len(run.metrics), run.manifest["num_iterations"]
    steps = int(run.metrics["agent_steps"].to_numpy().max(initial=0))
    return {
        "Run": run.name,
        "Variant": variant.label,
        "Game": run.game,
        "Seed": study.seed(run),
        "Iterations": Shown(f"{done} of {planned}", done, planned=planned),
        "Status": run.status if run in variant.originals else "repeats a seed",
        "Steps": Shown(f"{steps:,}", steps),
        "Score": format_number(run.score),
        "Curve": run.trend.name.lower(),
    }
