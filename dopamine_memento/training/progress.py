"""How far a run has come, and whether that is its end."""

import dataclasses
import math
from typing import Self

from dopamine_memento.interfaces import State
from dopamine_memento.store.checkpoints import Checkpoint
from dopamine_memento.training.runner import Runner


@dataclasses.dataclass
class Progress:
    iterations: int = 0
    steps: int = 0
    seconds: float = 0.0  # Of training alone.
    check_passed: bool = False
    # Of the iteration under way:
    first_step: int = 0
    first_second: float = 0.0
    episodes: list[State] = dataclasses.field(default_factory=list)

    @classmethod
    def at(cls, checkpoint: Checkpoint) -> Self:
        return cls(**checkpoint.state("progress"))

    def ended_by(self, runner: Runner) -> str | None:
        """Why no more steps may be taken, if so."""
        if self.check_passed:
            return "learning_check"
        # A round takes at most one step a lane.
        if self.steps + runner.num_envs > (runner.step_budget or math.inf):
            return "step_budget"
        if self.seconds >= (runner.time_budget_seconds or math.inf):
            return "time_budget"
        return "num_iterations" if self.steps >= runner.planned_steps else None

    @property
    def last_iteration(self) -> int:
        """The one in which the newest step was taken."""
        return self.iterations if self.steps > self.first_step else max(0, self.iterations - 1)

    def is_longer_than(self, runner: Runner) -> bool:
        longest = min(runner.planned_steps + runner.num_envs - 1, runner.step_budget or math.inf)
        return self.steps > longest
