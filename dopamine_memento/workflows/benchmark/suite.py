"""Runs each part of a benchmark in a new process, so that none warms, burdens or ends the next."""

import contextlib
import functools
import importlib.util
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento import devices
from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.envs.games import MINATAR_GAMES
from dopamine_memento.machine import child_environment
from dopamine_memento.messages import UserError, cause_in, say
from dopamine_memento.workflows.benchmark import accelerator, commands, parts, simulated, timing
from dopamine_memento.workflows.benchmark.timing import Part, Row

GROUPS: dict[str, Sequence[Part]] = {
    "emulator": [Part(parts.emulator)],
    "published": commands.PUBLISHED,
    "replay": [Part(parts.replay, (capacity,)) for capacity in ("10000", "1000000")],
    "learner": [Part(parts.learner, (agent,)) for agent in ("dqn", "rainbow")],
    "other_agents": commands.OTHER_AGENTS,
    "procgen": [Part(commands.procgen, (name,), needs="envpool") for name in ("ppo", "ppg")],
    "procgen_lanes": [
        Part(parts.procgen_lanes, (name,), needs="envpool")
        for name in ("starpilot", "coinrun", "bigfish")
    ],
    "minatar": [Part(commands.minatar, (name,), needs="minatar") for name in MINATAR_GAMES],
    "alternatives": commands.ALTERNATIVES,
    "cts": [Part(parts.cts)],
    "experience": [Part(commands.experience, (use,)) for use in ("evaluate", "video", "export")],
    "analysis": [Part(commands.analysis)],
    "probes": [Part(commands.probes, needs="minatar")],
    "full_buffer": [Part(parts.full_buffer)],
    "start_up": [Part(commands.start_up)],
    "simulated": [Part(simulated.training, x) for x in (("rainbow",), ("rainbow", "fast"))],
    "accelerator": accelerator.PARTS,
}
_ON_EVERY_GAME = ("emulator", "published")
_POLL_SECONDS = 0.2


def benchmark(
    groups: Sequence[str] = (), games: Sequence[str] = ("Breakout",), seconds: float = 10
) -> pd.DataFrame:
    """Times the named groups, or all but `accelerator`, each rate for roughly `seconds`.

    A part that fails or runs out of time becomes a row whose `error` says why.
    """
    if unknown := [name for name in groups if name not in GROUPS]:
        raise UserError(f"There is no group {unknown[0]!r}; choose from {', '.join(GROUPS)}.")
    if not games or not seconds >= 1:
        raise UserError("A benchmark needs at least one game and one second.")
    games = [create_atari_environment(name).spec.game for name in games]
    rows = []
    for group in groups or [name for name in GROUPS if name != "accelerator"]:
        for game in games if group in _ON_EVERY_GAME else games[:1]:
            for row in _measure_group(group, game, seconds):
                figure = f"FAILED: {row.error}" if row.error else f"{row.value:,.6g} {row.unit}"
                say(f"  {row.name}: {figure}".rstrip())
                rows.append(row)
    if failed := [row.name for row in rows if row.error]:
        say(f"These parts FAILED: {'; '.join(failed)}.")
    return _table(rows)


def _table(rows: Sequence[Row]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=Row._fields).astype({"value": float, "limit": float})
    peers = table["beside"].map({row.name: row.value for row in rows})
    table["limit"] = table["limit"].fillna(peers)
    table.loc[table["limit"].isna(), "limited_by"] = ""
    errors = table.pop("error")
    return table.drop(columns="beside").assign(ratio=table["value"] / table["limit"], error=errors)


def _measure_group(group: str, game: str, seconds: float) -> Iterator[Row]:
    """Time that a part leaves unused goes to the later ones."""
    # Dopamine may need the accelerator's memory beside us.
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if group == "accelerator":
        variables[devices.FORCE_VARIABLE] = "1"
    deadline = time.monotonic()
    for part in GROUPS[group]:
        deadline += part.allowance_seconds or 1800 + 100 * seconds
        if part.needs and not importlib.util.find_spec(part.needs):
            say(f"Leaving out {part.name}, since {part.needs} is not installed.")
            continue
        say(f"Timing {group}: {part.name}.")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            yield from _measure_apart(part, game, seconds, Path(scratch), variables, deadline)


def _measure_apart(
    part: Part, game: str, seconds: float, folder: Path, variables: dict[str, str], deadline: float
) -> Iterator[Row]:
    call, output, log, began = folder / "call", folder / "rows", folder / "log", time.monotonic()
    measure = functools.partial(part.measure, game, seconds, folder / "run", *part.arguments)
    call.write_bytes(pickle.dumps(measure))
    output.touch()
    with log.open("w") as errors, output.open() as rows:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", timing.__name__, call, output],
            env=child_environment(**variables),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,  # So that what it starts can be ended with it.
        )
        try:
            code = None
            while code is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                code = child.poll()
                yield from (Row(*json.loads(line)) for line in rows.readlines())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    if code is None:
        cause = f"It ran out of time after {deadline - began:.0f} s."
    elif code < 0:
        cause = f"It was ended by {signal.Signals(-code).name}."
    else:
        cause = cause_in(log.read_text(errors="replace"))
    if code != 0:
        yield Row(f"{part.name}, {game}", math.nan, "", error=cause)
