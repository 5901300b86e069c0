"""What happens to a run on an unlucky machine."""

import contextlib
import random
import shutil
import signal
import subprocess
import sys
import time

import gin
import numpy as np
import psutil
import pytest

import dopamine_memento as dm
from dopamine_memento import UserError, devices, machine
from dopamine_memento.envs.tasks import Chain
from dopamine_memento.interfaces import EnvSpec
from dopamine_memento.replay.frames import FrameStore
from dopamine_memento.store.logs import Logs
from dopamine_memento.training.stored_run import StoredRun
from tests.helpers import (
    SMALL_RAINBOW,
    TINY_ATARI,
    command_line,
    results,
    run_python,
    task_bindings,
    wait_until,
)
from tests.isolation import isolated
from tests.test_policy_agents import flat

LONGER = ["Runner.num_iterations = 6", "Runner.num_workers = 1", "Runner.keep_policy_period = 2"]
PPG = [binding for binding in TINY_ATARI if binding.startswith(("create", "Atari", "Runner"))]
PPG += ["PPOAgent.rollout_steps = 16", "PPOAgent.minibatch_size = 64", "auxiliary_period = 5"]
AGENTS = {
    "rainbow": (SMALL_RAINBOW, [*TINY_ATARI, *LONGER]),
    "qbert": (
        SMALL_RAINBOW,
        [*TINY_ATARI, *LONGER, "create_atari_environment.game_name = 'Qbert'"],
    ),
    "rainbow_cts": (["atari/rainbow_cts.gin", "atari/small.gin"], [*TINY_ATARI, *LONGER]),
    "memento": ([*SMALL_RAINBOW, "memento.gin"], [*TINY_ATARI, *LONGER]),
    "ppg": (["atari/ppg.gin", "atari/small.gin"], [*PPG, *LONGER]),
}


def start(path, files, bindings):
    command = [
        sys.executable,
        "-m",
        "dopamine_memento",
        *command_line("train", path, files, bindings),
    ]
    return psutil.Popen(command, stderr=subprocess.PIPE, text=True)


def outcome(path):
    with StoredRun(path).restored() as (setup, _):
        return results(path), hash(flat(setup.weights).tobytes())


def assert_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)), seconds=30)


def kill_at_random(path, process, rng):
    """While it starts up, trains or saves. Returns whether it was still running."""
    launched = time.time()
    sign, seconds = rng.choice([("manifest.json", 0.3), ("metrics.jsonl", 3), ("checkpoints", 0.1)])

    def has_come():
        with contextlib.suppress(FileNotFoundError):
            return (path / sign).stat().st_mtime > launched

    wait_until(lambda: has_come() or process.poll() is not None)
    time.sleep(rng.uniform(0, seconds))
    workers = process.children() if process.poll() is None else []
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
    errors = process.communicate()[1]
    assert process.returncode in (0, -signal.SIGKILL) and "Falling back" not in errors, errors
    assert_gone(workers)
    return process.returncode != 0


@pytest.mark.parametrize(
    ("agent", "kills"),
    [("qbert", 2), *(pytest.param(name, 13, marks=pytest.mark.slow) for name in AGENTS)],
)
def test_a_run_killed_at_random_moments_ends_as_the_unbroken_one(agent, kills, tmp_path):
    files, bindings = AGENTS[agent]
    if agent == "memento":
        dm.train(tmp_path / "parent", *AGENTS["rainbow"])
        bindings = [*bindings, f"Memento.parent_dir = '{tmp_path / 'parent'}'"]
    dm.train(tmp_path / "unbroken", files, bindings)
    rng, path = random.Random(agent), tmp_path / "killed"
    while kills:
        while kills and kill_at_random(path, start(path, files, bindings), rng):
            kills -= 1
            logged = results(path)[0]
            assert logged == results(tmp_path / "unbroken")[0][: len(logged)]
        dm.train(path, files, bindings)
        assert outcome(path) == outcome(tmp_path / "unbroken")
        shutil.rmtree(path)


def test_sigterm_to_a_whole_job_saves_and_meanwhile_a_second_process_is_refused(tmp_path):
    bindings = task_bindings("Chain", Runner__training_steps=10**9, Runner__num_workers=1)
    process = start(tmp_path, [], [*bindings, "Runner.profile_steps = 1"])
    # That is said from within the loop.
    assert any("Wrote a profile" in line for line in process.stderr)
    with pytest.raises(UserError, match="Another process"):
        dm.train(tmp_path)
    job = [*process.children(), process]
    for member in [*job, process]:
        member.terminate()
    assert "Saved at step" in process.communicate(timeout=120)[1] and process.returncode == 130
    assert StoredRun(tmp_path).progress().steps > 200
    assert_gone(job)


SIGNAL_WITHIN_THE_HANDLER = """
import signal, sys
from dopamine_memento.training.stopping import stop_requests

def signal_at_every_call(*event):
    handler(signal.SIGTERM, None)

with stop_requests() as is_asked_to_stop:
    handler = signal.getsignal(signal.SIGTERM)
    sys.setprofile(signal_at_every_call)
    signal.raise_signal(signal.SIGTERM)
    sys.setprofile(None)
assert is_asked_to_stop()
"""


def test_a_signal_in_the_midst_of_another_does_not_deadlock():
    run_python("-c", SIGNAL_WITHIN_THE_HANDLER, check=True, timeout=60)


@gin.configurable
class Faulty(Chain):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.steps = fault, 0

    def step(self, action):
        self.steps += 1
        frame, reward, *rest = super().step(action)
        if self.steps < 80:
            return frame, reward, *rest
        return (frame * np.nan, reward, *rest) if self.fault == "frame" else (frame, np.nan, *rest)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("frame", "diverged"), ("reward", "gave a reward of nan")],
)
def test_a_faulty_environment_stops_the_run_and_the_last_checkpoint_stays(fault, message, tmp_path):
    with pytest.raises(UserError, match=message):
        dm.train(tmp_path, [], task_bindings("Faulty", Faulty__fault=fault))
    assert len(results(tmp_path)[0]) == StoredRun(tmp_path).progress().iterations == 1
    assert len(dm.evaluate(tmp_path, num_episodes=1)) == 1


FILL_THE_DISK = """
import shutil, subprocess, sys
from pathlib import Path
import dopamine_memento as dm
from tests.helpers import results, task_bindings

disk, unbroken = map(Path, sys.argv[1:])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
dm.train(disk / "run", [], task_bindings("Chain", Runner__num_iterations=1))
failures = 0
for free in (0, 8, 24, 48, 80, 120, 200, 1000):
    (disk / "filler").unlink(missing_ok=True)
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 1024 * free))
    try:
        dm.train(disk / "run", [], ["Runner.num_iterations = 3"])
        break
    except OSError:
        failures += 1
    assert results(disk / "run")[0][0] == results(unbroken)[0][0]
assert failures > 2 and results(disk / "run") == results(unbroken)
"""


def test_a_disk_that_fills_at_any_point_loses_nothing(tmp_path):
    dm.train(tmp_path / "unbroken", [], task_bindings("Chain", Runner__num_iterations=3))
    (tmp_path / "disk").mkdir()
    command = [sys.executable, "-c", FILL_THE_DISK, tmp_path / "disk", tmp_path / "unbroken"]
    subprocess.run(isolated(*command), check=True, timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0, 3600])
def test_a_long_run_with_a_full_buffer_stays_flat(seconds, tmp_path, monkeypatch):
    process, write, samples = psutil.Process(), Logs.write, []

    def write_and_sample(*arguments):
        write(*arguments)
        family = [process, *process.children()]
        files = (file for file in (tmp_path / "checkpoints").rglob("*") if file.is_file())
        counts = [(p.memory_info().rss, p.num_threads(), p.num_fds()) for p in family]
        samples.append([*np.sum(counts, axis=0), sum(file.stat().st_size for file in files)])

    monkeypatch.setattr(Logs, "write", write_and_sample)
    bindings = [*TINY_ATARI, "create_runner.schedule = 'continuous_train_and_eval'"]
    bindings += ["Runner.evaluation_steps = 20", "Runner.max_steps_per_episode = 8"]
    bindings += ["Runner.training_steps = 250", "Runner.num_iterations = 16"]
    if seconds:
        bindings = ["Runner.num_iterations = 1e6", f"Runner.time_budget_seconds = {seconds}"]
        bindings += ["create_runner.schedule = 'continuous_train_and_eval'"]
    dm.train(tmp_path, SMALL_RAINBOW, bindings)
    _, _, earlier, later = (np.median(part, axis=0) for part in np.array_split(samples, 4))
    print("Memory, threads, open files and checkpoint bytes:", earlier, later)
    # Pools of threads grow and shrink a little.
    assert (later <= earlier * [1.03, 1, 1, 1.1] + [0, 4, 0, 0]).all()


def test_frames_too_big_for_the_device_stay_on_the_host(monkeypatch):
    class Device:
        def memory_stats(self):
            return {"bytes_limit": 2000, "bytes_in_use": 1000}

    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    monkeypatch.setattr(devices.jax, "local_devices", lambda: [Device()])
    spec = EnvSpec("", "", "", (10,), "uint8", 2)
    assert FrameStore(spec, 60, None).mirror is not None
    assert FrameStore(spec, 80, None).mirror is None


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_counts(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1234\n")
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    assert machine.usable_memory_bytes() == 1234


def test_the_start_names_an_idle_gpu_and_a_run_too_short_to_learn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", tmp_path)
    dm.train(tmp_path, [], task_bindings("Chain", Runner__training_steps=50))
    device, short, *_ = capsys.readouterr().err.splitlines()
    assert ("not using this machine's NVIDIA GPU" in device) != devices.on_accelerator()
    assert "teach the agent nothing" in short and "min_replay_history" in short
