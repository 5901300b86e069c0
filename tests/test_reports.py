import html.parser
import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest

from dopamine_memento import UserError, run_experiment, write_report
from dopamine_memento.reports import figures, normalised
from dopamine_memento.reports.comparisons import Comparison, compare
from dopamine_memento.reports.study import Study
from tests.helpers import SMALL_RAINBOW, TINY_ATARI, fingerprint, task_bindings


def fake_run(path, game, returns, seed=0, parent_score=None, planned=None, settings="", **more):
    """The logs of a run that never took place, with known answers."""
    path.mkdir(parents=True)
    memento = parent_score is not None and {
        "stage": 1,
        "weights": "parent",
        "num_start_states": 0,
        "start_score": 0,
        "starts_at_game_start": True,
        "parent_id": f"{game}{seed}",
        "parent_steps": 250 * len(returns),
        "frames_before": 1000 * len(returns),
        "parent_score": parent_score,
    }
    manifest = {
        "format_version": 1,
        "library": "dopamine_memento",
        "id": path.name if memento or settings else f"{game}{seed}",
        "suite": "atari",
        "game": game,
        "agent": "jax_rainbow",
        "seed": seed,
        "finished": not planned,
        "num_iterations": planned or len(returns),
        "memento": memento or None,
    }
    (path / "manifest.json").write_text(json.dumps(manifest | more))
    (path / "operative_config.gin").write_text(f"Runner.seed = {seed}\n{settings}\n")
    rows = [
        {"iteration": i, "agent_steps": 250 * (i + 1), "frames": 1000 * (i + 1)}
        | {"train_average_return": value, "train_max_return": value and value + 1}
        for i, value in enumerate(returns)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def suite(tmp_path):
    scores = {"Pong": (-20, -10), "Breakout": (10, 8), "Venture": (0, 5), "Pitfall": (0, 0)}
    for game, (parent, memento) in scores.items():
        for seed in range(2):
            fake_run(tmp_path / f"{game}{seed}", game, [None, parent, None, parent], seed)
            fake_run(tmp_path / f"{game}{seed}m", game, [memento] * 4, seed, parent)
    fake_run(tmp_path / "<b>x</b>$^{$", "Pong", [999], seed=2, parent_score=-20, planned=4)
    fake_run(tmp_path / "=empty", "Pong", [], seed=3, planned=4)
    return tmp_path


def test_improvement_over_negative_and_zero_baselines_without_unfinished_runs(suite):
    (comparison,) = compare(Study(suite))
    table = comparison.by_game().set_index("game")["improvement_percent"]
    assert table.to_dict() == {"Breakout": -20, "Pitfall": 0, "Pong": 50, "Venture": math.inf}
    assert comparison.median().show() == comparison.interquartile_mean().show() == "25.00"
    assert comparison.share_improved().value == 50
    (axes,) = figures.improvement_bars(comparison).axes
    assert [text.get_text() for text in axes.texts] == ["-20.00", "+0.00", "+50.00", "+∞"]
    assert figures.improvement_curves([comparison]).numbers["median_percent"].tolist() == [25] * 4


def test_the_page_is_truthful_self_contained_and_keeps_names_as_text(suite):
    page = Page(write_report(suite))
    assert "<b>x</b>$^{$" in page.text and not page.tags & {"b", "script"}
    assert "median +25.00%" in page.text and "better in 2 of 4 games" in page.text
    assert "leave out 2 runs" in page.text and "Interference has not been measured" in page.text
    assert all(link.startswith("data:") or (suite / link).is_file() for link in page.links)
    curves = pd.read_csv(suite / "report_files/mean_score.csv")
    assert curves[curves["run"] == "Pong0"]["train_average_return"].isna().tolist() == [1, 0, 1, 0]
    assert "'=empty" in pd.read_csv(suite / "report_files/runs.csv")["Run"].tolist()


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ("JaxRainbowAgent.update_horizon = 1\nJaxRainbowAgent.replay_scheme = 'uniform'", "C51"),
        ("Runner.reward_transforms = [@CTSBonus]", "Rainbow-CTS"),
        ("JaxRainbowAgent.noise_scale = 0.5", "Rainbow-noisy"),
        ("JaxRainbowAgent.noise_scale = 0.0", "Rainbow"),
    ],
)
def test_a_variant_is_named_for_its_parts(settings, label, tmp_path):
    fake_run(tmp_path / "run", "Pong", [1], settings=settings)
    assert Study(tmp_path).variants[0].label == label


def test_other_tools_files_of_the_same_names_are_no_obstacle(tmp_path):
    for name in ("sweep.json", "manifest.json", "experiment.json"):
        (tmp_path / name).write_text('{"method": "bayes"}')
    fake_run(tmp_path / "runs/a", "Pong", [1, 2])
    assert len(Study(tmp_path).runs) == len(Study(tmp_path / "runs/a").runs) == 1


def test_a_report_replaces_only_its_own_files(tmp_path):
    fake_run(run := tmp_path / "run", "Pong", [1, 2])
    write_report(run)
    before = fingerprint(run)
    write_report(run)
    assert fingerprint(run) == before
    (run / "metrics.jsonl").write_text("")
    (run / "report_files/mine.png").write_text("mine")
    assert "has not finished an iteration" in Page(write_report(run)).text
    left = sorted(path.name for path in run.glob("report_files/[!.]*"))
    assert left == ["mine.png", "runs.csv", "runs.tex"]
    (run / "report.html").write_text("someone else's")
    with pytest.raises(UserError, match=r"already holds report\.html"):
        write_report(run)
    (run / "report.html").unlink()
    write_report(run)
    (tmp_path / "report_files").mkdir()
    with pytest.raises(UserError, match="already holds report_files"):
        write_report(tmp_path)


def test_variants_are_compared_with_the_baseline(tmp_path):
    for name, width, length, score in (("z", 1, 2, 10), ("long", 1, 4, 11), ("wide", 2, 2, 15)):
        settings = f"create_torso.width = {width}\nRunner.num_iterations = {length}"
        fake_run(tmp_path / name, "Breakout", [score] * length, settings=settings)
    medians = {c.title.split(" over ")[0]: c.median().value for c in compare(Study(tmp_path))}
    assert medians == {
        "Rainbow (num_iterations=4)": 10,
        "Rainbow (width=2)": 50,
    }
    study = Study(tmp_path, baseline=tmp_path / "wide")
    assert all(c.median().value < 0 and math.isnan(c.median().low) for c in compare(study))
    human = normalised.aggregate({run: run.score for run in study.baselines[0].runs})[
        "Median"
    ].value
    assert human == pytest.approx((15 - 1.7) / (30.5 - 1.7))


def test_the_interval_of_many_seeds_covers_the_truth():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(100):
        scores, baselines = ({"Pong": list(rng.normal(mean, 5, 20))} for mean in (120, 100))
        median = Comparison("", scores, baselines, paired=False).median()
        covered += median.low < 20 < median.high
    assert 88 <= covered < 100


def test_an_experiment_on_atari_draws_every_figure(tmp_path):
    bindings = [
        *TINY_ATARI,
        "Runner.max_steps_per_episode = 150",
        "Runner.training_steps = 1300",
        "ReplayBuffer.max_capacity = 3000",
        "Experiment.memento_iterations = 1",
        "Experiment.num_episodes = 2",
        "Interference.num_updates = 4",
        "Interference.min_transitions = 20",
        "Interference.min_probes = 5",
        "Interference.num_episodes = 3",
        "Interference.play_steps = 30",
    ]
    run_experiment(tmp_path, SMALL_RAINBOW, bindings)
    page = Page(tmp_path / "report.html")
    for phrase in ("over the continued parent", "Frozen parent", "its own held-out loss"):
        assert phrase in page.text
    names = ["mean_score", "highest_score", "launch_states", "plateaus", "answer", "score_change"]
    names += ["traces_1", "relative_change", "gradient_cosines", "sampling"]
    for name in names:
        assert all(f"report_files/{name}.{kind}" in page.links for kind in ("png", "pdf", "csv"))
    matrix = json.loads((tmp_path / "parent/interference.json").read_text())["relative_change"]
    drawn = pd.read_csv(tmp_path / "report_files/relative_change.csv")["relative_change"]
    np.testing.assert_allclose(drawn, np.array(matrix, float).ravel())
    image = figures.interference_matrices(Study(tmp_path).runs).axes[0].images[0]
    assert image.norm.vmin == -image.norm.vmax
    shares = pd.read_csv(tmp_path / "report_files/sampling.csv")
    np.testing.assert_allclose(shares.groupby(["run", "kind", "frames"])["share"].sum(), 1)


def test_a_copy_of_a_run_is_not_another_seed_and_links_are_followed(tmp_path):
    fake_run(tmp_path / "elsewhere/first", "Pong", [1, 2])
    shutil.copytree(tmp_path / "elsewhere/first", tmp_path / "runs/backup")
    (tmp_path / "runs/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "runs/loop").symlink_to(tmp_path / "runs")
    (variant,) = Study(tmp_path / "runs").variants
    assert len(variant.runs) == 2 and len(variant.scored_runs) == 1


def test_a_copy_of_an_experiment_is_not_another_seed_of_its_controls(tmp_path):
    quick = {"Experiment__num_episodes": 2, "Experiment__measure_interference": False}
    run_experiment(tmp_path / "first", [], task_bindings("ConflictingCorridor", **quick))
    assert "In this one run on ConflictingCorridor" in Page(tmp_path / "first/report.html").text
    shutil.copytree(tmp_path / "first", tmp_path / "backup")
    comparisons = compare(Study(tmp_path))
    assert any("frozen parent" in comparison.title for comparison in comparisons)
    assert all(comparison.by_game()["seeds"].tolist() == [1] for comparison in comparisons)
