"""The learning curves of one experiment."""

from matplotlib.figure import Figure

from dopamine_memento.reports import style
from dopamine_memento.reports.results import ExperimentResult, Run


def experiment_curves(experiment: ExperimentResult) -> Figure:
    """Each stage goes on from the frame at which the one before it ended."""
    figure, (axes,) = style.panels(1, 1, 8, 4.5)

    def draw(run: Run, offset: int, after: int, label: str, colour: str, line: str = "-") -> None:
        shown = run.metrics[run.metrics["frames"] > after]
        frames, returns = shown["frames"] + offset, shown["train_average_return"]
        axes.plot(frames, returns, line, color=colour, marker=".", label=label)

    draw(experiment.parent, 0, 0, "Parent", style.colour(0))
    for stage in experiment.stages:
        number = f" {stage.number}" if len(experiment.stages) > 1 else ""
        offset = stage.earlier_frames
        before, colour = style.colour(stage.number - 1), style.colour(stage.number)
        draw(
            stage.continued, offset, stage.parent.frames, f"Continued parent{number}", before, "--"
        )
        offset += stage.parent.frames
        draw(stage.memento, offset, 0, f"Memento{number}, start score included", colour)
        assert stage.memento.memento is not None
        start, end = stage.memento.memento["start_score"], offset + stage.memento.frames
        axes.hlines(start, offset, end, colour, ":", label=f"Start score{number}")
    axes.set(title=style.plain(experiment.parent.game), xlabel="Frames", ylabel="Training return")
    style.frames_axis(axes)
    axes.legend(frameon=False)
    return figure
