"""The one hook that begins a run's remedies when their time has come, and then calls them."""

from collections.abc import Sequence

import jax

from dopamine_memento.interfaces import Episode, State
from dopamine_memento.memento.plateaus import PlateauKeeper
from dopamine_memento.messages import UserError, say
from dopamine_memento.remedies.late_game import Practice, Split
from dopamine_memento.remedies.learner import Average, Calm, Explore, Refresh
from dopamine_memento.remedies.remedy import Remedy
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.training import Training

_BY_NAME: dict[str, type[Remedy]] = {
    remedy.__name__.lower(): remedy for remedy in (Calm, Explore, Refresh, Practice, Split, Average)
}


class Treatment(Hook):
    def __init__(self, setup: Setup, plateaus: PlateauKeeper, steps_before: int) -> None:
        """`steps_before` are those of a fork's parent."""
        settings, last_step = setup.remedies, steps_before + setup.runner.total_steps
        # A budget may be lifted later, so it must not move the start.
        default = steps_before if steps_before or setup.stage else setup.runner.planned_steps // 2
        self._start_step = default if settings.start_step is None else settings.start_step
        if self._start_step >= last_step:
            raise UserError(
                f"Remedies.start_step ({self._start_step:,}) would have no effect: the run ends "
                f"at step {last_step:,}."
            )
        self._remedies = {name: _BY_NAME[name](setup, plateaus) for name in settings.chosen}
        self.state: State = {"is_due": False, "begun": {}}

    def start(self, run: Training) -> None:
        if run.steps == run.steps_before:
            # A fork may have given up some of its parent's remedies, and its average is its own.
            kept = self.state["begun"].keys() & self._remedies.keys() - {"average"}
            self.state = {"is_due": False, "begun": {x: self.state["begun"][x] for x in kept}}
        for name, remedy in self._remedies.items():
            if name in self.state["begun"]:
                remedy.state = self.state["begun"][name]
                remedy.start(run)
            else:
                remedy.wait()
        if not self.state["is_due"]:
            self._begin_if_due(run)

    def after_round(self, run: Training, episodes: Sequence[Episode]) -> None:
        for name, remedy in self._remedies.items():
            if name in self.state["begun"]:
                remedy.after_round(run, episodes)
        if not self.state["is_due"] and self._begin_if_due(run):
            jax.clear_caches()

    def after_iteration(self, run: Training, metrics: State) -> None:
        if self._begin_if_due(run):  # One of them may have had to wait.
            jax.clear_caches()
        if "ended_by" in metrics and not self.state["is_due"]:
            say(f"No remedy has applied: they were to begin at step {self._start_step:,}.")

    def _begin_if_due(self, run: Training) -> bool:
        """Returns whether the update has changed."""
        if run.steps < self._start_step:
            return False
        if not self.state["is_due"]:
            say(f"From step {run.steps:,} on, these remedies apply: {', '.join(self._remedies)}.")
        self.state["is_due"], begun, has_changed = True, self.state["begun"], False
        for name, remedy in self._remedies.items():
            is_stale = name == "average" and has_changed  # It would mix two kinds of weights.
            if (name not in begun or is_stale) and (state := remedy.begin(run)) is not None:
                begun[name] = remedy.state = state
                remedy.start(run)
                has_changed |= remedy.changes_the_update
        return has_changed
