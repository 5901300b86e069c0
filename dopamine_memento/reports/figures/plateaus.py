"""Where runs stalled: the paper's Figures 2 and 3."""

from collections.abc import Sequence

import pandas as pd

from dopamine_memento.interfaces import Snapshot
from dopamine_memento.reports.figures import style
from dopamine_memento.reports.results import Run


def _typical_states(runs: Sequence[Run]) -> dict[Run, Snapshot]:
    """Of a run's many start states, the one with the middle score."""
    ranked = {run: sorted(run.launch_states(), key=lambda state: state.score) for run in runs}
    return {run: states[len(states) // 2] for run, states in ranked.items() if states}


def _kind(run: Run) -> str:
    return "Launch" if run.memento else "Best plateau"


def launch_screens(runs: Sequence[Run]) -> style.Chart:
    """The screen at a Memento run's launch, or at any other run's highest recent plateau."""
    states = {run: s for run, s in _typical_states(runs).items() if s.screenshot is not None}
    numbers = pd.DataFrame(
        {"game": run.game, "run": run.name, "score": s.score, "step": s.step, "lives": s.lives}
        for run, s in states.items()
    )
    chart, grid = style.panels(numbers, len(states), 4, 2.8, 3.9)
    for axes, (run, state) in zip(grid, states.items(), strict=True):
        assert state.screenshot is not None
        axes.imshow(state.screenshot, interpolation="nearest")
        axes.set_title(style.run_title(run), fontsize="medium")
        axes.set(xticks=[], yticks=[], xlabel=f"{_kind(run)}: score {state.score:,.10g}")
    return chart


def score_trajectories(runs: Sequence[Run]) -> style.Chart:
    """The score through the episode that gave each of those states."""
    states = _typical_states(runs)
    traces = {
        run: pd.DataFrame(state.score_trace, columns=["step", "score"]).assign(
            run=run.name, plateau_step=state.step, plateau_score=state.score
        )
        for run, state in states.items()
    }
    chart, grid = style.panels(
        pd.concat([pd.DataFrame(), *traces.values()]), len(states), 3, 3.8, 3
    )
    for axes, (run, state) in zip(grid, states.items(), strict=True):
        axes.step(traces[run]["step"], traces[run]["score"], where="post", color=style.colour(0))
        axes.plot(state.step, state.score, "o", color=style.colour(4), label=_kind(run))
        axes.set_title(style.run_title(run), fontsize="medium")
        axes.set(xlabel="Step of the episode", ylabel="Score")
        axes.legend(frameon=False)
    return chart
