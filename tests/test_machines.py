"""What a sweep and a run take of a machine: memory, cores and accelerators."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
import pytest

import dopamine_memento as dm
from dopamine_memento import machine
from dopamine_memento.workflows.sweep import executors, sizing
from dopamine_memento.workflows.sweep.grid import Resources, expand
from tests.helpers import ROOT, command_line, run_python, task_bindings

ONE_SEED = ["seed/Axis.binding = 'Runner.seed'", "seed/Axis.values = [0]"]


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (
            "2:cpu,cpuacct:/docker/a",
            {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_a_containers_cpu_quota_counts(line, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": f"3:cpuset:/\n{line}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv(machine.CORES_VARIABLE, raising=False)
    assert machine.usable_cores() == cores


def peak_bytes(arguments):
    peak = 0
    with subprocess.Popen([sys.executable, "-m", "dopamine_memento", *arguments]) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                main = psutil.Process(run.pid)
                workers = sum(child.memory_full_info().uss for child in main.children())
                peak = max(peak, main.memory_info().rss + workers)
            time.sleep(0.2)
    assert run.returncode == 0
    return peak


@pytest.mark.slow
def test_the_memory_estimate_is_within_a_quarter_of_a_real_runs(tmp_path, monkeypatch):
    monkeypatch.setenv(machine.CORES_VARIABLE, "2")
    small = [
        "Runner.num_envs = 8",
        "Runner.num_eval_envs = 2",
        "Runner.num_iterations = 1",
        "Runner.training_steps = 80",
        "Runner.evaluation_steps = 5",
        "Runner.max_steps_per_episode = 20",
        "rollout_steps = 8",
        "minibatch_size = 64",
        "ImpalaTorso.filters = (4,)",
    ]
    files = ["procgen/ppg.gin"]
    (estimate,) = dm.run_sweep(tmp_path, files, [*small, *ONE_SEED], dry_run=True)["memory_gb"]
    truth = peak_bytes(command_line("train", tmp_path, files, small)) / 1e9
    assert estimate == pytest.approx(truth, rel=0.25)


def test_fewer_runs_go_at_once_when_their_workers_would_not_fit():
    # Three runs of five cores would take 33, and two of eight take 28.
    assert executors.share_out(9, lambda cores: 6 + cores, 16, 30, 0, None) == (2, 8)


def test_a_tpu_gets_one_run_at_a_time(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(machine.CORES_VARIABLE, "16")
    monkeypatch.setattr(executors, "find_devices", lambda: ("TPU", 4))
    running, seen = set(), []

    def run_job(job, cores, retries, variables, stop):
        running.add(job.name)
        time.sleep(0.05)
        seen.append((len(running), cores, variables))
        running.remove(job.name)

    monkeypatch.setattr(executors, "run_job", run_job)
    dm.run_sweep(tmp_path, [], [*task_bindings("Chain"), *ONE_SEED, "seed/Axis.values = [0, 1]"])
    assert seen == [(1, 16, {})] * 2
    assert "1 at once, with 16 CPU and 1 TPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("node", "use_gpus", "asked"),
    [
        ({"CPU": 96, "TPU": 4}, None, {"CPU": 24, "TPU": 1}),
        ({"CPU": 96, "TPU": 4}, False, {"CPU": 1}),
        ({"CPU": 16, "GPU": 2}, None, {"CPU": 8, "GPU": 1}),
        ({"CPU": 16}, True, {"CPU": 1, "GPU": 1}),
        ({"CPU": 16}, None, {"CPU": 1}),
    ],
)
def test_each_run_on_ray_holds_its_own_accelerator(node, use_gpus, asked):
    assert executors.ask_of([{"CPU": 4}, node], Resources(use_gpus=use_gpus)) == asked


def test_a_users_own_seed_parameter_is_sized_apart(tmp_path, monkeypatch):
    (tmp_path / "sized_maze.py").write_text(
        "import gin\n@gin.configurable\ndef SizedMaze(seed=0): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    axes = ["import sized_maze", *ONE_SEED, "seed/Axis.values = [0, 1]"]
    axes += ["maze/Axis.binding = 'SizedMaze.seed'", "maze/Axis.values = [0, 1, 2]"]
    points = expand([], axes).points
    assert len({sizing.variant_of("train", point.config) for point in points}) == 3


@pytest.mark.parametrize(("ci", "summary"), [("true", "1 failed, 1 error"), ("", "2 skipped")])
def test_in_ci_a_skipped_test_fails(ci, summary, tmp_path):
    (tmp_path / "test_one.py").write_text("import pytest\ndef test_one(): pytest.skip()")
    (tmp_path / "test_file.py").write_text("import pytest\npytest.importorskip('not_installed')")
    options = ["-p", "tests.conftest", "--continue-on-collection-errors", tmp_path]
    finished = run_python("-m", "pytest", *options, cwd=ROOT, env=os.environ | {"CI": ci})
    assert summary in finished.stdout.splitlines()[-1]
