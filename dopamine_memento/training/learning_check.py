"""A bar that a run must clear, for checking an implementation on a task with a known answer."""

import dataclasses

import gin

from dopamine_memento.interfaces import Positive, State
from dopamine_memento.messages import UserError


@gin.configurable
@dataclasses.dataclass(frozen=True)
class LearningCheck:
    """Judged on evaluation, since the training episodes that end first are the short ones.

    The mean return must reach `min_return`, and the mean length stay within any `max_length`.
    """

    min_return: float = 0.0
    max_length: Positive | None = None

    def passes(self, metrics: State) -> bool:
        short_enough = self.max_length is None or metrics["eval_average_length"] <= self.max_length
        return metrics["eval_average_return"] >= self.min_return and short_enough

    def verdict(self, metrics: State) -> str:
        """Says that the run has passed, or raises `UserError`."""
        found = (
            f"a return of {metrics['eval_average_return']:.2f} in "
            f"{metrics['eval_average_length']:.0f} steps an episode, after "
            f"{metrics['agent_steps']:,} steps of training"
        )
        if self.passes(metrics):
            return f"The check has passed: {found}."
        length = f" within {self.max_length:g} steps" if self.max_length else ""
        raise UserError(f"The check has failed: {found}; it needs {self.min_return:g}{length}.")
