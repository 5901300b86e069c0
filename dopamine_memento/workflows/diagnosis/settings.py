"""What a diagnosis tries, and how hard."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, get_args

import gin
from annotated_types import Ge, Le

from dopamine_memento.interfaces import NonNegative, Positive
from dopamine_memento.messages import UserError
from dopamine_memento.reports.verdict import CAUSES, PARENT

ForkName = Literal["continued", "calm", "explore", "refresh", "practice", "split"]


class Question(NamedTuple):
    compared_with: str
    remedies: tuple[str, ...]


STANDARD = {
    "continued": Question("parent", ()),
    "calm": Question("continued", ("calm",)),
    "explore": Question("continued", ("explore",)),
    "refresh": Question("continued", ("refresh",)),
    "practice": Question("continued", ("practice",)),
    "split": Question("practice", ("practice", "split")),
}


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """Each fork goes on from the parent with one change.

    Args:
        parent_dir: An existing run to diagnose, which is only read. By default one is trained.
        forks: The standard forks to train. Those that they are compared with are added.
        own_forks: Further forks by name, each a list of gin files and bindings.
        replicates: How often each fork is trained, each time on its own random stream.
        fork_share: The length of a fork, as a share of the parent's.
        num_episodes: The whole games in each score of a replicate. The parent and the best agent
            play four times as many.
        min_gain: The smallest gain that names a cause, as a share of the score that it beats.
    """

    parent_dir: str | None = None
    forks: Sequence[ForkName] = get_args(ForkName)
    own_forks: dict[str, list[str]] | None = None
    replicates: Annotated[int, Ge(2), Le(100)] = 3
    fork_share: Positive = 0.25
    num_episodes: Annotated[int, Ge(8), Le(100_000)] = 64
    min_gain: NonNegative = 0.05

    def __post_init__(self) -> None:
        taken = {PARENT, *CAUSES, *CAUSES.values()}
        for name, lines in (self.own_forks or {}).items():
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", name):
                raise UserError(
                    f"Diagnosis.own_forks: {name!r} names a folder, so it must be a letter and up "
                    "to 39 more letters, digits, hyphens or underscores."
                )
            if name.casefold() in taken:
                raise UserError(f"Diagnosis.own_forks: the name {name!r} is taken.")
            if not lines:
                raise UserError(f"Diagnosis.own_forks: {name} changes nothing.")
            taken.add(name.casefold())

    @property
    def questions(self) -> dict[str, Question]:
        wanted = {"continued", *self.forks, *(STANDARD[x].compared_with for x in self.forks)}
        own = {name: Question("continued", ()) for name in self.own_forks or {}}
        return {name: STANDARD[name] for name in STANDARD if name in wanted} | own
