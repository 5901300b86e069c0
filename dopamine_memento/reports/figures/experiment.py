"""The learning curves of one experiment."""

import pandas as pd
from matplotlib.figure import Figure

from dopamine_memento.reports.figures import style
from dopamine_memento.reports.findings import compares_across_starts
from dopamine_memento.reports.results import ExperimentResult, Run


def experiment_curves(experiment: ExperimentResult) -> Figure:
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
    axes.set(title=style.plain(experiment.parent.game), xlabel="Frames", ylabel="Training return")
    style.frames_axis(axes)
    axes.legend(frameon=False)
    figure.numbers = pd.concat(curves, ignore_index=True)
    return figure
