"""Scores on a common scale: human-normalised on Atari, and the competition's on Procgen."""

import collections
from collections.abc import Sequence

import numpy as np

from dopamine_memento.envs.games import ATARI_REFERENCE_SCORES, PROCGEN_REFERENCE_SCORES
from dopamine_memento.messages import UserError
from dopamine_memento.reports import statistics
from dopamine_memento.reports.results import Run
from dopamine_memento.reports.statistics import Estimate

# Weights, each with the games whose mean it weighs.
GameGroups = Sequence[tuple[float, Sequence[str]]]


def normalise(run: Run, score: float | np.ndarray) -> np.ndarray:
    """(R − low) / (high − low), unclipped. NaN for a game without reference scores."""
    low, high = np.nan, np.nan
    if run.manifest["suite"] == "atari" and _has_standard_rules(run):
        low, high = ATARI_REFERENCE_SCORES.get(run.game, (low, high))
    if run.manifest["suite"] == "procgen":
        mode = run.settings.get("create_procgen_environment.distribution_mode", "easy")
        low, high = PROCGEN_REFERENCE_SCORES[run.game][mode.strip("'")]
    return (np.asarray(score) - low) / (high - low)


def _has_standard_rules(run: Run) -> bool:
    """The human scores are of each game's first mode and difficulty."""
    rules = (f"create_atari_environment.{name}" for name in ("mode", "difficulty"))
    return all(run.settings.get(rule, "None") in ("None", "0") for rule in rules)


def check_groups(groups: GameGroups, games: Sequence[str]) -> None:
    for weight, members in groups:
        if not weight > 0 or not members:
            raise UserError("Each group of games needs a positive weight and at least one game.")
        if unknown := [name for name in members if name.lower() not in map(str.lower, games)]:
            raise UserError(f"No run here played {unknown[0]!r}, which a group of games names.")


def aggregate(scores: dict[Run, float], groups: GameGroups = ()) -> dict[str, Estimate | int]:
    """Normalises each run's score, and sums them up over games."""
    by_game = collections.defaultdict(list)
    for run, score in scores.items():
        if not np.isnan(value := normalise(run, score)):
            by_game[run.game.lower()].append(float(value))
    if not by_game:
        return {}
    means = {game: float(np.mean(seeds)) for game, seeds in by_game.items()}
    summaries: dict[str, Estimate | int] = {
        "Games": len(means),
        "Mean": statistics.mean([*means.values()]),
        "Median": statistics.median([*means.values()]),
        "Interquartile mean": statistics.interquartile_mean(np.hstack([*by_game.values()])),
    }
    if groups:
        parts = [np.mean([means.get(g.lower(), np.nan) for g in games]) for _, games in groups]
        weights = [weight for weight, _ in groups]
        summaries["Weighted mean"] = Estimate(float(np.average(parts, weights=weights)))
    return summaries
