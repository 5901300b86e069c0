"""The part of a report that is about interference."""

from collections.abc import Iterator

import numpy as np

from dopamine_memento.reports import figures, findings, measurements, narrative
from dopamine_memento.reports.cells import table_of
from dopamine_memento.reports.figures import matrices
from dopamine_memento.reports.figures.probes import MAX_GAMES
from dopamine_memento.reports.figures.style import BANDS
from dopamine_memento.reports.items import Item, Plot, Section, Table, Text
from dopamine_memento.reports.played_scores import other_contexts
from dopamine_memento.reports.statistics import Estimate
from dopamine_memento.reports.study import Study

_MAX_TRACE_FIGURES = 4
_RED = "Red is a rise in loss, blue is a fall"
# By the key of a measurement: a title and a caption.
_MATRICES = {
    "relative_change": ("Change in loss (Figure 7)", f"On held-out episodes. {_RED}"),
    "score_change": (
        "Change in score",
        "The points won from the start of each context. Red is worse play, blue is better",
    ),
    "relative_to_control": ("The change in loss, less its control", f"That trains on all. {_RED}"),
    "gradient_cosines": (
        "Cosines between the contexts' gradients",
        "Before any training. Red gradients are opposed, blue ones agree",
    ),
}


def interference_section(study: Study) -> Section:
    if not any(
        run.interference or run.last_probe or run.earlier_interference for run in study.runs
    ):
        note = "Interference has not been measured: run `interference`, or train with probes.gin."
        return Section("Interference", [] if study.diagnoses else [Text("", [note])], [])
    loss, score, *others = (_matrix(study, "command", key) for key in _MATRICES)
    last = _matrix(study, "probe", "relative_change")._replace(
        name="probe_matrix", title="Change in loss at the last probe"
    )
    caption = BANDS
    if len(study.games) > MAX_GAMES:
        caption = "Lines are medians over games, with the seeds of each averaged."
    caption += " The change in loss covers the contexts that the agent has reached by then."
    probes = Plot.of("probes", "Probes through training", caption, figures.probe_curves, study)
    folded: list[Item] = [Text("In full", [*narrative.describe_interference(study)]), last]
    folded += [*others, *_of_single_runs(study), _by_run(study)]
    return Section("Interference", [_by_variant(study), loss, score, probes], folded)


def _matrix(study: Study, kind: str, key: str) -> Plot:
    title, caption = _MATRICES[key]
    panels, note = matrices.by_variant(study, kind, key)
    return Plot.of(key, title, f"{caption}, and grey is a gap.{note}", matrices.draw, panels, key)


def _of_single_runs(study: Study) -> Iterator[Item]:
    own = [run for run in study.runs if run not in study.forked_from and not run.fork]
    repeated = [run for run in own if len(run.probed_iterations or run.earlier_interference) > 1]
    for number, run in enumerate(study.examples(repeated, 1)[0], 1):
        title, draw = f"The matrix of {run.name} through training", figures.matrix_history
        yield Plot.of(f"matrix_history_{number}", title, f"{_RED}.", draw, run)
    runs, note = study.examples([run for run in study.runs if run.interference], _MAX_TRACE_FIGURES)
    for number, run in enumerate(runs, 1):
        caption = "Each context's held-out loss while one of them is trained on." + note
        title = f"Loss traces of {run.name} (Figure 6)"
        yield Plot.of(f"traces_{number}", title, caption, figures.interference_traces, run)


def _by_variant(study: Study) -> Table:
    def row(found: measurements.Contrast) -> dict[str, object]:
        comparison, games = found.comparison, findings.count(found.games_left_out, "game")
        note = f"Leaves out {games}, whose runs were not measured alike or share no entry"
        cells: dict[str, object] = {"Comparison": comparison.title}
        cells |= {"When": measurements.MEASURED[found.kind]}
        cells |= {"Games": len(comparison.games)} if len(study.games) > 1 else {}
        if comparison.games:
            for name, column in (("Change", "score"), ("Baseline's change", "baseline")):
                factor = float(np.median(comparison.by_game()[column]))
                cells[name] = Estimate(100 * (factor - 1)).show(True, "%")
            cells["Loss over baseline's"] = comparison.median().show(True, "%")
        return cells | {"Note": note * bool(found.games_left_out)}

    return Table(
        "interference_by_variant",
        "Variants",
        "The change in the other contexts' loss after training on one. The last figure compares "
        "the factors by which that loss grew, as scores are compared. Each 95% interval stands "
        "alone, and needs three seeds or six games. To measure all runs alike, run `interference` "
        "on their sweep.",
        table_of(map(row, measurements.contrasts(study))),
    )


def _by_run(study: Study) -> Table:
    regions = {"Own": "diagonal", "Lower": "backward", "Higher": "forward"}
    return Table(
        "interference",
        "Changes by run",
        "Mean change in held-out loss after training on one context: of its own, of lower ones "
        "(backward transfer) and of higher ones (forward). Their ranges are over repeats. The "
        "change in the points won from the other contexts has a 95% interval over episodes.",
        table_of(
            {"Run": run.name + when, "Contexts": len(m["contexts"])}
            | {"By": m.get("context_function", "score").replace("_", " ")}
            | {"Merged": "yes" if m.get("merged") else "no"}
            | {"Others' loss": findings.interference_verdict(m)}
            | {name: findings.show_transfer(m, region) for name, region in regions.items()}
            | {"Others' score": played.change.show(True) if (played := other_contexts(m)) else ""}
            for run in study.runs
            for when, m in [
                *((f" (iteration {m['iteration']})", m) for m in run.earlier_interference),
                (narrative.staleness(run), run.interference),
            ]
            if m
        ),
    )
