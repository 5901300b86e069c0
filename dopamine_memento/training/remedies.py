"""The settings of the remedies for a stall. The `remedies` package carries them out."""

import dataclasses
from typing import Annotated

import gin
from annotated_types import Gt, Le, Lt

from dopamine_memento.interfaces import Count, CountOrZero, Positive
from dopamine_memento.messages import ignore
from dopamine_memento.networks.wrappers import InjectedHead, SplitWeights, Wrapper

# Each remedy's switch, and the settings that only it reads.
_SETTINGS_OF = {
    "calm": ["calm_scale"],
    "explore": ["exploration_steps", "entropy_boost"],
    "refresh": [],
    "practice": ["practice_share", "late_steps"],
    "split": ["handover"],
    "average": ["average_share"],
}


def switch_of(setting: str) -> str | None:
    return next((name for name, settings in _SETTINGS_OF.items() if setting in settings), None)


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Remedies:
    """Changes that take effect part of the way through training. Any of them can be combined.

    Args:
        calm: Whether the learning rate falls.
        explore: Whether exploration starts again.
        refresh: Whether the network gets a new head, which leaves its outputs as they were.
        practice: Whether some lanes begin their episodes at late states of recent whole games.
        split: Whether the later contexts get a second copy of the weights.
        average: Whether the agent is evaluated and loaded with a running average of its weights.
        start_step: The step at which they take effect, with those of a fork's parent counted. By
            default that is at once in a fork or a Memento run, and halfway through any other run.
        calm_scale: What the learning rate is multiplied by.
        exploration_steps: The steps over which exploration falls back to its usual level. By
            default they are a third of those that remain.
        entropy_boost: What `explore` at first adds to the entropy weight of a policy gradient.
        practice_share: The share of the lanes that practise.
        late_steps: A late state lies between so many steps before its game's end and twice as
            many. In short games, a quarter of their length takes the place of this.
        handover: The lowest context of the second copy. By default it is the median context of
            the latest plateaus, moved so that each copy has at least 5% of the stored steps.
        average_share: The average spans about this share of the updates since it began.
    """

    calm: bool = False
    explore: bool = False
    refresh: bool = False
    practice: bool = False
    split: bool = False
    average: bool = False
    start_step: CountOrZero | None = None
    calm_scale: Positive = 0.2
    exploration_steps: Count | None = None
    entropy_boost: Positive = 0.3
    practice_share: Annotated[float, Gt(0), Lt(1)] = 0.5
    late_steps: Count = 16
    handover: float | None = None
    average_share: Annotated[float, Gt(0), Le(1)] = 0.15

    def __post_init__(self) -> None:
        for name in _SETTINGS_OF.keys() - self.chosen:
            ignore("Remedies", *_SETTINGS_OF[name], because=f"Remedies.{name} is off")
        if not self.chosen:
            ignore("Remedies", "start_step", because="no remedy is on")

    @property
    def chosen(self) -> list[str]:
        return [name for name in _SETTINGS_OF if getattr(self, name)]

    @property
    def wrappers(self) -> list[type[Wrapper]]:
        """Of the agent's model, innermost first."""
        return [InjectedHead] * self.refresh + [SplitWeights] * self.split
