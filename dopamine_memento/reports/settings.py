"""Runs' settings, rewritten so that two runs' are equal exactly if they are one variant."""

import collections
import functools
import re
from collections.abc import Callable, Sequence

from dopamine_memento.config import setting_kinds
from dopamine_memento.config.setting_kinds import STEP_BUDGET, TIME_BUDGET
from dopamine_memento.reports.results import Run

Settings = dict[str, str]

_NOT_OF_THE_VARIANT = {*setting_kinds.RESOURCES, *setting_kinds.LOGGING, *setting_kinds.OF_ONE_RUN}
_TOKEN = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|@[\w./]+(?:\(\))?|-?\d[\d.]*(?:e[+-]?\d+)?|\w+|\S"""
)


def variant_settings(runs: Sequence[Run]) -> dict[Run, Settings]:
    """Equal values get one spelling, and a setting that a run lacks gets its default."""
    respell = _respelling({value for run in runs for value in run.settings.values()})
    own = {
        run: {
            key: "the game" if _names_the_game(value, run.game) else respell(key, value)
            for key, value in run.settings.items()
            if key not in _NOT_OF_THE_VARIANT and not key.startswith("Probes.")
        }
        for run in runs
    }
    # A parameter that a later version added is missing from older runs, and at its default there.
    defaults = collections.defaultdict(set)
    for run, settings in own.items():
        for key in settings.keys() & run.manifest.get("at_default", []):
            defaults[key].add(settings[key])
    known = {key: values.pop() for key, values in defaults.items() if len(values) == 1}
    unlimited = {STEP_BUDGET: "None", TIME_BUDGET: "None"}
    full = {run: known | unlimited | settings for run, settings in own.items()}

    # A time budget that cut one seed short counts for all, or the slowest would be left out.
    cut_short = [full[run].copy() for run in runs if run.ended_by == "time_budget"]
    for run, settings in full.items():
        if settings not in cut_short:
            settings[TIME_BUDGET] = "None"
        steps, budget = settings.get("Runner.training_steps", ""), settings[STEP_BUDGET]
        if steps.isdigit() and budget.isdigit():
            is_spent = int(budget) < int(steps) * run.manifest["num_iterations"]
            settings[STEP_BUDGET] = budget if is_spent else "None"
    return full


def _respelling(values: set[str]) -> Callable[[str, str], str]:
    """A function that gives each value of a setting the spelling in which it was first seen."""
    tokens = {token for value in values for token in _TOKEN.findall(value)}
    names = {_split_reference(token)[1] for token in tokens if token.startswith("@")}
    spellings: dict[tuple[str, str], str] = {}

    def meaning(token: str) -> str:
        if token.startswith("@"):
            scope, name, call = _split_reference(token)
            # Gin accepts any end of a full name, but `a.Net` and `b.Net` are two things.
            longer = [other for other in names if f".{other}".endswith(f".{name}")]
            longest = max(longer, key=len)
            is_one = all(f".{longest}".endswith(f".{other}") for other in longer)
            return f"@{scope}{longest if is_one else name}{call}"
        if re.fullmatch(r"-?\d+(\.\d*)?(e[+-]?\d+)?", token) and not token.lstrip("-").isdigit():
            return str(int(number) if (number := float(token)).is_integer() else number)
        return {"(": "[", ")": "]"}.get(token, token)

    @functools.cache
    def respell(key: str, value: str) -> str:
        plain = " ".join(map(meaning, _TOKEN.findall(value))).replace(" , ]", " ]")
        return spellings.setdefault((key, plain), value)

    return respell


def _split_reference(token: str) -> tuple[str, str, str]:
    """`@scope/module.name()` as its scope, its name and its parentheses."""
    scope, slash, name = token[1:].removesuffix("()").rpartition("/")
    return scope + slash, name, "()" * token.endswith("()")


def _names_the_game(value: str, game: str) -> bool:
    """As a user's own `game_name = 'Pong'` does in a run of `ALE/Pong-v5`."""

    def bare(name: str) -> str:
        return re.sub(r"^.*/|(noframeskip)?-v\d+$|[\W_]", "", name.strip("'").lower())

    return value.startswith("'") and bare(value) == bare(game)
