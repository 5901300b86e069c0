import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dopamine_memento as dm
from dopamine_memento import UserError
from dopamine_memento.config.gin_files import SHIPPED
from dopamine_memento.launchers import main
from dopamine_memento.store.run_directory import runs_in
from dopamine_memento.workflows.sweep import memory, sizing
from dopamine_memento.workflows.sweep.executors import share_out
from dopamine_memento.workflows.sweep.grid import expand
from tests.helpers import (
    SMALL_RAINBOW,
    TINY_ATARI,
    command_line,
    fingerprint,
    results,
    run_python,
    task_bindings,
    wait_until,
)
from tests.isolation import isolated

pytestmark = pytest.mark.usefixtures("stand_in_figure_files")

SEEDS = ["seed/Axis.binding = 'Runner.seed'", "seed/Axis.values = [0, 1]"]
TWO_GAMES = [
    *TINY_ATARI,
    "Runner.num_iterations = 4",
    "create_runner.schedule = 'continuous_train'",
    "Resources.cores_per_run = 1",
    "game/Axis.binding = 'create_atari_environment.game_name'",
    "game/Axis.values = ['Breakout', 'Qbert']",
    *SEEDS,
]


def test_groups_move_together_and_later_lines_win(tmp_path):
    (tmp_path / "wide.gin").write_text("create_torso.width = 2\nupdate_horizon = 5")
    (tmp_path / "grid.gin").write_text(
        "agent/Axis.groups = {'dqn': ['atari/dqn.gin'], 'wide': ['atari/rainbow.gin', 'wide.gin',"
        " \"Sweep.command = 'experiment'\"]}\n"
        "torso/Axis.binding = 'network'\ntorso/Axis.values = [@NatureTorso, @ImpalaTorso]\n"
        "include 'sweeps/atari_suite.gin'"
    )
    later = ["game/Axis.values = ['Qbert']", "seed/Axis.values = [7]", "replay_capacity = 1e3"]
    points = expand([tmp_path / "grid.gin"], later).points
    assert [point.name for point in points] == [
        f"agent={agent},torso={torso},game=Qbert,seed=7"
        for agent in ("dqn", "wide")
        for torso in ("NatureTorso", "ImpalaTorso")
    ]
    assert [point.sweep.command for point in points] == ["train"] * 2 + ["experiment"] * 2
    assert [point.config.get("create_torso.width") for point in points] == [None, None, 2, 2]
    last = points[-1].config
    assert last.get("JaxRainbowAgent.update_horizon") == 5
    assert repr(last.get("JaxRainbowAgent.network")) == "@ImpalaTorso"
    assert (last.get("ReplayBuffer.max_capacity"), last.get("Runner.seed")) == (1000, 7)
    assert last.get("create_atari_environment.game_name") == "Qbert"


@given(
    st.lists(
        st.text("a/\\'\" .,=_\n$é-", max_size=4) | st.text("a/", min_size=300, max_size=301),
        min_size=1,
        max_size=8,
        unique=True,
    )
)
def test_any_values_make_safe_and_distinct_names(values):
    axis = ["x/Axis.binding = 'Memento.parent_dir'", f"x/Axis.values = {values!r}"]
    points = expand([], axis).points
    assert [point.config.get("Memento.parent_dir") for point in points] == values
    assert len({point.name for point in points}) == len(values)
    assert all(re.fullmatch(r"x=[\w.+-]{0,60}", point.name, re.ASCII) for point in points)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ([], "needs named axes"),
        (["seed/Axis.values = [1]"], "either a binding and values, or groups"),
        ([*SEEDS, "seed/Axis.values = []"], "at least 1 item"),
        ([*SEEDS, "seed/Axis.values = [1, 1]"], "lists a value twice"),
        ([*SEEDS, "seed/Axis.values = [1, -1]"], "Runner.seed = -1"),
        ([*SEEDS, "seed/Axis.binding = 'Runner.sed'"], "Did you mean seed"),
        ([*SEEDS, "seed/Axis.values = [0]", "Runner.seed = 3"], "overrides Runner.seed"),
        ([*SEEDS, "g/Axis.groups = {'a': [], 'b': []}"], "would be the same run"),
        ([*SEEDS, "fast/Sweep.drop_replay = True"], "would have no effect"),
        ([*SEEDS, "g/Axis.groups = {'a': ['absent.gin']}"], "no gin file"),
        ([*SEEDS, "g/Axis.groups = {'a': ['JaxDQNAgent.gamma = 0.5']}"], "g=a: JaxDQNAgent.gamma"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(tmp_path, bindings, message):
    with pytest.raises(UserError, match=message):
        dm.run_sweep(tmp_path / "sweep", SMALL_RAINBOW, bindings)
    assert not (tmp_path / "sweep").exists()


def test_every_shipped_sweep_expands_and_each_configuration_builds():
    counts, built = {}, set()
    for path in sorted((SHIPPED / "sweeps").glob("*.gin")):
        if path.stem.endswith("_suite"):
            continue
        points = expand([path], ["seed/Axis.values = [0]"]).points
        counts[path.stem] = len(points)
        for point in points:
            if (variant := sizing.variant_of(point.sweep.command, point.config)) not in built:
                setup, _ = sizing.build(point.sweep.command, point.config)
                is_small = "method=cswm" in point.name  # It has no wide dense layer.
                assert memory.weight_bytes(setup) > (7 * 10**5 if is_small else 10**6), point.name
                built.add(variant)
    assert (counts["figure_4"], counts["figure_5"], counts["procgen_generalisation"]) == (
        60,
        240,
        32,
    )


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ((300, 8, 16, 128, 0, None), (16, 1)),
        ((300, 8, 64, 33, 0, None), (4, 16)),
        ((300, 8, 64, 512, 4, None), (4, 16)),
        ((2, 8, 16, 128, 0, None), (2, 8)),
        ((300, 8, 16, 128, 0, 5), (3, 5)),
        ((300, 8, 2, 4, 0, None), (1, 2)),
    ],
)
def test_runs_share_the_cores_memory_and_gpus(machine, expected):
    num_runs, run_bytes, *rest = machine
    assert share_out(num_runs, lambda cores: run_bytes, *rest) == expected


def test_a_dry_run_lists_and_writes_nothing(tmp_path, capsys):
    fewer = ["game/Axis.values = ['Pong']", "seed/Axis.values = [0]", "Resources.cores_per_run = 2"]
    main.run([*command_line("sweep", tmp_path, ["sweeps/figure_4.gin"], fewer), "--dry_run"])
    name, *_, host, disk = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "game=Pong,seed=0" and 7.1 < float(host) < 9 and 0.4 < float(disk) < 5
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """It is killed once, so the second call resumes some runs and begins others."""
    path = tmp_path_factory.mktemp("local")
    arguments = command_line("sweep", path, SMALL_RAINBOW, TWO_GAMES)
    with subprocess.Popen([sys.executable, "-m", "dopamine_memento", *arguments]) as sweep:
        wait_until(lambda: any(path.glob("*/checkpoints/iteration-*")))
        jobs = psutil.Process(sweep.pid).children(recursive=True)
        sweep.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(job.is_running() and job.status() != "zombie" for job in jobs))
    assert not list(path.glob("*/.swept"))
    assert list(dm.run_sweep(path, SMALL_RAINBOW, TWO_GAMES)["status"]) == ["finished"] * 4
    return path


@pytest.mark.slow
@pytest.mark.xdist_group("sweep")
def test_a_sweep_resumes_then_skips_and_loads_as_one_table(local):
    assert any("Resuming at step" in log.read_text() for log in local.glob("jobs/*.log"))
    before = fingerprint(local)
    dm.run_sweep(local, SMALL_RAINBOW, TWO_GAMES)
    assert fingerprint(local) == before
    table = dm.load_results(local)
    assert table.groupby(["game", "seed"]).size().to_dict() == {
        (game, seed): 4 for game in ("Breakout", "Qbert") for seed in (0, 1)
    }
    assert len(dm.load_results(local, "episodes")) == table["train_episodes"].sum()


def sweep_on_ray(path, files, bindings, *options):
    # Ray probes the network and listens on it, so it gets one of its own.
    sweep = command_line("sweep", path, files, bindings)
    script = [sys.executable, Path(__file__).with_name("ray_cluster.py"), *options, path]
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = isolated(*script, sys.executable, "-m", "dopamine_memento", *sweep)
    subprocess.run(command, env=os.environ | quiet, check=True, timeout=900)


def test_a_sweep_on_ray_resumes_a_run_to_the_same_results(tmp_path):
    bindings, run = task_bindings("Chain", Runner__seed=0), tmp_path / "sweep/seed=0"
    dm.train(tmp_path / "plain", [], bindings)
    dm.train(run, [], [*bindings, "Runner.num_iterations = 1"])
    grid = [*task_bindings("Chain"), *SEEDS, "seed/Axis.values = [0]"]
    sweep_on_ray(tmp_path / "sweep", [], grid, "--one_node")
    assert "Resuming at step" in (tmp_path / "sweep/jobs/seed=0.log").read_text()
    assert results(run) == results(tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.xdist_group("sweep")
def test_ray_gives_the_same_results_though_a_node_dies(local, tmp_path):
    sweep_on_ray(tmp_path, SMALL_RAINBOW, TWO_GAMES)
    logs = [log.read_text() for log in tmp_path.glob("jobs/*.log")]
    (moved,) = (log for log in logs if log.count("Starting on") > 1)
    assert re.search(r"Resuming at step [1-9]", moved) and moved.count("Iteration ") <= 4
    for run in local.glob("game=*"):
        assert results(tmp_path / run.name) == results(run)


def test_a_failure_spares_the_others_and_finished_runs_drop_their_replay(tmp_path):
    bindings = [
        *task_bindings("ConflictingCorridor", Sweep__drop_replay=True),
        "rate/Axis.binding = 'create_optimizer.learning_rate'",
        "rate/Axis.values = [1e30, 0.002, 0.0]",
    ]
    finished = run_python("-m", "dopamine_memento", *command_line("sweep", tmp_path, [], bindings))
    assert finished.returncode == 1 and "Traceback" not in finished.stderr
    assert "rate=1e+30: Training diverged" in finished.stderr
    assert "1 of 3 runs failed" in finished.stderr.splitlines()[-1]
    assert set(dm.load_results(tmp_path)["rate"]) == {0.002, 0.0}
    assert "DQN (rate=0.0) over DQN (rate=0.002)" in dm.write_report(tmp_path).read_text()

    run = tmp_path / "rate=0.002"
    assert not list(run.rglob("*.zst")) and len(dm.evaluate(run, num_episodes=2)) == 2
    before = fingerprint(run)
    assert len(dm.train(run)) == 2
    for needs_replay in (
        lambda: dm.train(run, [], ["Runner.num_iterations = 3"]),
        lambda: dm.measure_interference(run),
        lambda: dm.export_dataset(run),
    ):
        with pytest.raises(UserError, match="has dropped"):
            needs_replay()
    assert fingerprint(run) == before

    quick = ["Interference.num_updates = 5", "Interference.rollout_steps = 3000"]
    measured = dm.measure_interference(tmp_path, [], quick)
    assert {name: m["source"] for name, m in measured.items()} == dict.fromkeys(
        ["rate=0.002", "rate=0.0"], "fresh rollouts"
    )
    entries = dm.load_results(tmp_path, "interference").groupby("rate")
    assert entries["trained"].unique()[0].tolist() == entries["trained"].unique()[0.002].tolist()
    assert entries["relative_change"].max()[0] == 0 < entries["score_change"].count()[0.002]
    written = (run / "interference.json").stat().st_mtime_ns
    assert dm.measure_interference(tmp_path, [], quick).keys() == measured.keys()
    assert (run / "interference.json").stat().st_mtime_ns == written
    shorter = ["rate/Axis.values = [0.002]", "Runner.num_iterations = 1"]
    with pytest.raises(UserError, match="1 of 1 runs failed"):
        dm.run_sweep(tmp_path, [], [*bindings, *shorter])
    assert "longer than is asked" in (tmp_path / "jobs/rate=0.002.log").read_text()


def test_an_experiment_without_its_replay_is_still_finished(tmp_path):
    quick = {"Experiment__num_episodes": 3, "Interference__num_updates": 5}
    first = dm.run_experiment(tmp_path, [], task_bindings("ConflictingCorridor", **quick))
    for run in runs_in(tmp_path):
        run.drop_replay()
    assert not list(tmp_path.rglob("*.zst"))
    with pytest.raises(UserError, match="has dropped"):
        dm.run_experiment(tmp_path, [], ["Runner.num_iterations = 3"])
    assert dm.run_experiment(tmp_path).stages[0].returns == first.stages[0].returns


def test_a_sweep_leaves_other_directories_alone_and_names_a_bad_address(tmp_path):
    (tmp_path / "jobs").mkdir()
    with pytest.raises(UserError, match="already holds jobs"):
        dm.run_sweep(tmp_path, SMALL_RAINBOW, SEEDS)
    with pytest.raises(UserError, match="HOST:PORT"):
        dm.run_sweep(tmp_path / "new", SMALL_RAINBOW, SEEDS, ray_address="local")
