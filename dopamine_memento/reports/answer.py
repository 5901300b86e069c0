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
        stalls = [*narrative.describe_stalls(study)][:1]
        losses = [*narrative.describe_losses_by_variant(study)][:1]
        return Answer(stalls + losses or [f"These {len(study.runs)} runs allow no comparison."])
    (run,) = study.runs
    return Answer([_of_run(run, "The agent"), *_interference_in(run)])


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
        verdict = "the same" if not gain.value else "too few or too uniform episodes to judge by"
    sentence = (
        f"Starting where its parent got stuck in {parent.game}, {name} scored {ours}, against "
        f"{theirs} for the parent with the same extra training: {verdict}."
    )
    labels = {"frozen_parent": "Parent", "continued_parent": "Parent, trained on", "memento": name}
    points = [Point(label, statistics.mean(returns[key])) for key, label in labels.items()]
    panels = [Panel(_FROM_THE_PLATEAU, points)]
    if played := parent.interference and other_contexts(parent.interference):
        changes = {"one part": played.change, "all parts": played.change_by_control}
        points = [Point(f"Trained on {x}", change) for x, change in changes.items()]
        title = f"Change in points won in the other parts\n(over {played.play_steps} steps)"
        panels.append(Panel(title, points, marks_zero=True))
    caption = "One seed. The lines are 95% intervals over episodes."
    plot = Plot.of("answer", "Memento and its controls", caption, figures.estimates, panels)
    return Answer([sentence, *_interference_in(parent)], plot)


def _interference_in(run: Run) -> list[str]:
    """Scores come before losses, since a loss also rises where nothing is lost."""
    measured: State = run.interference or measurements.newest(run, "probe") or {}
    start = _ON_ONE_PART
    played = other_contexts(measured) if measured else None
    if played and played.is_uniform:
        change = played.change.value
        effect = f"changed by {format_number(change, True)}" if change else "did not change"
        text = f"{start} {effect} the points won in the other parts, in every episode"
        return [f"{text}{narrative.staleness(run)}."]
    if played and played.change.has_interval:
        amounts = f"{format_number(played.after.mean())} points against "
        amounts += format_number(played.before.mean())
        if not played.change.sign:
            text = f"{start} made no clear change to how the agent plays the other parts"
        else:
            how = "worse" if played.change.sign < 0 else "better"
            text = f"{start} made the agent play the other parts {how} ({amounts})"
            if played.over_control.sign != played.change.sign:
                text += f", but not clearly {how} than training on all parts did"
        return [f"{text}{narrative.staleness(run)}."]
    if not measured or math.isnan(change := findings.others_change(measured)):
        return []
    verb = "raised" if change > 0 else "lowered"
    when = narrative.staleness(run) if run.interference else ", at the last probe"
    return [f"{start} {verb} the loss on the other parts by {abs(change):,.0%}{when}."]


def _main_comparisons(study: Study, comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Those with the fairest control that there is."""
    controlled = [c for c in comparisons if c.over == CONTINUED_PARENT]
    of_training = [c for c in comparisons if c.runs and c.runs[0] not in study.forked_from]
    labels = {comparison.label for comparison in controlled}
    return controlled + [c for c in of_training if c.label not in labels]


def joint_medians(comparisons: Sequence[Comparison]) -> list[Estimate]:
    """With Bonferroni's correction, so that all of the intervals hold together."""
    return [c.median(statistics.TAIL / len(comparisons)) for c in comparisons]


def describe_differences(
    comparisons: Sequence[Comparison], claim: str, words: tuple[str, str] = ("more", "less")
) -> str:
    """`claim` has a place for a variant, for one of the `words`, and for the other variant."""
    found = sorted(
        zip(comparisons, joint_medians(comparisons), strict=True),
        key=lambda pair: -np.nan_to_num(pair[1].value),
    )

    def state(comparison: Comparison, median: Estimate, clearly: str = "") -> str:
        size = f"{median.value:+z,.0f}%".replace("inf", "∞")
        word = clearly + words[bool(median.value < 0)]
        return f"{claim.format(comparison.label, word, comparison.over)} ({size})"

    if clear := [pair for pair in found if pair[1].sign]:
        named = [state(*pair, "clearly ") for pair in clear[:_MAX_VARIANTS_NAMED]]
        if more := len(clear) - len(named):
            named.append(f"{count(more, 'more variant')} also differed clearly")
        if unclear := [pair[0] for pair in found if not pair[1].sign]:
            who = unclear[0].label if len(unclear) == 1 else f"the other {len(unclear)}"
            named.append(f"{who} showed no clear difference")
        return "; ".join(named)
    largest, median = max(found, key=lambda pair: abs(np.nan_to_num(pair[1].value)))
    if not median.value:
        return claim.format(largest.label, f"no {words[0]}", largest.over)
    doubt = "that may be chance" if median.has_interval else "these seeds are too few to judge by"
    rest = ", and no other variant differed clearly" * (len(found) > 1)
    return f"{state(largest, median)}, but {doubt}{rest}"


def _of_variants(study: Study, comparisons: Sequence[Comparison]) -> Answer:
    games = sorted({game for comparison in comparisons for game in comparison.games})
    where = f"On {games[0]}" if len(games) == 1 else f"In the median over {len(games)} games"
    scored = describe_differences(comparisons, "{0} scored {1} than {2}")
    sentences = [f"{where}, {scored}."]
    contrasts = [found for found in measurements.contrasts(study) if found.comparison.games]
    losses = [found.comparison for found in contrasts if found.kind == contrasts[0].kind]
    if losses:
        hurt = describe_differences(losses, "{1} in {0} than in {2}", ("higher", "lower"))
        sentences.append(f"{_ON_ONE_PART} left the loss on the other parts {hurt}.")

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
    return Answer(sentences, Plot.of("answer", "The variants", caption, figures.estimates, panels))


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
