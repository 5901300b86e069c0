"""Many diagnoses, as a sweep makes them: how often each cause was named, and best's gains."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.reports import diagnosis_findings, statistics
from dopamine_memento.reports.cells import Shown, table_of
from dopamine_memento.reports.comparisons import Comparison, by_game
from dopamine_memento.reports.diagnosis_findings import cause_name
from dopamine_memento.reports.findings import count, format_share
from dopamine_memento.reports.results import Diagnosed
from dopamine_memento.reports.study import Study
from dopamine_memento.reports.verdict import CAUSES, CONTROL


@dataclasses.dataclass
class Group:
    """The records of one variant's parents, diagnosed in one way. No two share a parent."""

    label: str
    records: list[State]

    @property
    def games(self) -> list[str]:
        return sorted({record["game"] for record in self.records})

    def on(self, game: str) -> "Group":
        return Group(self.label, [record for record in self.records if record["game"] == game])

    @property
    def tested(self) -> collections.Counter[str]:
        causes = (dict.fromkeys(f["cause"] for f in r["forks"].values()) for r in self.records)
        return collections.Counter(cause for each in causes for cause in each)

    @property
    def named(self) -> collections.Counter[str]:
        return collections.Counter(cause for record in self.records for cause in record["causes"])

    @property
    def unanswered(self) -> int:
        return sum(not record["causes"] for record in self.records)

    @property
    def best(self) -> Comparison:
        scores, baselines = (
            by_game((record["game"], record["best"][key]) for record in self.records)
            for key in ("mean", "baseline")
        )
        title = f"The best agents of {self.label} over {CONTROL}, at equal frames"
        return Comparison(title, scores, baselines, paired=True)

    def describe(self) -> str:
        total, tested = len(self.records), self.tested
        parts = [
            f"{cause_name(cause)} was named in {times}"
            + (f" of the {tested[cause]} that tested it" if tested[cause] < total else "")
            for cause, times in self.named.most_common()
        ]
        parts += [f"{self.unanswered} gave no clear answer"] * bool(self.unanswered)
        never = [cause_name(cause) for cause in CAUSES.values() if not tested[cause]]
        return (
            f"Of {count(total, 'parent')} of {self.label} on {count(len(self.games), 'game')}, "
            f"{'; '.join(parts)}." + (f" Not tested: {', '.join(never)}." if never else "")
        )


def _method(record: State) -> dict[str, str]:
    """What makes a cause more or less likely to be named, apart from the parent."""
    forks, frames = record["forks"], record["frames"]
    own = {name: " ".join(fork["gin"]) for name, fork in forks.items() if name not in CAUSES}
    # A split's hand-over differs from parent to parent, and the length from game to game.
    lines = (
        line.partition(" = ") for name in CAUSES for line in forks.get(name, {}).get("gin", ())
    )
    derived = ("Remedies.handover", "Runner.num_iterations")
    tuning = {key: value for key, _, value in lines if value != "True" and key not in derived}
    return (
        tuning
        | {
            "num_episodes": str(len(forks[CONTROL]["replicates"][0]["plain"])),
            "fork_share": f"{frames['fork'] / max(1, frames['parent']):.2g}",
            "replicates": str(len(forks[CONTROL]["replicates"])),
            "min_gain": f"{record['min_gain']:g}",
        }
        | {f"fork {name}": lines for name, lines in own.items()}
    )


def _share_a_parent(one: Diagnosed, other: Diagnosed) -> bool:
    def ancestors(diagnosis: Diagnosed) -> set[str]:
        assert diagnosis.record is not None
        fork = diagnosis.parent and diagnosis.parent.fork
        return {diagnosis.record["parent"]["id"], *([fork["parent_id"]] if fork else [])}

    if ancestors(one) & ancestors(other):
        return True
    return bool(one.parent and other.parent and one.parent.repeats(other.parent))


def groups(study: Study) -> list[Group]:
    """A second diagnosis of a parent is no further seed, so only the first counts."""
    finished = [(d, d.record, _method(d.record)) for d in study.diagnoses if d.record]
    members: dict[str, list[Diagnosed]] = collections.defaultdict(list)
    for diagnosis, record, method in finished:
        label = study.variant_of[diagnosis.parent].label if diagnosis.parent else record["agent"]
        varied = [
            f"{key}={value}"
            for key, value in method.items()
            if any(other.get(key) != value for *_, other in finished)
        ]
        peers = members[label + (f" ({', '.join(varied)})" if varied else "")]
        if not any(_share_a_parent(diagnosis, peer) for peer in peers):
            peers.append(diagnosis)
    return [Group(label, [d.record for d in ds if d.record]) for label, ds in members.items()]


def describe(study: Study, found: Sequence[Group]) -> Iterator[str]:
    for group in found:
        yield group.describe()
        yield group.best.describe()
    finished = sum(diagnosis.record is not None for diagnosis in study.diagnoses)
    if unfinished := len(study.diagnoses) - finished:
        yield f"Unfinished, and so without a verdict: {unfinished} of the diagnoses."
    if repeats := finished - sum(len(group.records) for group in found):
        yield f"Left out, as another has the same parent: {repeats} of the diagnoses."
    if found:
        yield (
            "A cause that was not named may still be there, and each diagnosis may name a false "
            f"one up to {format_share(1 - statistics.CONFIDENCE)} of the time."
        )


def causes_table(found: Sequence[Group]) -> pd.DataFrame:
    """A row for each game, and one for all of them."""
    causes = dict.fromkeys([*CAUSES.values(), *(c for group in found for c in group.tested)])

    def row(game: str, group: Group) -> State:
        named, tested = group.named, group.tested
        times = {c: _out_of(named[c], tested[c]) if tested[c] else "not tested" for c in causes}
        return (
            {"Variant": group.label, "Game": game}
            | {"Best's gain": group.best.median().show(signed=True, unit="%")}
            | {_capitalised(cause_name(cause)): cell for cause, cell in times.items()}
            | {"No answer": _out_of(group.unanswered, len(group.records))}
        )

    rows = []
    for group in found:
        rows += [row(game, group.on(game)) for game in group.games]
        rows += [row("All games", group)] * (len(group.games) > 1)
    return table_of(rows)


def _out_of(number: int, total: int) -> Shown:
    return Shown(f"{number} of {total}", number, of=total)


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def diagnoses_table(study: Study) -> pd.DataFrame:
    def cells(record: State) -> State:
        best = record["best"]
        return {
            "Game": record["game"],
            "Causes": ", ".join(map(cause_name, record["causes"])) or "no clear answer",
            "Fork": best["fork"] + ", averaged" * (best["weights"] == "averaged"),
            "Best's gain": diagnosis_findings.estimate(best).show(signed=True),
            "Percent": diagnosis_findings.show_percent(best),
            "Search frames": Shown(f"{record['frames']['search']:,}", record["frames"]["search"]),
        }

    rows = [
        {"Diagnosis": d.name}
        | (cells(d.record) if d.record else {"Game": d.parent and d.parent.game})
        | ({} if d.record else {"Causes": "unfinished"})
        for d in study.diagnoses
    ]
    return table_of(rows)
