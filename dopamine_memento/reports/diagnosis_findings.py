"""What one diagnosis's record showed, as a table and in plain words."""

import math
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.reports.cells import Shown, table_of
from dopamine_memento.reports.findings import count, format_share
from dopamine_memento.reports.statistics import CONFIDENCE, Estimate, format_number
from dopamine_memento.reports.verdict import CAUSES, CONTROL, PARENT

AVERAGE = "Remedies.average = True"
# For each cause, its name in a list and the sentence that states it.
_WORDS = {
    "still_learning": ("still learning", "The parent had not stalled"),
    "update_noise": ("update noise", "Update noise held the parent back"),
    "exploration": ("exploration", "Too little exploration held the parent back"),
    "plasticity": ("plasticity", "A loss of plasticity held the parent back"),
    "practice": ("practice", "Too little practice of the late game held the parent back"),
    "interference": ("interference", "Interference between contexts held the parent back"),
}
# What each of the library's forks does, for a reader who does not know their names.
_CHANGES = {
    PARENT: "no more training",
    CONTROL: "more training alone",
    "calm": "a lower learning rate",
    "explore": "renewed exploration",
    "refresh": "a fresh head",
    "practice": "practice from late states",
    "split": "separate weights for the late game",
}
_VERDICTS = {
    "named": "a cause",
    "too_small": "small gain",
    "open": "unsettled",
    "ruled_out": "little or none",
    "worse": "a loss",
}


class Remedy(NamedTuple):
    purpose: str
    gin: list[str]


def cause_name(cause: str) -> str:
    return _WORDS[cause][0] if cause in _WORDS else f"what {cause} changes"


def estimate(gain: State) -> Estimate:
    """Returns that happen to be equal do not make a result certain, so they give no interval."""
    has_interval = gain["gain_low"] < gain["gain_high"]
    bounds = (gain["gain_low"], gain["gain_high"]) if has_interval else (math.nan, math.nan)
    return Estimate(gain["gain"], *bounds)


def show_percent(gain: State) -> str:
    percent = gain["gain_percent"]
    return "" if percent is None else Shown(f"{percent:+z,.0f}%", percent)


def _show(gain: State) -> str:
    percent = show_percent(gain)
    return estimate(gain).show(signed=True) + (f", or {percent}," if percent else "")


def _other(fork: State) -> str:
    return "the parent" if fork["compared_with"] == PARENT else fork["compared_with"]


def _named(record: State) -> list[tuple[str, State]]:
    named = [(name, fork) for name, fork in record["forks"].items() if fork["verdict"] == "named"]
    return sorted(named, key=lambda pair: -pair[1]["gain"])


def headline(record: State) -> list[str]:
    """The largest cause and the best agent, a sentence each."""
    best, parent = record["best"], statistics.fmean(record["parent"]["episodes"])
    outcome = (
        f"The best agent found scores {format_number(best['mean'])}, where the parent scored "
        f"{format_number(parent)}"
        + f", but it is not clearly ahead of {_CHANGES[CONTROL]}" * (estimate(best).sign <= 0)
        + "; averaging the weights helped" * record["averaging"]["helped"]
    )
    if not (named := _named(record)):
        tried, least = count(len(record["forks"]), "fork"), format_share(record["min_gain"])
        first = f"No cause of a stall could be named on {record['game']}: none of {tried} gained "
        first += f"{least} or more by a margin that rules out chance."
        return [first, f"{outcome}."]
    (name, fork), *others = named
    change, other = (_CHANGES.get(x, f"the fork {x}") for x in (name, fork["compared_with"]))
    also = ", ".join(dict.fromkeys(cause_name(fork["cause"]) for _, fork in others))
    first = (
        f"{_claim(fork)} on {record['game']}: it scored "
        f"{format_number(fork['baseline'] + fork['gain'])} with {change}, against "
        f"{format_number(fork['baseline'])} with {other}"
        + f" (also found: {also})" * bool(also)
        + f".{_if_no_remedy(fork, record)}"
    )
    return [first, f"{outcome}."]


def answer(record: State) -> list[str]:
    """The causes, largest gain first, and the best agent. Each string is a paragraph."""
    paragraphs = [_describe_cause(name, fork, record) for name, fork in _named(record)]
    if not paragraphs:
        least = format_share(record["min_gain"])
        paragraphs = [
            f"There is no clear answer: no fork showed a clear gain of {least} or more. "
            + _what_would_settle(record)
        ]
    best = record["best"]
    weights = " with averaged weights" * (best["weights"] == "averaged")
    noise = " That is within the noise." * (best["gain_low"] <= 0 <= best["gain_high"])
    return [
        *paragraphs,
        f"The best agent, from the fork {best['fork']}{weights}, scores "
        f"{format_number(best['mean'])}: {_show(best)} over {CONTROL} at equal frames."
        + (noise if best["gain_low"] < best["gain_high"] else "")
        + f" The parent scored {format_number(statistics.fmean(record['parent']['episodes']))}"
        + " with its plain weights" * record["parent"].get("averages", False)
        + ".",
    ]


def _claim(fork: State) -> str:
    return _WORDS[fork["cause"]][1] if fork["cause"] in _WORDS else "Your own change helped"


def _describe_cause(name: str, fork: State, record: State) -> str:
    text = f"{_claim(fork)}: the fork {name} gained {_show(fork)} over {_other(fork)}."
    return text + _if_no_remedy(fork, record)


def _if_no_remedy(fork: State, record: State) -> str:
    """A fork may beat one that itself did harm."""
    score, plain_score = (f["baseline"] + f["gain"] for f in (fork, record["forks"][CONTROL]))
    is_none = fork["compared_with"] not in (PARENT, CONTROL) and score <= plain_score
    return f" Even so, it scored no more than {CONTROL}." * is_none


def _what_would_settle(record: State) -> str:
    needed = {name: n for name, f in record["forks"].items() if (n := f["replicates_needed"])}
    others = (
        "A larger Diagnosis.fork_share gives slow remedies time, and more Diagnosis.num_episodes "
        "help where returns vary widely."
    )
    if not needed:
        return f"More Diagnosis.replicates would narrow the intervals. {others}"
    name = min(needed, key=needed.__getitem__)
    return (
        f"Diagnosis.replicates = {needed[name]} would probably settle {name}, if its gain is as "
        f"large as it seems. {others}"
    )


def remedies(record: State) -> list[Remedy]:
    """The gin lines of each cause, and those that made the best agent."""
    found = [Remedy(f"The remedy of {name}", fork["gin"]) for name, fork in _named(record)]
    best = record["best"]
    lines = record["forks"][best["fork"]]["gin"] + [AVERAGE] * (best["weights"] == "averaged")
    if record["averaging"]["helped"]:
        found.append(Remedy("Averaging the weights helped", [AVERAGE]))
    # The best of many agents owes something to luck, so its lines are not offered as a remedy.
    if not set(lines) <= {line for remedy in found for line in remedy.gin}:
        found.append(Remedy(f"Not shown to help, but the best agent had: {'; '.join(lines)}", []))
    return found


def gin_text(record: State) -> str:
    """The remedies as a part of a gin file."""
    lines = []
    for purpose, gin in remedies(record):
        lines += [f"# {' '.join(purpose.split())}{':' * bool(gin)}", *gin]
    return "\n".join(lines)


def gains(record: State) -> pd.DataFrame:
    """A row for each fork, one for averaging and one for the best agent, as numbers."""
    averaging, best = record["averaging"], record["best"]
    rows = [
        (name, fork["cause"], fork["compared_with"], fork["verdict"], record["confidence"], fork)
        for name, fork in record["forks"].items()
    ]
    rows += [
        ("averaged weights", "", "plain weights", "", CONFIDENCE, averaging),
        ("best agent", "", CONTROL, "", CONFIDENCE, best),
    ]
    labels = ("fork", "cause", "compared_with", "verdict", "confidence")
    return pd.DataFrame(
        dict(zip(labels, row, strict=True))
        | {"baseline": gain["baseline"]}
        | dict(zip(("gain", "gain_low", "gain_high"), estimate(gain), strict=True))
        | {"gain_percent": math.nan if gain["gain_percent"] is None else gain["gain_percent"]}
        for *row, gain in rows
    )


def fork_table(record: State) -> pd.DataFrame:
    return table_of(
        {
            "Fork": name,
            "Tests": cause_name(fork["cause"]),
            "Return": format_number(fork["baseline"] + fork["gain"]),
            "Over": fork["compared_with"],
            "Gain": estimate(fork).show(signed=True),
            "Percent": show_percent(fork),
            "Verdict": _VERDICTS[fork["verdict"]],
        }
        for name, fork in record["forks"].items()
    )


def describe_intervals(record: State) -> str:
    return (
        f"The forks' intervals are {format_share(record['confidence'])} ones, to allow for the "
        "number of forks, and the others 95%."
    )


def _sentence(start: str, parts: Iterable[str]) -> list[str]:
    return [f"{start} {listed}."] if (listed := "; ".join(parts)) else []


def _bounds(record: State) -> Iterator[str]:
    for fork in (fork for fork in record["forks"].values() if fork["verdict"] != "named"):
        name, bound = cause_name(fork["cause"]), fork["largest_gain_allowed"]
        if bound is None:
            yield f"{name}, unknown, as no return varied"
        else:
            percent = None if fork["gain_percent"] is None else 100 * bound / fork["baseline"]
            shown = show_percent({"gain_percent": percent})
            yield f"{name}, {format_number(bound, signed=True)}" + (f" ({shown})" if shown else "")


def untested(record: State) -> dict[str, str]:
    """Why, by cause. A cause whose fork was simply left out is among them."""
    tested = {fork["cause"] for fork in record["forks"].values()}
    left_out = {c: "Its fork was not trained." for c in CAUSES.values() if c not in tested}
    return left_out | record["untested"]


def details(record: State) -> list[str]:
    """The paragraphs that follow the answer."""
    frames, averaging = record["frames"], record["averaging"]
    replicates = sum(len(fork["replicates"]) for fork in record["forks"].values())
    paragraphs = _sentence(
        "A cause that was not found may still be there. The largest gains that the data allow are:",
        _bounds(record),
    )
    reasons = untested(record)
    for why in dict.fromkeys(reasons.values()):
        names = ", ".join(cause_name(cause) for cause in reasons if reasons[cause] == why)
        paragraphs.append(f"Not tested, and so neither found nor ruled out: {names}. {why}")
    paragraphs += [
        f"Averaged weights gained {_show(averaging)} over plain ones, across all forks. "
        + "Each remedy was tested on its own. " * (len(_named(record)) > 1)
        + describe_intervals(record),
        f"The search cost {frames['search']:,} frames: {count(replicates, 'run')} of "
        f"{frames['fork']:,} each. The best agent's gain counts only its own run's frames. It was "
        f"scored on {count(len(record['best']['episodes']), 'fresh episode')}, but as the best of "
        "many it may owe part of its gain to luck in training, which a new run would not repeat.",
        f"This is a statement about one parent, after {frames['parent']:,} frames of "
        f"{record['game']}. For one about the algorithm, sweep over seeds and games with "
        "Sweep.command = 'diagnose'.",
    ]
    return paragraphs
