"""The settings of the `interference` command."""

import dataclasses
from typing import Annotated

import gin
from annotated_types import Ge, Le

from dopamine_memento.interfaces import Count
from dopamine_memento.messages import ignore
from dopamine_memento.training.measuring import MatrixSettings


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Interference(MatrixSettings):
    """Without `edges`, the contexts are fitted to the transitions.

    Args:
        max_contexts: The most rows that the matrix has.
        merge_contexts: Whether neighbours join when there are too many, or too few large ones.
        trace_points: How often the losses are measured along a row's training.
        dataset: An export or RL Unplugged's Atari data, in place of the run's own experience.
        dataset_steps: Its first episodes are read, up to this many steps.
        num_episodes: How often each trained copy plays from each context; 0 measures no scores.
        play_steps: How long it plays each time, unless the game ends first.
    """

    max_contexts: Annotated[int, Ge(2), Le(64)] = 8
    merge_contexts: bool = True
    trace_points: Annotated[int, Ge(1), Le(1000)] = 10
    dataset: str | None = None
    dataset_steps: Count = 1_000_000
    num_episodes: Annotated[int, Ge(0), Le(1024)] = 20
    play_steps: Count = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dataset is None:
            ignore("Interference", "dataset_steps", because="there is no Interference.dataset")
        else:
            ignore("Interference", "rollout_steps", because="the dataset takes the place of play")
        if self.edges:
            reason = "the contexts are fixed; see Interference.edges"
            ignore("Interference", "max_contexts", "merge_contexts", because=reason)
        if not self.num_episodes:
            ignore("Interference", "play_steps", because="Interference.num_episodes is 0")
