"""What an experiment showed, as a table and in plain words."""

import functools

import numpy as np
import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.reports import statistics
from dopamine_memento.reports.cells import Shown, table_of
from dopamine_memento.reports.played_scores import other_contexts
from dopamine_memento.reports.results import ExperimentResult, Run, Stage
from dopamine_memento.reports.statistics import format_number

# A lookup table, between whose entries nothing can interfere, also beats the controls.
LIMIT_OF_THE_GAINS = (
    "These gains cannot show what held the parent back, because Memento changes four things at "
    "once: it has its own weights, explores anew, forgets its parent's experience, and practises "
    "the states on which it is scored."
)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_share(share: float | np.floating) -> Shown:
    return Shown(f"{100 * share:.3g}%", float(100 * share))


def stage_table(stage: Stage) -> pd.DataFrame:
    """Mean returns on fresh episodes, with 95% intervals over those episodes."""
    own_start = "game's start" if stage.number == 1 else f"stage {stage.number - 1}'s start"
    parent, continued = stage.parent.frames, stage.continued.frames
    rows = [
        ("parent", "Parent", own_start, parent),
        ("memento", "Memento", "plateau", stage.memento.frames),
        ("frozen_parent", "Frozen parent", "plateau", parent),
        ("continued_parent", "Continued parent", "plateau", continued),
        ("continued_parent_own_start", "Continued parent", own_start, continued),
        ("relay", "Relay", "game's start", stage.memento.frames),
    ]
    table = []
    for name, label, start, frames in rows:
        returns = stage.returns[name]
        comparable = start == "plateau" or (
            name != "relay" and compares_across_starts(stage.parent)
        )
        gain = stage.gain(name) if comparable and name != "memento" else None
        shown = statistics.mean(returns).show() if returns else "does not apply"
        handed_over = ""
        if name == "relay" and returns:
            share = stage.handed_over
            handed_over = "unknown" if share is None else format_share(share)
            shown = "no result" if share == 0 else shown
        table.append(
            {
                "Agent": label,
                "Starts at": start,
                "Frames": Shown(f"{frames:,}", frames),
                "Return": shown,
                "Memento's gain": gain.show(signed=True) if gain else "",
                "Handed over": handed_over,
            }
        )
    return table_of(table)


def compares_across_starts(run: Run) -> bool:
    """Start states fix Procgen's levels, so their returns do not compare with all levels' mean."""
    return run.manifest["suite"] != "procgen"


def describe_run(run: Run, subject: str) -> str:
    if not len(run.metrics):
        return f"{subject} has not finished an iteration."
    unfinished = "" if run.status == "finished" else f" It is {run.status}."
    if run.score is None:
        return (
            f"{subject} has no training score: too few of its episodes had time to end.{unfinished}"
        )
    return (
        f"{subject} {run.trend.value} at a training score of {format_number(run.score)}, "
        f"after {run.frames:,} frames of {run.game}.{unfinished}"
    )


def describe_launch(run: Run) -> list[str]:
    """Where a Memento run began, and the paper's measure of what it gained."""
    assert run.memento is not None
    number, score = run.memento["num_start_states"], format_number(run.memento["start_score"])
    starts = f"{number} states with a median score" if number > 1 else "a state with a score"
    sentences = [f"Memento began at {starts} of {score}, with {run.memento['weights']} weights."]
    if run.memento["starts_at_game_start"]:
        sentences.append(
            "The score never rose in the chosen episodes, so that is the game's start."
        )
    baseline = run.memento["parent_score"]
    if run.score is not None and baseline is not None and compares_across_starts(run):
        percent = format_number(float(statistics.improvement(run.score, baseline)), signed=True)
        sentences.append(
            f"By the paper's measure, which counts the start score, it scored "
            f"{format_number(run.score)} to its parent's {format_number(baseline)}: {percent}%."
        )
    elif compares_across_starts(run):
        sentences.append(
            "The paper's measure needs a training score of both Memento and its parent."
        )
    return sentences


def describe_stage(stage: Stage) -> list[str]:
    learned, beyond = stage.gain("frozen_parent"), stage.gain("continued_parent")
    assert learned is not None and beyond is not None
    return [
        *describe_launch(stage.memento),
        f"From the same start, it gained {learned.show(signed=True)} over the frozen parent and "
        f"{beyond.show(signed=True)} over the continued parent.",
        *([_describe_relay(stage)] if stage.returns["relay"] else []),
    ]


def _describe_relay(stage: Stage) -> str:
    if stage.handed_over is None:
        return (
            "It is unknown whether the relay ever handed over to Memento: run `experiment` again "
            "to count the hand-overs."
        )
    if not stage.handed_over:
        return "The relay never handed over to Memento, so it has no result."
    sentence = f"The relay handed over in {format_share(stage.handed_over)} of its episodes"
    # Only the first stage's continued parent plays whole games.
    if stage.number == 1 and (gain := stage.gain("continued_parent_own_start", of="relay")):
        sentence += (
            f", and over whole games gained {gain.show(signed=True)} over the continued parent"
        )
    return f"{sentence}."


def matrix_table(measured: State) -> pd.DataFrame:
    """Rows are the contexts trained on, and columns those measured."""
    cells = [
        ["n/a" if change is None else f"{change:+z.0%}" for change in row]
        for row in measured["relative_change"]
    ]
    return pd.DataFrame(cells, measured["contexts"], measured["contexts"])


def transfer(measured: State, region: str, key: str = "transfer") -> np.ndarray:
    """Each repeat's mean change in a region of the matrix, in percent."""
    return 100 * np.array(measured.get(key, {}).get(region) or [np.nan])


def show_transfer(measured: State, region: str, key: str = "transfer") -> str:
    """Repeats share their agent and their episodes, so they give a range and no interval."""
    changes = transfer(measured, region, key)
    if np.isnan(changes).any():
        return "n/a"
    mean, low, high = (format_number(f(changes), signed=True) for f in (np.mean, np.min, np.max))
    text = f"{mean}% ({low}% to {high}%)" if len(changes) > 1 else f"{mean}%"
    return Shown(text, changes.mean(), lowest=changes.min(), highest=changes.max())


def off_diagonal(measured: State) -> np.ndarray:
    """The changes in the other contexts' loss, with NaN for gaps."""
    count = len(measured["contexts"])
    matrix = np.array(measured["relative_change"], float).reshape(count, count)
    return matrix[~np.eye(count, dtype=bool)]


def _describe_play(measured: State) -> list[str]:
    if not (played := other_contexts(measured)):
        return [f"No scores were measured. {why}"] if (why := measured.get("no_scores")) else []
    return [
        f"In {played.play_steps} steps from the start of another context, the agent won "
        f"{format_number(played.before.mean())} points. Training on one context changed that by "
        f"{played.change.show(signed=True)}, or by {played.over_control.show(signed=True)} against "
        "the control.",
        f"Those intervals cover {count(len(played.before), 'episode')} of one trained copy for "
        "each context.",
    ]


def interference_verdict(measured: State) -> str:
    """What the other contexts' loss did. It names no cause, as it rises for a lookup table too."""
    others = transfer(measured, "off_diagonal")
    if np.isnan(others).any():
        return "too few contexts"
    return "rose" if others.min() > 0 else "fell" if others.max() < 0 else "mixed"


def describe_interference(measured: State) -> list[str]:
    contexts, rows = measured["contexts"], measured["relative_change"]
    gaps = [label for label, row in zip(contexts, rows, strict=True) if set(row) == {None}]

    change = functools.partial(show_transfer, measured)
    if np.isnan(others := transfer(measured, "off_diagonal")).any():
        usable = len(contexts) - len(gaps)
        sentences = [f"There is no matrix of losses: it needs two usable contexts, not {usable}."]
    else:
        excess = change("off_diagonal", "transfer_relative_to_control")
        sentences = [
            f"Training on one context changed its own held-out loss by {change('diagonal')} on "
            f"average, and the others' by {change('off_diagonal')}.",
            f"Lower contexts changed by {change('backward')} and higher ones by "
            f"{change('forward')}. Against the all-context control, others changed by {excess}.",
        ]
        if len(others) > 1:
            sentences.append(f"The ranges are over {len(others)} orders of the training batches.")
        sentences += _describe_play(measured)
    if measured.get("source") == "dataset":
        sentences.append(f"The transitions are {measured['dataset_steps']:,} steps of a dataset.")
    if measured.get("clipped_rewards"):
        sentences.append("Its rewards are clipped, so the contexts are not game scores.")
    if measured.get("merged"):
        sentences.append("Neighbouring contexts were merged to get a matrix.")
    if gaps:
        sentences.append(f"Too few transitions, or no loss, to measure: {', '.join(gaps)}.")
    if left_out := measured.get("values_left_out"):
        sentences.append(f"{left_out} higher contexts lie beyond Interference.max_contexts.")
    return sentences


def summarize(experiment: ExperimentResult) -> str:
    """The text that `experiment` ends with."""
    parts = [describe_run(experiment.parent, "The parent")]
    for stage in experiment.stages:
        episodes = len(stage.returns["memento"] or ())
        parts += [
            f"Stage {stage.number}: mean return of {episodes} fresh episodes "
            "[95% interval, where the episodes give one]",
            stage_table(stage).to_string(index=False),
            "\n".join(describe_stage(stage)),
        ]
    if experiment.stages:
        parts.append(LIMIT_OF_THE_GAINS)
    if measured := experiment.parent.interference:
        parts.append("\n".join(describe_interference(measured)))
    return "\n\n".join(parts)
