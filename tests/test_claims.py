"""The reports claim nothing where the truth is nothing, and group only what belongs together."""

import json
import re
import shutil

import numpy as np
import pytest

import dopamine_memento as dm
from dopamine_memento.memento.relay import play_relay
from dopamine_memento.reports import findings, narrative, normalised
from dopamine_memento.reports.comparisons import Comparison, compare
from dopamine_memento.reports.study import Study
from dopamine_memento.store import storage
from tests import false_claims
from tests.helpers import open_pool
from tests.lock import Lock, table_on_lock
from tests.test_reports import Page, fake_run

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

CAUSES = re.compile(r"evidence|points to|: interference|is interference|generalisation|overfitting")


@pytest.fixture(scope="module")
def lock(tmp_path_factory):
    bindings = table_on_lock(
        Runner__num_iterations=4,
        create_optimizer__learning_rate=1e-2,
        Experiment__num_episodes=20,
        Interference__num_updates=50,
        Interference__max_contexts=3,
    )
    return dm.run_experiment(tmp_path_factory.mktemp("lock") / "experiment", [], bindings)


def test_an_experiment_with_a_lookup_table_names_no_cause(lock):
    summary, page = findings.summarize(lock), Page(lock.layout.path / "report.html").text
    assert "interfer" not in summary.lower()
    for text in (summary, page):
        assert not CAUSES.search(text) and text.count("cannot show") == 1
        for phrase in ("paper's measure", "over the continued parent", "its own held-out loss"):
            assert phrase in text


def with_hand_overs(experiment, path, **recorded):
    shutil.copytree(experiment.layout.path, path)
    record = storage.read_json(path / "experiment.json")
    (scores,) = record["scores"]
    scores.pop("handed_over", None)
    storage.write_json(path / "experiment.json", record | {"scores": [scores | recorded]})
    return Study(path)


def relay_row(study):
    return findings.stage_table(study.experiments[0].stages[0]).set_index("Agent").loc["Relay"]


def relay_titles(study):
    return [comparison.title for comparison in compare(study) if "Relay" in comparison.title]


def test_a_relay_that_never_hands_over_is_no_result(lock, tmp_path):
    study = with_hand_overs(lock, tmp_path / "never", handed_over=0.0)
    assert not relay_titles(study)
    assert relay_row(study)[["Return", "Handed over"]].tolist() == ["no result", "0%"]
    assert study.experiments[0].stages[0].gain("parent", of="relay") is None
    assert "never handed over" in findings.summarize(study.experiments[0])
    fake_run(tmp_path / "other", "Pong", [1])
    assert "never handed over in 1 of 1 runs" in " ".join(
        narrative.describe_scores(Study(tmp_path), [])
    )


def test_a_relay_is_shown_with_its_share_of_hand_overs(lock, tmp_path):
    study = with_hand_overs(lock, tmp_path / "rarely", handed_over=0.004)
    assert "0.4% of them handed over" in "".join(relay_titles(study))
    assert relay_row(study)["Handed over"] == "0.4%"
    assert "handed over in 0.4% of its episodes" in " ".join(narrative.describe_scores(study, []))


def test_a_stored_relay_without_its_share_is_unknown_until_it_is_played_again(lock, tmp_path):
    study = with_hand_overs(lock, tmp_path / "old")
    assert not relay_titles(study) and relay_row(study)["Handed over"] == "unknown"
    (stored,), (again,) = study.experiments[0].stages, dm.run_experiment(study.path).stages
    assert stored.returns == again.returns == lock.stages[0].returns
    assert again.handed_over == lock.stages[0].handed_over is not None


@pytest.mark.parametrize(("scores", "share"), [([1], 0.5), ([1, 1.2], 0), ([0.2], 0.5), ([9], 0)])
def test_only_an_episode_in_which_the_last_stage_acts_is_handed_over(scores, share):
    """The first lane opens one cell and ends at 1.3, and the second ends at once, at 0.3."""
    stages = [lambda _: lambda step: np.array([0, 1])] * (len(scores) + 1)
    with open_pool(Lock(), num_lanes=2) as envs:
        returns, handed_over = play_relay(envs, stages, scores, [0], 2)
    assert returns == pytest.approx([0.3, 1.3]) and handed_over == share


# Three standard errors above 5%.
TRIALS, MOST_MISSES = 200, 0.096


@pytest.mark.parametrize("shape", false_claims.SCORES)
def test_variants_with_one_distribution_rarely_differ(shape):
    cases = [(1, (n, n), paired) for n in (2, 3, 5) for paired in (False, True)]
    for games, seeds, paired in [*cases, (1, (3, 10), False), (8, (1, 5), False)]:
        assert false_claims.variants("median", shape, games, seeds, paired, TRIALS) < MOST_MISSES


@pytest.mark.parametrize("summary", ["median", "interquartile_mean", "share_improved"])
def test_many_games_give_an_interval_that_holds_and_finds_a_real_gain(summary):
    assert false_claims.variants(summary, "skewed", 40, (2, 2), False, 100) < MOST_MISSES
    rng = np.random.default_rng(0)
    sides = ({game: rng.normal(mean, 10, 3) for game in range(40)} for mean in (120, 100))
    estimate = getattr(Comparison("", *sides, paired=False), summary)()
    assert estimate.low > (50 if summary == "share_improved" else 0)


@pytest.mark.parametrize("shape", ["skewed", "two peaks", "rare"])
def test_a_mean_over_episodes_covers_the_truth(shape):
    for count in (3, 20, 100):
        assert false_claims.summary_of_scores("mean", shape, count, TRIALS) < MOST_MISSES
        assert false_claims.difference(shape, count, TRIALS) < MOST_MISSES


def test_normalised_scores_of_a_few_seeds_of_one_game_have_no_interval(tmp_path):
    for seed in range(5):
        fake_run(tmp_path / str(seed), "Pong", [seed], seed)
    summary = normalised.aggregate({run: run.score for run in Study(tmp_path).runs})
    assert [summary[name].show() for name in ("Mean", "Median")] == ["0.64", "0.64"]


@pytest.mark.parametrize("length", [12, 60, 200])
def test_a_flat_curve_that_wanders_has_no_trend_and_a_rising_one_has_not_stalled(length):
    assert false_claims.false_trend(length, 0.9, TRIALS) < MOST_MISSES
    assert false_claims.false_stall(length, 0.9, TRIALS) < MOST_MISSES


def count_variants(path, *settings, **manifest):
    for seed, lines in enumerate(settings):
        fake_run(path / str(seed), "Pong", [seed, seed], seed, settings=lines, **manifest)
    return len(Study(path).variants)


STEPS = "Runner.training_steps = 250\n"


@pytest.mark.parametrize(
    "settings",
    [
        ["MLPTorso.hidden_units = (32,)", "MLPTorso.hidden_units = [32]"],
        ["create_torso.width = 1", "create_torso.width = 1.0"],
        ["Maze.walls = {'a': (1.0, 1e+16)}", "Maze.walls = {'a': [1, 10000000000000000]}"],
        ["Runner.time_budget_seconds = 3600", "Runner.time_budget_seconds = None", ""],
        [f"{STEPS}Runner.step_budget = 501", f"{STEPS}Runner.step_budget = None"],
        ["PPOAgent.network = @MLPTorso", "PPOAgent.network = @torsos.MLPTorso"],
        ["Runner.reward_transforms = [@CTSBonus]", "Runner.reward_transforms = (@cts.CTSBonus,)"],
        [f"create_atari_environment.game_name = '{name}'" for name in ("pong", "ALE/Pong-v5")],
        ["Runner.num_workers = 1", "Runner.num_workers = 2"],
    ],
)
def test_runs_that_mean_the_same_are_one_variant(settings, tmp_path):
    assert count_variants(tmp_path, *settings) == 1


@pytest.mark.parametrize(
    "settings",
    [
        *([f"Maze.{name} = 1", f"Maze.{name} = 2"] for name in ("seed", "num_workers")),
        ["Maze.game_name = 'small'", "Maze.game_name = 'large'"],
        ["Maze.plan = '(1.0,)'", "Maze.plan = '[1]'"],
        ["Maze.seed = 9007199254740992", "Maze.seed = 9007199254740993"],
        [f"PPOAgent.network = @{name}" for name in ("a.Net", "b.Net", "Net", "big/Net", "Net()")],
        [f"{STEPS}Runner.step_budget = 499", f"{STEPS}Runner.step_budget = None"],
        ["create_atari_environment.mode = 2", ""],
    ],
)
def test_runs_that_differ_are_kept_apart(settings, tmp_path):
    assert count_variants(tmp_path, *settings) == len(settings)


def test_a_time_budget_that_was_spent_makes_a_variant_of_all_its_seeds(tmp_path):
    count_variants(tmp_path, *["Runner.time_budget_seconds = 9"] * 2, "")
    rows = (tmp_path / "0/metrics.jsonl").read_text().splitlines()
    cut = json.loads(rows[0]) | {"ended_by": "time_budget"}
    (tmp_path / "0/metrics.jsonl").write_text(json.dumps(cut) + "\n")
    assert [[run.name for run in v.runs] for v in Study(tmp_path).variants] == [["0", "1"], ["2"]]


def test_a_later_versions_parameter_makes_a_variant_only_away_from_its_default(tmp_path):
    fake_run(tmp_path / "old", "Pong", [1], 0)
    fake_run(tmp_path / "same", "Pong", [2], 1, settings="Agent.new = 0", at_default=["Agent.new"])
    fake_run(tmp_path / "tuned", "Pong", [3], 2, settings="Agent.new = 5", at_default=[])
    groups = {v.label: [run.name for run in v.runs] for v in Study(tmp_path).variants}
    assert groups == {"Rainbow (new=0)": ["old", "same"], "Rainbow (new=5)": ["tuned"]}


def test_a_default_that_changed_between_versions_merges_nothing(tmp_path):
    assert count_variants(tmp_path, "Agent.new = 0", "Agent.new = 1", at_default=["Agent.new"]) == 2


def test_a_users_name_for_the_game_makes_games_of_one_variant(tmp_path):
    for name in ("Pong", "Qbert"):
        fake_run(tmp_path / name, f"ALE/{name}-v5", [1], settings=f"mine.game_name = '{name}'")
    study = Study(tmp_path)
    assert len(study.games) == len(study.variants[0].scored_runs) == 2


@pytest.mark.parametrize("lines", ["@{}", "@wrapped\nwrapped.game_name = '{}'"])
def test_stored_runs_of_wrapped_atari_games_are_different_games(lines, tmp_path):
    for name in ("pong", "qbert"):
        settings = f"Runner.create_environment_fn = {lines.format(name)}"
        fake_run(tmp_path / name, "AtariEnv", [len(name)], settings=settings, suite="gymnasium")
    study = Study(tmp_path)
    assert len(study.games) == sum(len(variant.scored_runs) for variant in study.variants) == 2
    assert not compare(study)


def test_only_a_run_that_repeats_another_is_a_copy(tmp_path):
    for name, returns in {"a": [1, 2], "again": [1, 2], "other": [1, 7]}.items():
        fake_run(tmp_path / name, "Pong", returns, settings="Maze.size = 3")
    assert [run.name for run in Study(tmp_path).variants[0].scored_runs] == ["a", "other"]


@pytest.mark.parametrize(
    ("differences", "applies"),
    [
        ({"settings": "create_atari_environment.mode = None"}, True),
        ({"settings": "create_atari_environment.mode = 1"}, False),
        ({"settings": "create_atari_environment.difficulty = 1"}, False),
        ({"suite": "gymnasium"}, False),
    ],
)
def test_human_scores_are_of_the_standard_atari_game_only(differences, applies, tmp_path):
    fake_run(tmp_path / "run", "Pong", [1], **differences)
    assert bool(normalised.aggregate({Study(tmp_path).runs[0]: 1})) == applies
