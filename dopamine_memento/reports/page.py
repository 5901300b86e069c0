"""`report`: one page that opens offline, with a file for each of its figures and tables."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path

import jinja2
import pandas as pd

from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError
from dopamine_memento.reports import cells, score_sections
from dopamine_memento.reports.answer import find_answer
from dopamine_memento.reports.comparisons import compare
from dopamine_memento.reports.figures.style import NothingToDrawError
from dopamine_memento.reports.findings import LIMIT_OF_THE_GAINS
from dopamine_memento.reports.interference_section import interference_section
from dopamine_memento.reports.items import Item, Plot, Table, Text
from dopamine_memento.reports.normalised import GameGroups, check_groups
from dopamine_memento.reports.published import load_published
from dopamine_memento.reports.study import Study
from dopamine_memento.store import storage
from dopamine_memento.store.run_directory import check_unclaimed, check_writable

PAGE = "report.html"
_FILES = "report_files"
_SIGNATURE = '<meta name="generator" content="dopamine_memento">'
_MARK = ".dopamine_memento"  # It claims the folder before there is a page.
_PIXELS_AN_INCH = 100
_SMALL_SQUARE_INCHES = 60  # Smaller figures get twice the pixels, for sharp screens.
_USERS_TEXT = ["run", "Run", "game", "Game", "Diagnosis", "fork", "Fork", "cause"]
_USERS_TEXT += ["compared_with", "Over", "label", "panel", "alone"]


def write_report(
    base_dir: str | Path,
    baseline: str | Path | None = None,
    game_groups: GameGroups = (),
    published: str | Path | None = None,
) -> Path:
    """Reports on the run, experiment, diagnosis or folder of them in `base_dir`. Returns the page.

    `baseline` is a run of the variant that the others are compared with. By default that is the
    parent of the Memento runs, a sweep's first finished run, or the most central variant.
    `game_groups`, pairs of a weight and games, add a weighted mean to the normalised scores.
    `published` is a file or folder of Dopamine's curves, which are drawn beside the runs' own.
    """
    study = Study(base_dir, baseline)
    check_groups(game_groups, study.games)
    if published is not None and not study.atari_games:
        raise UserError("Dopamine's published curves are of Atari games, and no run here is.")
    curves = None if published is None else load_published(published, study.atari_games)
    check_writable(study.path, "Report on a folder of your own that holds a link to it.")
    page, folder = study.path / PAGE, study.path / _FILES
    _clear_earlier_report(page, folder)
    comparisons = compare(study)
    answer = find_answer(study, comparisons)
    top = answer.plot or next(score_sections.curves(study, curves))
    sections = [
        score_sections.diagnosis_section(study),
        score_sections.score_section(study, comparisons, game_groups, curves),
        interference_section(study),
        score_sections.runs_section(study),
    ]

    def below_the_top(items: Iterable[Item]) -> list[State]:
        return _save((item for item in items if item[:2] != top[:2]), folder)

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    html = templates.get_template("page.html").render(
        name=study.name,
        folder=_FILES,
        sentences=answer.sentences,
        top=_save([top], folder),
        caveat=LIMIT_OF_THE_GAINS * any(run.memento for run in study.runs),
        sections=[
            {"title": title, "shown": below_the_top(shown), "folded": below_the_top(folded)}
            for title, shown, folded in sections
        ],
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


def _save(items: Iterable[Item], folder: Path) -> list[State]:
    """Writes their files, and returns what the page needs of those that have something to show."""
    saved: list[State | None] = []
    for item in items:
        match item:
            case Text():
                saved.append(item._asdict() if item.paragraphs or item.code else None)
            case Table():
                saved.append(_save_table(item, folder))
            case Plot():
                saved.append(_save_plot(item, folder))
    return [*filter(None, saved)]


def _save_table(table: Table, folder: Path) -> State | None:
    rows = table.rows.loc[:, (table.rows != "").any()]
    if rows.empty:
        return None
    _save_csv(cells.as_numbers(table.rows), folder / f"{table.name}.csv")
    storage.write_text(folder / f"{table.name}.tex", cells.as_latex(rows))
    return table._asdict() | {"rows": rows, "files": {"csv": "CSV", "tex": "LaTeX"}}


def _save_plot(plot: Plot, folder: Path) -> State | None:
    try:
        chart = plot.draw()
    except NothingToDrawError:
        return None
    # Laying out is most of the work, and once is enough for both formats.
    if engine := chart.get_layout_engine():
        engine.execute(chart)
    chart.set_layout_engine(None)
    stem, inches = folder / plot.name, chart.get_figwidth()
    is_small = inches * chart.get_figheight() < _SMALL_SQUARE_INCHES
    chart.savefig(stem.with_suffix(".png"), dpi=_PIXELS_AN_INCH * (2 if is_small else 1))
    chart.savefig(stem.with_suffix(".pdf"), metadata={"CreationDate": None})
    _save_csv(chart.numbers, stem.with_suffix(".csv"))
    return plot._asdict() | {
        "image": base64.b64encode(stem.with_suffix(".png").read_bytes()).decode(),
        "width": round(inches * _PIXELS_AN_INCH),
        "files": {"png": "PNG", "pdf": "PDF", "csv": "CSV"},
    }
