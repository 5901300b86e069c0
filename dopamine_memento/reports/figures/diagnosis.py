"""A diagnosis's answer as one figure."""

from collections.abc import Sequence

import numpy as np
from matplotlib.lines import Line2D

from dopamine_memento.interfaces import State
from dopamine_memento.reports import diagnosis_findings as findings
from dopamine_memento.reports.diagnosis_summary import Group
from dopamine_memento.reports.figures import style
from dopamine_memento.reports.figures.intervals import Panel, Point, estimates
from dopamine_memento.reports.findings import format_share
from dopamine_memento.reports.statistics import Estimate

_NAMED, _NOT_NAMED, _NO_TEST = style.colour(4), "#666666", style.colour(0)


def fork_gains(record: State) -> style.Chart:
    """Each fork's gain with its interval and its replicates, from a `DiagnosisResult`'s record."""
    table, forks = findings.gains(record), list(record["forks"].values())
    chart, (axes,) = style.panels(table, 1, 1, 5.4, 1.2 + 0.4 * len(table))
    labels, percents = [], []
    sources = [*forks, record["averaging"], record["best"]]
    for y, (row, gain) in enumerate(zip(table.to_dict("records"), sources, strict=True)):
        is_fork = y < len(forks)
        colour = _NO_TEST if not is_fork else _NAMED if row["verdict"] == "named" else _NOT_NAMED
        axes.plot([row["gain_low"], row["gain_high"]], [y, y], color=colour, linewidth=2)
        axes.plot(row["gain"], y, "o", color=colour, markersize=7)
        if is_fork:
            own = np.array(gain["returns"]) - gain["baseline"]
            axes.plot(own, np.full(len(own), y + 0.24), "|", color=colour, markersize=5)
        labels.append(style.plain(f"{row['fork']}\nover {row['compared_with']}", 30))
        cause = findings.cause_name(row["cause"]) if is_fork else ""
        text = style.plain(f"{findings.show_percent(gain)}\n{cause}".strip(), 30)
        percents.append((text, colour))
    axes.axvline(0, color="black", linewidth=0.8, zorder=0)
    axes.axhline(len(forks) - 0.5, color="#cccccc", linewidth=0.8)
    axes.set_yticks(range(len(table)), labels, fontsize="small")
    axes.set(ylim=(len(table) - 0.5, -0.5), xlabel="Gain in mean return over whole games")
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    for y, (text, colour) in enumerate(percents):
        place = axes.get_yaxis_transform()
        axes.text(1.02, y, text, transform=place, va="center", color=colour, fontsize="small")
    found = ", ".join(map(findings.cause_name, record["causes"])) or "no clear answer"
    axes.set_title(style.plain(f"{record['game']}: {found}"), fontsize="medium")
    level = format_share(record["confidence"])
    entries = {
        f"A cause ({level} interval)": Line2D([], [], color=_NAMED, marker="o"),
        f"Not found ({level})": Line2D([], [], color=_NOT_NAMED, marker="o"),
        "Other gains (95%)": Line2D([], [], color=_NO_TEST, marker="o"),
        "A replicate": Line2D([], [], color=_NOT_NAMED, marker="|", linestyle=""),
    }
    chart.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=2,
        frameon=False,
        fontsize="small",
    )
    return chart


def named_causes(groups: Sequence[Group]) -> style.Chart:
    """For each variant, how often each cause was named where it was tested."""

    def panel(group: Group) -> Panel:
        shares = {cause: 100 * group.named[cause] / times for cause, times in group.tested.items()}
        points = [Point(findings.cause_name(c), Estimate(share)) for c, share in shares.items()]
        return Panel(f"Diagnoses of {group.label} (%)", points, marks_zero=True)

    return estimates([*map(panel, groups)])
