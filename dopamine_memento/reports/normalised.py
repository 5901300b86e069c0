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
    low, high = ATARI_REFERENCE_SCORES.get(run.game, (np.nan, np.nan))
    if run.manifest["suite"] == "procgen":
        mode = run.settings.get("create_procgen_environment.distribution_mode", "easy")
        low, high = PROCGEN_REFERENCE_SCORES[run.game][mode.strip("'")]
    return (np.asarray(score) - low) / (high - low)


def check_groups(groups: GameGroups, games: Sequence[str]) -> None:
    for weight, members in groups:
        if not weight > 0 or not members:
            raise UserError("Each group of games needs a positive weight and at least one game.")
        if unknown := [name for name in members if name.lower() not in map(str.lower, games)]:
            raise UserError(f"No run here played {unknown[0]!r}, which a group of games names.")


def aggregate(scores: dict[Run, float], groups: GameGroups = ()) -> dict[str, Estimate | int]:
    """Normalises each run's score, and sums them up over games, with stratified intervals."""
    by_game = collections.defaultdict(list)
    for run, score in scores.items():
        if not np.isnan(value := normalise(run, score)):
            by_game[run.game.lower()].append(value)
    if not by_game:
        return {}
    rng = np.random.default_rng(0)
    draws = {
        game: np.array(seeds)[statistics.resample_seeds(len(seeds), rng)]
        for game, seeds in by_game.items()
    }
    means = {game: seeds.mean(axis=1) for game, seeds in draws.items()}
    summaries = {
        "Mean": np.mean(list(means.values()), axis=0),
        "Median": np.median(list(means.values()), axis=0),
        "Interquartile mean": statistics.interquartile_mean(np.hstack(list(draws.values()))),
    }
    if groups:
        missing = np.full_like(summaries["Mean"], np.nan)
        parts = [np.mean([means.get(g.lower(), missing) for g in games], 0) for _, games in groups]
        summaries["Weighted mean"] = np.average(parts, 0, [weight for weight, _ in groups])
    has_interval = min(map(len, by_game.values())) > 1
    return {"Games": len(by_game)} | {
        name: statistics.bootstrap_estimate(values, has_interval)
        for name, values in summaries.items()
    }
