"""The top of a report: its finding in a sentence or two, and the one figure that shows it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_memento.interfaces import State
from dopamine_memento.reports import (
    diagnosis_findings,
    diagnosis_summary,
    figures,
    findings,
    measurements,
    narrative,
    statistics,
)
from dopamine_memento.reports.comparisons import CONTINUED_PARENT, Comparison
from dopamine_memento.reports.figures.intervals import Panel, Point
from dopamine_memento.reports.findings import count
from dopamine_memento.reports.items import Plot
from dopamine_memento.reports.played_scores import other_contexts
from dopamine_memento.reports.results import Run, Stage
from dopamine_memento.reports.statistics import Estimate, format_number
from dopamine_memento.reports.study import Study

_MAX_VARIANTS_NAMED = 3
_UNTESTED = "had too few runs to judge by"
_FROM_THE_PLATEAU = "Score from where the parent got stuck"
_ON_ONE_PART = "Training on one part of the game alone"


class Answer(NamedTuple):
    sentences: Sequence[str]
    plot: Plot | None = None  # Without one, the learning curves take its place.


def find_answer(study: Study, comparisons: Sequence[Comparison]) -> Answer:
    if record := study.lone_diagnosis:
        caption = "Each fork is a copy of the stalled agent that trains on with one thing changed."
        plot = Plot.of("fork_gains", "Each fork's gain", caption, figures.fork_gains, record)
        return Answer(diagnosis_findings.headline(record), plot)
    if len(study.diagnosis_of) == len(study.runs):
        return _of_diagnoses(study)
    if study.is_one_experiment:
        (experiment,) = study.experiments
        if experiment.stages:
            return _of_stage(experiment.stages[-1], experiment.parent)
        return Answer(["The experiment is unfinished.", _of_run(experiment.parent, "The parent")])
    if chosen := _main_comparisons(study, comparisons):
        return _of_variants(study, chosen)
    if len(study.runs) > 1:
        losses = [*narrative.describe_losses_by_variant(study)]
        return Answer([_without_comparison(study), *losses * (len(losses) == 1)])
    (run,) = study.runs
    return Answer([_of_run(run, "The agent"), *_interference_in(run)])


def _without_comparison(study: Study) -> str:
    scored = [variant for variant in study.variants if variant.scored_runs]
    if len(scored) != 1:
        finished = sum(run.finished for run in study.runs)
        return f"These {len(study.runs)} runs allow no comparison; {finished} have finished."
    label, runs = scored[0].label, scored[0].scored_runs
    stalled = sum(run.trend is statistics.Trend.STALLED for run in runs)
    if len(games := {run.game for run in runs}) > 1:
        return f"Of {len(runs)} runs of {label} on {len(games)} games, {stalled} had stalled."
    score = format_number(np.mean([run.score or 0 for run in runs]))
    return (
        f"{label} ended at a training score of {score} on {runs[0].game}, in the mean over "
        f"{count(len(runs), 'finished run')}, of which {stalled} had stalled."
    )


def _of_run(run: Run, subject: str) -> str:
    return findings.describe_run(run, subject if not run.memento else "The Memento agent")


def _of_diagnoses(study: Study) -> Answer:
    groups = diagnosis_summary.groups(study)
    if not groups:
        return Answer([*diagnosis_summary.describe(study, groups)])
    sentences = [group.describe() for group in groups[:2]]
    sentences += [f"The table has {count(len(groups) - 2, 'more variant')}."] * (len(groups) > 2)
    caption = "The share of the diagnoses that named each cause, of those that tested it."
    plot = Plot.of("named_causes", "Causes named", caption, figures.named_causes, groups)
    return Answer(sentences, plot)


def _of_stage(stage: Stage, parent: Run) -> Answer:
    returns = {name: values or [] for name, values in stage.returns.items()}
    ours, theirs = (format_number(np.mean(returns[x])) for x in ("memento", "continued_parent"))
    gain = stage.gain("continued_parent")
    assert gain is not None
    name = "Memento" if stage.number == 1 else f"Memento's stage {stage.number}"
    verdict = {1: "clearly more", -1: "clearly less", 0: "no clear difference"}[gain.sign]
    if not gain.has_interval:
        verdict = (
            "no difference" if not gain.value else "too few or too uniform episodes to judge by"
        )
    sentence = (
        f"In this one run on {parent.game}, starting where its parent got stuck, {name} scored "
        f"{ours}, against {theirs} for the parent with the same extra training: {verdict}."
    )
    labels = {
        "frozen_parent": "Parent",
        "continued_parent": "Parent, trained longer",
        "memento": name,
    }
    points = [Point(label, statistics.mean(returns[key])) for key, label in labels.items()]
    panels = [Panel(_FROM_THE_PLATEAU, points)]
    if played := parent.interference and other_contexts(parent.interference):
        changes = {"one part": played.change, "all parts": played.change_by_control}
        points = [Point(f"Trained on {x}", change) for x, change in changes.items()]
        title = f"Change in points won in the other parts\n(over {played.play_steps} steps)"
        panels.append(Panel(title, points, marks_zero=True))
    caption = "One seed. The lines are 95% intervals over episodes, unless those are few or alike."
    if (origin := stage.memento.memento) and origin["start_score"]:
        points_before = f"the {format_number(origin['start_score'])} points"
        points_before = points_before if origin["num_start_states"] == 1 else "the points"
        caption += f" Each score includes {points_before} won before that start."
    plot = Plot.of("answer", "Memento and its controls", caption, figures.estimates, panels)
    return Answer([sentence, *_interference_in(parent)], plot)


def _interference_in(run: Run) -> list[str]:
    """Scores come before losses, since a loss also rises where nothing is lost."""
    measured: State = run.interference or measurements.newest(run, "probe") or {}
    played = other_contexts(measured) if measured else None
    if played and played.is_uniform:
        change = played.change.value
        effect = f"changed by {format_number(change, True)}" if change else "did not change"
        text = f"{_ON_ONE_PART} {effect} the points won in the other parts, in every episode"
        return [f"{text}{narrative.staleness(run)}."]
    if played and played.change.has_interval:
        amounts = f"{format_number(played.after.mean())} points against "
        amounts += f"{format_number(played.before.mean())} before"
        if not played.change.sign:
            text = f"{_ON_ONE_PART} made no clear change to how the agent plays the other parts"
        else:
            how = "worse" if played.change.sign < 0 else "better"
            text = f"{_ON_ONE_PART} made the agent play the other parts {how} ({amounts})"
            if played.over_control.sign != played.change.sign:
                text += f", but not clearly {how} than training on all parts did"
        return [f"{text}{narrative.staleness(run)}."]
    kind = "command" if run.interference else "probe"
    if not measured or (rise := measurements.others_change([run], kind).get(run)) is None:
        return []
    verb = "raised" if rise > 0 else "lowered"
    when = narrative.staleness(run) if run.interference else ", at the last probe"
    return [f"{_ON_ONE_PART} {verb} the loss on the other parts by {abs(rise):,.0%}{when}."]


def _main_comparisons(study: Study, comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those with the fairest control that there is."""
    controlled = [c for c in comparisons if c.over == CONTINUED_PARENT]
    of_training = [c for c in comparisons if c.runs and c.runs[0] not in study.forked_from]
    labels = {comparison.label for comparison in controlled}
    return controlled + [c for c in of_training if c.label not in labels]


def joint_medians(comparisons: Sequence[Comparison]) -> list[Estimate]:
    """With Bonferroni's correction, so that all of the intervals hold together."""
    return [c.median(statistics.TAIL / len(comparisons)) for c in comparisons]


def clear_differences(
    comparisons: Sequence[Comparison], claim: str, words: tuple[str, str] = ("more", "less")
) -> str:
    """Empty without any. `claim` has places for a variant, one of `words`, and its baseline."""
    found = list(zip(comparisons, joint_medians(comparisons), strict=True))
    clear = sorted((pair for pair in found if pair[1].sign), key=lambda pair: -abs(pair[1].value))
    if not clear:
        return ""
    named = [
        claim.format(
            c.label, f"clearly {words[median.sign < 0]} ({_size(c, median, comparisons)})", c.over
        )
        for c, median in clear[:_MAX_VARIANTS_NAMED]
    ]
    if more := len(clear) - len(named):
        named.append(f"{count(more, 'more variant')} also differed clearly")
    for is_tested, fate in ((True, "showed no clear difference"), (False, _UNTESTED)):
        labels = [c.label for c, m in found if not m.sign and m.has_interval == is_tested]
        if labels:
            named.append(f"{labels[0] if len(labels) == 1 else f'{len(labels)} others'} {fate}")
    return "; ".join(named)


def _size(comparison: Comparison, median: Estimate, among: Sequence[Comparison]) -> str:
    size = "n/a" if math.isnan(median.value) else f"{median.value:+z,.0f}%".replace("inf", "∞")
    has_fewer = any(set(other.games) - set(comparison.games) for other in among)
    return size + f" on {count(len(comparison.games), 'game')}" * has_fewer


def _describe_scores(comparisons: Sequence[Comparison]) -> str:
    games = sorted({game for comparison in comparisons for game in comparison.games})
    where = f"On {games[0]}" if len(games) == 1 else f"In the median over {len(games)} games"
    if not (text := clear_differences(comparisons, "{0} scored {1} than {2}")):
        found = zip(comparisons, joint_medians(comparisons), strict=True)
        best, median = max(found, key=lambda pair: np.nan_to_num(pair[1].value))
        text = "no variant differed clearly in score: at best, " * (len(comparisons) > 1)
        text += f"{best.label} scored {_size(best, median, comparisons)} against {best.over}, "
        text += "which may be chance" if median.has_interval else f"but {_UNTESTED}"
    if any(comparison.runs and comparison.runs[0].memento for comparison in comparisons):
        text += "; Memento's score includes the score that it started with"
    return f"{where}, {text}"


def _describe_losses(contrasts: Sequence[measurements.Contrast]) -> str:
    if not (comparisons := [found.comparison for found in contrasts if found.comparison.games]):
        return "The variants' interference cannot be compared, as it was not measured alike."
    sides = {c.label: c.scores for c in comparisons} | {c.over: c.baselines for c in comparisons}
    factors = np.hstack([seeds for games in sides.values() for seeds in games.values()])
    text = f"{_ON_ONE_PART} raised the loss on the other parts in {np.sum(factors > 1)} of "
    text += f"{len(factors)} {'comparable ' * any(found.games_left_out for found in contrasts)}runs"
    claim = "it ended {1} in {0} than in {2}"
    if clear := clear_differences(comparisons, claim, ("higher", "lower")):
        return f"{text}; {clear}."
    if any(median.has_interval for median in joint_medians(comparisons)):
        return f"{text}, with no clear difference between the variants."
    return f"{text}, which are too few to compare the variants."


def _best_measured(study: Study) -> list[measurements.Contrast]:
    """The contrasts of the kind of measurement that covers most runs."""
    found = [*measurements.contrasts(study)]
    kinds = [[one for one in found if one.kind == kind] for kind in measurements.MEASURED]
    return max(
        kinds,
        key=lambda each: (
            sum(len(x) for c in each for x in c.comparison.scores.values()),
            len(each),
        ),
    )


def _of_variants(study: Study, comparisons: Sequence[Comparison]) -> Answer:
    games = sorted({game for comparison in comparisons for game in comparison.games})
    is_cut = any(run.finished and run.ended_by == "time_budget" for run in study.runs)
    sentences = [
        _describe_scores(comparisons) + "; a time budget cut some runs short" * is_cut + "."
    ]
    contrasts = _best_measured(study)
    sentences += [_describe_losses(contrasts)] if contrasts else []
    losses = [found.comparison for found in contrasts if found.comparison.games]

    if len(games) == 1:
        controlled = [c for c in comparisons if c.over == CONTINUED_PARENT]
        plain = [c for c in comparisons if c.over != CONTINUED_PARENT]
        titled = {_FROM_THE_PLATEAU: controlled, "Final score": plain}
        panels = [Panel(title, _seeds(each, games[0])) for title, each in titled.items() if each]
        if losses and games[0] in losses[0].games:
            points = _seeds(losses, games[0], lambda factor: 100 * (factor - 1))
            panels.append(Panel("Change in loss on the rest of the game (%)", points, True))
        caption = "Small marks are seeds. Lines reach a standard error to each side of their mean."
    elif len(comparisons) == 1 and not losses:
        return Answer(sentences, Plot.of_improvements(0, comparisons[0])._replace(name="answer"))
    else:
        panels = [Panel("Median change in score (%)", _medians(comparisons), True)]
        panels += [Panel("Median change in loss (%)", _medians(losses), True)] * bool(losses)
        caption = "The lines of a panel are intervals that hold together, at 95%."
    drawing = figures.estimates, panels, [variant.label for variant in study.variants]
    return Answer(sentences, Plot.of("answer", "The variants", caption, *drawing))


def _seeds(
    comparisons: Sequence[Comparison], game: str, convert: Callable[[float], float] = float
) -> list[Point]:
    rows: dict[str, list[float]] = {}
    for c in filter(lambda c: game in c.games, comparisons):
        rows.setdefault(f"{c.label}: {c.over}" if c.paired else c.over, c.baselines[game])
        rows[c.label] = c.scores[game]
    return [Point.of_seeds(label, [*map(convert, values)]) for label, values in rows.items()]


def _medians(comparisons: Sequence[Comparison]) -> list[Point]:
    pairs = zip(comparisons, joint_medians(comparisons), strict=True)
    return [Point(f"{c.label}\nover {c.over}", median) for c, median in pairs]
