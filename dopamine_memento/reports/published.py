"""Dopamine's published learning curves, from the JSON files in its `baselines/atari/data`."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento.messages import UserError

_FRAMES_AN_ITERATION = 1_000_000


def load_published(path: str | Path, games: Sequence[str] = ()) -> pd.DataFrame:
    """A row for each iteration of each run in a file such as `breakout.json`, or in a folder.

    If `games` are given, only their files are read, and the rows have those spellings.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"The published curves {path} do not exist.")
    # Beside each game's file, Dopamine has one for its plot, named as `breakout.vg.json` is.
    files = {
        file.stem.lower(): file
        for file in (sorted(path.iterdir()) if path.is_dir() else [path])
        if file.suffix.lower() == ".json" and "." not in file.stem
    }
    found = {game: files[game.lower()] for game in games or files if game.lower() in files}
    if not found:
        example = f"{(games or ['breakout'])[0].lower()}.json"
        raise UserError(f"{path} has no curves of these games. Their file would be {example}.")
    return pd.concat([_read(file, game) for game, file in found.items()], ignore_index=True)


def _read(file: Path, game: str) -> pd.DataFrame:
    try:
        rows = pd.DataFrame(json.loads(file.read_bytes()))
        iteration, agent = rows["Iteration"].astype(int), rows["Agent"].astype(str)
        returns = rows["Value"].astype(float)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{file} is no list of an Iteration, a Value and an Agent each.") from None
    frames = (iteration + 1) * _FRAMES_AN_ITERATION
    columns = {"game": game, "agent": agent, "iteration": iteration, "frames": frames}
    return pd.DataFrame(columns | {"train_average_return": returns})
