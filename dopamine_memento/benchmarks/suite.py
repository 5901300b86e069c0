"""Runs each group of measurements in a new process, so that none warms or burdens the next."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import pandas as pd

from dopamine_memento.benchmarks import commands, parts, timing
from dopamine_memento.benchmarks.timing import Row
from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.messages import UserError, cause_in, say
from dopamine_memento.user_code import child_environment

_ON_EVERY_GAME = (parts.emulator, commands.published)
_ON_THE_FIRST_GAME = (
    parts.replay,
    parts.learner,
    commands.other_agents,
    commands.procgen,
    commands.alternatives,
    parts.cts,
    commands.experience,
    commands.analysis,
    parts.full_buffer,
    commands.start_up,
)
GROUPS = {measure.__name__: measure for measure in (*_ON_EVERY_GAME, *_ON_THE_FIRST_GAME)}


def benchmark(
    groups: Sequence[str] = (), games: Sequence[str] = ("Breakout",), seconds: float = 10
) -> pd.DataFrame:
    """Times the named groups, or all. `seconds` is roughly how long each rate is measured for."""
    if unknown := [name for name in groups if name not in GROUPS]:
        raise UserError(f"There is no group {unknown[0]!r}; choose from {', '.join(GROUPS)}.")
    if not games or not seconds >= 1:
        raise UserError("A benchmark needs at least one game and one second.")
    games = [create_atari_environment(name).spec.game for name in games]
    rows = []
    for name in groups or GROUPS:
        for game in games if GROUPS[name] in _ON_EVERY_GAME else games[:1]:
            say(f"Timing {name} on {game}.")
            rows += _measure_apart(name, game, seconds)
    table = pd.DataFrame(rows, columns=Row._fields).astype({"limit": float})
    return table.assign(ratio=table["value"] / table["limit"])


def _measure_apart(name: str, game: str, seconds: float) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [
            sys.executable,
            "-P",
            "-m",
            timing.__name__,
            GROUPS[name].__module__,
            name,
            game,
            str(seconds),
            scratch,
        ]
        # Dopamine may need the accelerator's memory beside us.
        environment = child_environment(XLA_PYTHON_CLIENT_PREALLOCATE="false")
        child = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        if child.returncode:
            raise UserError(f"Timing {name} failed: {cause_in(child.stderr)}\n{child.stderr}")
        rows = json.loads(child.stdout.splitlines()[-1])
    return [Row(*row) for row in rows]
