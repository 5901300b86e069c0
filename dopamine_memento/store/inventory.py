"""The part of a manifest that names the run's own checkpoints, replay and kept policies.

Their folders may also hold the files of other runs, of this run's copies, and of the user. Whatever
the inventory does not name is neither read nor deleted. New names end in a tag of their writer's,
so they never meet an existing one.
"""

import os
import uuid
from pathlib import Path
from typing import Annotated

import pydantic

EXPERIENCE = "experience"  # The folder of replay, among the checkpoints.

_TAG = r"(-[\w-]+)?"  # Format 1 had none.
# The patterns also keep a stranger's manifest from naming a path outside its run.
_Checkpoint = Annotated[str, pydantic.Field(pattern=rf"^iteration-[0-9]+-step-[0-9]+{_TAG}$")]
_Segment = Annotated[str, pydantic.Field(pattern=rf"^[0-9]+-[0-9]+{_TAG}\.zst$")]
_Policy = Annotated[str, pydantic.Field(pattern=rf"^iteration-[0-9]+{_TAG}$")]


class Inventory(pydantic.BaseModel):
    """A name is entered before its file is written, so after a kill the file may be absent."""

    checkpoints: list[_Checkpoint] = []
    replay: list[_Segment] = []
    policies: list[_Policy] = []
    # Of the policies that the training under way keeps.
    policy_tag: Annotated[str, pydantic.Field(pattern=r"^[\w-]*$")] = ""
    replay_dropped: bool = False
    began_in_format_1: bool = False

    def checkpoint_paths(self, root: Path) -> list[Path]:
        """Those that are there, oldest first."""
        paths = (root / name for name in sorted(self.checkpoints, key=position))
        return [path for path in paths if os.path.lexists(path)]


def new_tag(run_id: str) -> str:
    return f"{''.join(filter(str.isalnum, run_id))[:8]}-{uuid.uuid4().hex[:8]}"


def checkpoint_name(iterations: int, steps: int, tag: str) -> str:
    return f"iteration-{iterations:06d}-step-{steps:012d}-{tag}"


def segment_name(start: int, stop: int, tag: str = "") -> str:
    return f"{start:012d}-{stop:012d}{'-' if tag else ''}{tag}.zst"


def iteration_in(name: str) -> int:
    """Of a checkpoint or a policy."""
    return int(name.split("-")[1])


def position(checkpoint: str) -> tuple[int, int]:
    """Steps come first, as an iteration that a budget cut short can be taken up again."""
    return int(checkpoint.split("-")[3]), iteration_in(checkpoint)
