"""What each remedy is: a hook that begins part of the way through a run."""

from dopamine_memento.interfaces import State
from dopamine_memento.memento.plateaus import PlateauKeeper
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.training import Training


class Remedy(Hook):
    """`start` and `after_round` are called only once it has begun.

    Creating one raises `UserError` if it cannot apply to the run.
    """

    changes_the_update = False  # If so, compiled functions are stale once it has begun.

    def __init__(self, setup: Setup, plateaus: PlateauKeeper) -> None:
        self.agent, self.settings, self.plateaus = setup.agent, setup.remedies, plateaus

    def wait(self) -> None:
        """Takes the place of `start` until it has begun."""

    def begin(self, run: Training) -> State | None:
        """Makes its change to the run, and returns its first state; or None, to be asked again."""
        return {}
