"""A report's first sentences, its figures and its files say what the runs hold."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import dopamine_memento as dm
from dopamine_memento.reports import cells, figures, measurements
from dopamine_memento.reports.answer import find_answer
from dopamine_memento.reports.catching_up import catch_ups
from dopamine_memento.reports.comparisons import compare
from dopamine_memento.reports.statistics import Estimate
from dopamine_memento.reports.study import Study
from dopamine_memento.store import storage
from tests import false_claims
from tests.test_claims import MOST_MISSES, TRIALS
from tests.test_reports import Page, fake_run


def add_probes(path, matrices):
    rows = [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]
    for row, matrix in zip(rows, matrices, strict=True):
        contexts = [f"c{k}" for k in range(len(matrix))]
        row["probe_matrices"] = {"contexts": contexts, "relative_change": matrix}
        row["probe_churn"] = 0.1 * row["iteration"]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def answer(path):
    study = Study(path)
    return list(find_answer(study, compare(study)).sentences)


@pytest.fixture
def sweep(tmp_path):
    """By width: the score, and the rise in the other context's loss. Only one reaches a third."""
    for width, (score, rise) in {1: (100, 1.0), 2: (150, 0.0), 3: (101, 1.0)}.items():
        for seed, noise in enumerate((-0.01, 0, 0.01)):
            path, other = tmp_path / f"w{width}s{seed}", rise + noise
            returns = [score / 2 + seed, score + 100 * noise]
            fake_run(path, "Breakout", returns, seed, settings=f"create_torso.width = {width}")
            far = 50.0 if width == 2 else None
            add_probes(path, [[[-0.5, other, far], [other, -0.5, far], [far] * 3]] * 2)
    return tmp_path


def test_a_sweep_compares_variants_in_score_and_on_the_contexts_that_all_reached(sweep):
    assert answer(sweep) == [
        "On Breakout, Rainbow (width=2) scored clearly more (+50%) than Rainbow (width=1); "
        "Rainbow (width=3) showed no clear difference.",
        "Training on one part of the game alone raised the loss on the other parts in 7 of 9 runs; "
        "it ended clearly lower (-50%) in Rainbow (width=2) than in Rainbow (width=1); "
        "Rainbow (width=3) showed no clear difference.",
    ]
    page = Page(dm.write_report(sweep))
    assert page.text.index("On Breakout") < page.text.index("Improvement")
    # Nothing of one game is called a median or drawn as a bar.
    assert "Median" not in page.text and not list(sweep.glob("report_files/improvement_*"))
    table = pd.read_csv(sweep / "report_files/improvement.csv")
    assert table["Improvement"].tolist() == pytest.approx([50, 1])
    assert table["Improvement low"][0] < 50 < table["Improvement high"][0]
    assert r"+50.00\% {[}+" in (sweep / "report_files/improvement.tex").read_text()
    drawn = pd.read_csv(sweep / "report_files/probe_matrix.csv").query("trained == 'c0'")
    assert drawn.query("measured == 'c1'")["relative_change"].tolist() == pytest.approx([1, 0, 1])
    pdf = (sweep / "report_files/answer.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_variants_that_were_probed_in_different_ways_are_not_compared(sweep):
    for config in sweep.glob("w2*/operative_config.gin"):
        config.write_text(config.read_text() + "Probes.num_updates = 7\n")
    assert "in 6 of 6 comparable runs" in answer(sweep)[1]
    found = {c.comparison.label: c for c in measurements.contrasts(Study(sweep))}
    assert sorted((c.games_left_out, len(c.comparison.games)) for c in found.values()) == [
        (0, 1),
        (1, 0),
    ]


def test_probes_of_other_moments_or_contexts_give_no_claim(sweep):
    for path in sweep.glob("w2*/metrics.jsonl"):
        first, last = map(json.loads, path.read_text().splitlines())
        del last["probe_matrices"]
        path.write_text(f"{json.dumps(first)}\n{json.dumps(last)}\n")
    for path in sweep.glob("w3*/metrics.jsonl"):
        path.write_text(path.read_text().replace("c2", "c2 to c9"))
    assert "cannot be compared" in answer(sweep)[1]


def test_probing_makes_no_other_variant(tmp_path):
    fake_run(tmp_path / "plain", "Pong", [1, 2])
    fake_run(tmp_path / "probed", "Pong", [1, 4], 1, settings="Probes.edges = [10, 20]")
    assert answer(tmp_path)[0].startswith("Rainbow ended at a training score of 3.00 on Pong")


def test_the_answer_says_what_its_verdict_rests_on(tmp_path):
    """Six games are too few for a sign test of three comparisons, so the seeds must serve."""
    for width, game, seed in np.ndindex(4, 6, 3):
        if (width < 2) or (width == 2 and not game) or (width == 3 and not seed):
            returns, settings = [100 * (1 + width) + seed], f"create_torso.width = {width}"
            path = tmp_path / f"{width}{game}{seed}"
            fake_run(path, f"Game{game}", returns, seed, settings=settings)
    (text,) = answer(tmp_path)
    assert "(width=2) scored clearly more (+198% on 1 game) than Rainbow (width=0)" in text
    assert "(width=1) scored clearly more (+99%) than Rainbow (width=0)" in text
    assert "(width=3) had too few runs to judge by" in text


def test_a_gain_over_the_parent_is_said_to_include_the_start_score(tmp_path):
    fake_run(tmp_path / "parent", "Pong", [10])
    fake_run(tmp_path / "memento", "Pong", [20], parent_score=10)
    assert "includes the score that it started with" in answer(tmp_path)[0]


def test_curves_are_means_in_bands_of_a_standard_error(sweep):
    fake_run(sweep / "begun", "Breakout", [999], 7, planned=2, settings="create_torso.width = 1")
    chart = figures.learning_curves(Study(sweep))
    rows = chart.numbers.query("run == 'w1s0'")
    assert rows["mean"].tolist() == [51, 100] and rows["seeds"].tolist() == [3, 3]
    assert rows["standard_error"].tolist() == pytest.approx([3**-0.5] * 2)
    heights = chart.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((51 - 3**-0.5, 100 + 3**-0.5))
    churn = figures.probe_curves(Study(sweep)).numbers.query("probe == 'churn'")
    assert churn["mean"].tolist() == pytest.approx([0, 0.1] * 3)


def measured_run(path, change, **more):
    fake_run(path, "Pong", [1, 2], settings=f"create_torso.width = {abs(change)}")
    matrix = {"contexts": ["0", "1"], "relative_change": [[-0.1, change], [change, -0.1]]}
    storage.write_json(path / "interference.json", matrix | more)


def test_every_variant_has_a_panel_and_all_share_one_colour_scale(tmp_path):
    for number in range(1, 15):
        measured_run(tmp_path / str(number), number / 20)
    study = Study(tmp_path)
    runs, _ = study.examples(study.runs)
    images = [image for axes in figures.interference_matrices(runs).axes for image in axes.images]
    assert len(images) == 14 and {(i.norm.vmin, i.norm.vmax) for i in images} == {(-70, 70)}


@pytest.mark.parametrize(
    ("after", "control", "words"),
    [
        (-3, 0, "made the agent play the other parts worse (2.00 points against 5.00 before)."),
        (-3, -3, "worse (2.00 points against 5.00 before), but not clearly worse than"),
        (0, 0, "made no clear change to how the agent plays the other parts"),
    ],
)
def test_a_claim_about_play_needs_the_scores_and_heeds_the_control(after, control, words, tmp_path):
    before, noise = np.full((2, 20), 5.0), np.tile([1, -1], 10)
    scores = {"before": before, "after": [before + after + noise] * 2, "control": before + control}
    scores = {name: np.array(returns).tolist() for name, returns in scores.items()}
    measured_run(tmp_path / "run", 0.5, scores=scores | {"play_steps": 9})
    assert words in answer(tmp_path)[1]


@pytest.mark.parametrize("shape", ["normal", "skewed", "rare"])
def test_the_answer_rarely_claims_what_is_not_there(shape):
    assert false_claims.headline(shape, 6, 3, TRIALS) < MOST_MISSES
    assert false_claims.played_scores(shape, 3, TRIALS) < MOST_MISSES


@pytest.mark.parametrize(
    ("curve", "longer", "frames", "words"),
    [
        ([13, 11, 12, 15], 12, 3000, "reached and kept that gain after 3,000 frames"),
        ([13, 13, 13, 11], 12, None, "ended below that"),
        ([13, 13, 13, 13], 9, 1000, "had no gain to match"),
    ],
)
def test_the_frames_that_memento_needs_to_match_a_longer_run(
    curve, longer, frames, words, tmp_path
):
    length = "Runner.num_iterations = {}".format
    fake_run(tmp_path / "parent", "Pong", [10] * 4, settings=length(4), id="Pong0")
    fake_run(tmp_path / "longer", "Pong", [10] * 7 + [longer], settings=length(8))
    fake_run(tmp_path / "memento", "Pong", curve, parent_score=10, settings=length(4))
    study = Study(tmp_path)
    (found,) = catch_ups(study, compare(study))
    assert (found.gain, found.longer_frames, found.frames) == (10 * (longer - 10), 4000, frames)
    assert words in found.describe()


def test_published_curves_stop_where_the_users_do(sweep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    rows = [{"Iteration": i, "Value": i + run, "Agent": "DQN"} for run in (1, 3) for i in range(3)]
    (folder / "BREAKOUT.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    (folder / "breakout.vg.json").write_text("{}")
    published = dm.load_published(folder)
    assert published["frames"].tolist() == [1e6, 2e6, 3e6] * 2
    drawn = figures.learning_curves(Study(sweep), published=published).numbers
    theirs = drawn.query("variant == 'Dopamine: DQN'")[["frames", "mean", "standard_error"]]
    assert theirs.to_numpy().tolist() == [[1e6, 2, 1]] * 2
    (folder / "BREAKOUT.json").write_text("[1]")
    with pytest.raises(dm.UserError, match="is no list of an Iteration"):
        dm.write_report(sweep, published=folder)
    with pytest.raises(dm.UserError, match=r"would be pong\.json"):
        dm.load_published(folder, ["Pong"])
    assert not (sweep / "report.html").exists()
    fake_run(folder / "run", "breakout", [1], suite="minatar")
    with pytest.raises(dm.UserError, match="are of Atari games"):
        dm.write_report(folder, published=folder)


def test_a_users_text_stays_text_in_latex():
    table = cells.table_of([{"Run_1": r"[a]&\input{b}%", "Gain": Estimate(-1, -2, np.inf).show()}])
    row = r"{[}a]\&\textbackslash{}input\{b\}\% & $-$1.00 {[}$-$2.00, $\infty$] \\"
    assert re.split(r"\\midrule\n|\n\\bottomrule", cells.as_latex(table))[1] == row
    assert cells.as_numbers(table).iloc[0, 1:].tolist() == [-1, -2, np.inf]
