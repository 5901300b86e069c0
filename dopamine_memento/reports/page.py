"""`report`: one page that opens offline, with each figure also as PNG, PDF and CSV."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path

import jinja2
import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.reports import contents, diagnosis_findings
from dopamine_memento.reports.comparisons import compare
from dopamine_memento.reports.figures.style import NothingToDrawError
from dopamine_memento.reports.normalised import GameGroups, check_groups
from dopamine_memento.reports.study import Study
from dopamine_memento.store import storage
from dopamine_memento.store.run_directory import check_unclaimed, check_writable

PAGE = "report.html"
_FILES = "report_files"
_SIGNATURE = '<meta name="generator" content="dopamine_memento">'
_MARK = ".dopamine_memento"  # It claims the folder before there is a page.
_DPI = 110
_USERS_TEXT = ["run", "Run", "game", "Game", "Diagnosis", "fork", "Fork", "cause"]
_USERS_TEXT += ["compared_with", "Over"]


def write_report(
    base_dir: str | Path, baseline: str | Path | None = None, game_groups: GameGroups = ()
) -> Path:
    """Reports on the run, experiment, diagnosis or folder of them in `base_dir`. Returns the page.

    `baseline` is a run of the variant that the others are compared with. By default that is the
    parent of the Memento runs, a sweep's first finished run, or the most central variant.
    `game_groups`, pairs of a weight and games, add a weighted mean to the normalised scores.
    """
    study = Study(base_dir, baseline)
    check_groups(game_groups, study.games)
    check_writable(study.path, "Report on a folder of your own that holds a link to it.")
    page, folder = study.path / PAGE, study.path / _FILES
    _clear_earlier_report(page, folder)
    comparisons, record = compare(study), contents.lone_diagnosis(study)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    html = templates.get_template("page.html").render(
        name=study.name,
        folder=_FILES,
        opening=contents.opening(study, comparisons),
        answer_plots=_save_plots(contents.answer_plots(study), folder),
        gin=diagnosis_findings.gin_text(record) if record else "",
        details=diagnosis_findings.details(record) if record else [],
        summary_tables=_save_tables(
            contents.summary_tables(study, comparisons, game_groups), folder
        ),
        plots=_save_plots(contents.plots(study, comparisons), folder),
        detail_tables=_save_tables(contents.detail_tables(study), folder),
    )
    storage.write_text(page, html)
    return page


def _clear_earlier_report(page: Path, folder: Path) -> None:
    """Removes the files of our last report, so that no stale figure stands beside the new ones."""
    earlier = page.read_text("utf-8", errors="replace") if page.is_file() else ""
    if _SIGNATURE not in earlier:
        check_unclaimed(page.parent, [page] if (folder / _MARK).exists() else [page, folder])
    for name in re.findall(rf'href="{_FILES}/(\w+\.\w+)"', earlier):
        (folder / name).unlink(missing_ok=True)
    folder.mkdir(exist_ok=True)
    (folder / _MARK).touch()


def _save_csv(table: pd.DataFrame, path: Path) -> None:
    # A spreadsheet would run a name such as "=1+1" as a formula.
    names = table.columns.intersection(_USERS_TEXT)
    guarded = {name: table[name].str.replace(r"^(?=[=+\-@])", "'", regex=True) for name in names}
    table.assign(**guarded).to_csv(path, index=False)


def _save_tables(tables: Iterable[contents.Table], folder: Path) -> list[contents.Table]:
    filled = [table for table in tables if not table.rows.empty]
    for table in filled:
        _save_csv(table.rows, folder / f"{table.name}.csv")
    return filled


def _save_plots(plots: Iterable[contents.Plot], folder: Path) -> list[State]:
    return [saved for plot in plots if (saved := _save_plot(plot, folder))]


def _save_plot(plot: contents.Plot, folder: Path) -> State | None:
    try:
        chart = plot.draw()
    except NothingToDrawError:
        return None
    # Laying out is most of the work, and once is enough for both formats.
    if engine := chart.get_layout_engine():
        engine.execute(chart)
    chart.set_layout_engine(None)
    stem = folder / plot.name
    chart.savefig(stem.with_suffix(".png"), dpi=_DPI)
    chart.savefig(stem.with_suffix(".pdf"), metadata={"CreationDate": None})
    _save_csv(chart.numbers, stem.with_suffix(".csv"))
    image = base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()
    return plot._asdict() | {"image": image}
