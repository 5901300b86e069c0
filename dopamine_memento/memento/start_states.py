"""Ways of choosing where a Memento agent starts, among its parent's plateau states."""

from collections.abc import Callable, Sequence

import gin
import numpy as np

from dopamine_memento.interfaces import Count, Episode, Snapshot
from dopamine_memento.memento.plateaus import highest
from dopamine_memento.messages import UserError

# `play(snapshot, episodes, max_steps)` lets the frozen parent play from a snapshot.
Play = Callable[[Snapshot, int, int], list[Episode]]
Selector = Callable[[Sequence[Snapshot], np.random.Generator, Play], Sequence[Snapshot]]


def sampled(candidates: Sequence[Snapshot], rng: np.random.Generator, play: Play) -> list[Snapshot]:
    """The paper's method: the plateau of one episode, drawn uniformly."""
    return [candidates[int(rng.integers(len(candidates)))]]


def best(candidates: Sequence[Snapshot], rng: np.random.Generator, play: Play) -> list[Snapshot]:
    return [highest(candidates)]


def every(candidates: Sequence[Snapshot], rng: np.random.Generator, play: Play) -> list[Snapshot]:
    """Appendix D: each episode draws its own start from the whole set."""
    return list(candidates)


@gin.configurable(allowlist=["steps", "trials"])
def survivable(
    candidates: Sequence[Snapshot],
    rng: np.random.Generator,
    play: Play,
    steps: Count = 50,
    trials: Count = 7,
) -> list[Snapshot]:
    """The highest state from which the parent's game lasts `steps`, in most of `trials`."""
    for candidate in sorted(reversed(candidates), key=lambda snapshot: -snapshot.context):
        if sum(not episode.terminated for episode in play(candidate, trials, steps)) > trials / 2:
            return [candidate]
    raise UserError(
        f"From none of its {len(candidates)} plateau states does the parent usually last {steps} "
        "steps. Choose other Memento.start_states, or bind it to @survivable and lower "
        "survivable.steps."
    )


SELECTORS: dict[str, Selector] = {
    "sampled": sampled,
    "best": best,
    "all": every,
    "survivable": survivable,
}
