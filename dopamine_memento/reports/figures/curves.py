"""Learning curves for each game and seed (the paper's Figures 1, 9, 10 and 15), and over all."""

import numpy as np
import pandas as pd

from dopamine_memento.messages import UserError
from dopamine_memento.reports.figures import style
from dopamine_memento.reports.findings import compares_across_starts
from dopamine_memento.reports.normalised import normalise
from dopamine_memento.reports.results import ExperimentResult, Run
from dopamine_memento.reports.study import Study

_TITLES = {
    "train_average_return": "Mean training return",
    "train_max_return": "Highest training return",
    "eval_average_return": "Mean evaluation return",
}


def _curve(study: Study, run: Run, metric: str) -> pd.DataFrame:
    curve = pd.DataFrame(
        {
            "game": run.game,
            "variant": study.variant_of[run].label,
            "run": run.name,
            "alone": "" if run.finished else run.name,
            "iteration": run.metrics["iteration"],
            "frames": run.metrics["frames"],
            metric: run.metrics[metric],
        }
    )
    return study.on_one_axis(run, curve)


def _plateau(study: Study, game: str, metric: str) -> float | None:
    """The baseline's highest score ever, or its mean final one."""
    runs = [run for v in study.baselines[:1] for run in v.scored_runs if run.game == game]
    runs = [run for run in runs if compares_across_starts(run)]
    if metric == "train_max_return":
        return pd.Series([run.metrics[metric].max() for run in runs]).max() if runs else None
    scores = [run.score for run in runs if run.score is not None]
    return float(np.mean(scores)) if scores and metric == "train_average_return" else None


def _with_published(study: Study, ours: pd.DataFrame, published: pd.DataFrame) -> pd.DataFrame:
    """They go on for 200M frames, so they stop with their first point at or past our last."""
    games = {game.lower(): game for game in study.atari_games}
    theirs = published.assign(game=published["game"].str.lower().map(games))
    end = theirs["game"].map(ours.groupby("game")["frames"].max())
    theirs = theirs[theirs["frames"] * theirs["iteration"] / (theirs["iteration"] + 1) < end]
    theirs = theirs.assign(variant="Dopamine: " + theirs["agent"], run="published", alone="")
    return pd.concat([ours, theirs[ours.columns]])


def learning_curves(
    study: Study, metric: str = "train_average_return", published: pd.DataFrame | None = None
) -> style.Chart:
    """Each variant's mean over its seeds, in a band of one standard error to each side.

    A Memento run or a fork goes on from its parent's last frame, and an unfinished run has a faint
    line of its own. `published` are curves from `load_published`.
    """
    rows = pd.concat([_curve(study, run, metric) for v in study.variants for run in v.originals])
    looks = style.looks([variant.label for variant in study.variants])
    if published is not None:
        if metric not in published:
            raise UserError(f"The published curves hold no {metric}.")
        rows = _with_published(study, rows, published)
        for label in sorted(set(rows["variant"]) - set(looks)):
            looks[label] = style.look(len(looks)) | {"linestyle": "--"}
    keys = ["game", "variant", "alone"]
    lines = style.over_seeds(rows, metric, keys)
    numbers = rows.merge(lines.drop(columns="frames")).drop(columns="alone")
    games = study.games if rows[metric].notna().any() else []
    size = (6.4, 3.6) if len(games) == 1 else (3.6, 2.9)
    chart, grid = style.panels(numbers, len(games), 3 if len(games) <= 9 else 5, *size)
    axes_of, plateaus = dict(zip(games, grid, strict=True)), {}
    for (game, variant, alone), line in lines.groupby(keys):
        style.band(axes_of[str(game)], line, looks[str(variant)], bool(alone))
    for game, axes in axes_of.items():
        if len(study.variants) > 1 and (plateau := _plateau(study, game, metric)) is not None:
            kind = "highest score" if metric == "train_max_return" else "final score"
            level = axes.axhline(plateau, color="black", linestyle=":", linewidth=1)
            plateaus[f"{study.baselines[0].label}: {kind}"] = level
        style.frames_axis(axes, title=style.plain(game))
    chart.supylabel(_TITLES[metric], fontsize="medium")
    style.legend_of(chart, looks, **plateaus)
    return chart


def _mean_normalised(runs: list[Run], metric: str) -> pd.Series:
    """A run that a budget ended early keeps its last score."""
    scores = pd.concat(
        [pd.Series(normalise(r, r.metrics[metric].to_numpy())) for r in runs], axis=1
    )
    by_game = scores.ffill().set_axis([run.game for run in runs], axis=1).T.groupby(level=0)
    return by_game.mean(skipna=False).mean(skipna=False)


def procgen_curves(study: Study) -> style.Chart:
    """The competition's score against steps, for agents that play from the start of a level."""
    curves = {}
    for variant in study.variants:
        first, runs = variant.runs[0], variant.scored_runs
        if runs and first.manifest["suite"] == "procgen" and not first.memento:
            curves[variant] = pd.DataFrame(
                {
                    "variant": variant.label,
                    "agent_steps": max((run.metrics["agent_steps"] for run in runs), key=len),
                    "training": _mean_normalised(runs, "train_average_return"),
                    "evaluation": _mean_normalised(runs, "eval_average_return"),
                }
            )
    numbers = pd.concat([pd.DataFrame(), *curves.values()])
    chart, (axes,) = style.panels(numbers, min(1, len(curves)), 1, 8, 4.5)
    legend = {}
    for variant, curve in curves.items():
        colour = style.colour(study.variants.index(variant))
        for levels, line in (("training", ".-"), ("evaluation", ".--")):
            label = style.plain(f"{variant.label}, {levels} levels")
            (legend[label],) = axes.plot(curve["agent_steps"], curve[levels], line, color=colour)
    style.frames_axis(axes, "Steps", ylabel="Mean normalised score")
    style.legend_below(chart, legend)
    return chart


def experiment_curves(experiment: ExperimentResult) -> style.Chart:
    """Each stage goes on from the frame at which the one before it ended."""
    figure, (axes,) = style.panels(pd.DataFrame(), 1, 1, 8, 4.5)
    curves = []

    def draw(run: Run, after_frames: int, label: str, colour: str, line: str = "-") -> None:
        frames = run.frames_before + run.metrics["frames"]
        shown = frames > after_frames
        returns = run.metrics["train_average_return"]
        axes.plot(frames[shown], returns[shown], line, color=colour, marker=".", label=label)
        curves.append(pd.DataFrame({"curve": label, "frames": frames, "return": returns})[shown])

    fixed_levels = not compares_across_starts(experiment.parent)
    caveat = "start score included" + ", on its start states' levels only" * fixed_levels
    draw(experiment.parent, 0, "Parent", style.colour(0))
    for stage in experiment.stages:
        number = f" {stage.number}" if len(experiment.stages) > 1 else ""
        before, colour = style.colour(stage.number - 1), style.colour(stage.number)
        launch, run = stage.parent.frames, stage.memento
        draw(stage.continued, launch, f"Continued parent{number}", before, "--")
        draw(run, launch, f"Memento{number}, {caveat}", colour)
        assert run.memento is not None
        start = run.memento["start_score"]
        axes.hlines(start, launch, run.frames, colour, ":", label=f"Start score{number}")
    style.frames_axis(axes, title=style.plain(experiment.parent.game), ylabel="Training return")
    axes.legend(frameon=False)
    figure.numbers = pd.concat(curves, ignore_index=True)
    return figure
