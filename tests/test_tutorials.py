"""The notebooks and the docs' example, as a user would run them."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT, TINY_ATARI, results, run_python

TINY = [binding for binding in TINY_ATARI if "game_name" not in binding]
PLAYING = ["Interference.num_episodes = 2", "Interference.play_steps = 5"]
MEASURING = ["Interference.num_updates = 10", "Interference.num_repeats = 2", *PLAYING]
MEASURING += ["Interference.min_transitions = 8", "Interference.min_probes = 4"]
SMALL_SIZES = {
    "1_memento": {
        "CORRIDOR_SIZE": ["Runner.num_iterations = 1", "Experiment.num_episodes = 3"],
        "ATARI_SIZE": [*TINY, "Experiment.memento_iterations = 1", "Experiment.num_episodes = 2"],
    },
    "2_interference": {
        "TRAINING_SIZE": [*TINY, "Runner.max_steps_per_episode = 150", "Runner.num_envs = 2"],
        "MEASURING_SIZE": MEASURING,
    },
    "3_procgen": {
        "SIZE": [
            "Runner.num_iterations = 2",
            "Runner.training_steps = 70",
            "Runner.num_envs = 4",
            "Runner.num_eval_envs = 2",
            "Runner.num_workers = 0",
            "Runner.evaluation_steps = 10",
            "Runner.max_steps_per_episode = 20",
            "PPOAgent.minibatch_size = 32",
            "ImpalaTorso.filters = (2,)",
        ]
    },
    "4_your_own": {
        "SWEEP_SIZE": [
            "seed/Axis.values = [0]",
            "Runner.num_iterations = 1",
            "Runner.training_steps = 1200",
            "Runner.evaluation_steps = 0",
        ],
        "TRAINING_SIZE": [*TINY, "Runner.max_steps_per_episode = 150", "Runner.num_envs = 2"],
        "MEASURING_SIZE": MEASURING,
    },
    "5_diagnosis": {
        "SIZE": [
            "Runner.num_iterations = 1",
            "Runner.training_steps = 6000",
            "Diagnosis.fork_share = 0.4",
            "Diagnosis.replicates = 2",
            "Diagnosis.num_episodes = 8",
            "Resources.cores_per_run = 1000",
        ],
        "APPLYING_SIZE": ["Runner.training_steps = 1500"],
        "EPISODES": 3,
    },
}


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem != "2_interference"))
        for path in sorted(ROOT.glob("colab/*.ipynb"))
    ],
)
def test_a_notebook_runs_from_the_wheel_and_its_cells_can_run_twice(path, site, tmp_path):
    notebook, cells = nbformat.read(path, as_version=4), []
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += f"\nassert dm.__file__.startswith({str(site)!r})"
            cell.source += f"\nglobals().update({SMALL_SIZES[path.stem]!r})"
        if cell.cell_type == "code":
            cells += [nbformat.v4.new_code_cell(cell.source) for _ in range(2)]
    notebook.cells = cells
    client = NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}, timeout=600)
    # If another test has imported envpool, that has chosen a backend that shows no plots.
    client.execute(env=os.environ | {"PYTHONPATH": str(site), "MPLBACKEND": ""})
    shown = [output.get("data", {}) for cell in cells for output in cell.outputs]
    assert any("image/png" in data or "image/png" in data.get("text/html", "") for data in shown)
    assert any("data:video/mp4;base64" in data.get("text/html", "") for data in shown)


def run_install_cell(path, installed, monkeypatch, pip=lambda: 0):
    """Returns what it asks pip for, and whether it restarts the kernel."""
    cell = next(c for c in nbformat.read(path, as_version=4).cells if c.cell_type == "code")
    packages = [SimpleNamespace(name=name, version="2.1.3") for name in installed]
    shell, run = mock.Mock(), mock.Mock(side_effect=lambda *_, **__: mock.Mock(returncode=pip()))
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: name in ("envpool", "minatar"))
        patch.setattr(importlib.metadata, "distributions", lambda: packages)
        patch.setattr(subprocess, "run", run)
        exec(cell.source, {"get_ipython": lambda: shell})
    command = run.call_args.args[0]
    return command[command.index("--quiet") + 1 :], shell.kernel.do_shutdown.called


@pytest.mark.parametrize("path", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda path: path.stem)
def test_the_install_cell_keeps_the_accelerator_and_the_kernel(path, tmp_path, monkeypatch):
    for installed, wanted in [
        (["numpy", "jax_cuda12_plugin", "nvidia-cudnn-cu12"], ["jax[cuda12]", "numpy==2.1.3"]),
        (["jax-cuda13-plugin"], ["jax[cuda13-local]"]),
        (["numpy", "libtpu"], ["jax[tpu]", "numpy==2.1.3"]),
        ([], []),
    ]:
        assert run_install_cell(path, installed, monkeypatch) == (["..", *wanted], False)
    with pytest.raises(RuntimeError, match="Installing failed"):
        run_install_cell(path, [], monkeypatch, pip=lambda: 1)
    (in_use := tmp_path / "in_use.py").touch()
    monkeypatch.setitem(sys.modules, "in_use", SimpleNamespace(__file__=str(in_use)))
    assert run_install_cell(path, [], monkeypatch, pip=lambda: os.utime(in_use, (0, 0)))[1]


def test_the_docs_example_of_your_own_parts(tmp_path):
    page = (ROOT / "docs/extending.md").read_text()
    module, gin_file, commands = re.findall(r"```\w*\n(.*?)```", page, re.DOTALL)[:3]
    (tmp_path / "my_parts.py").write_text(module)
    (tmp_path / "mine.gin").write_text(gin_file)
    for command in commands.splitlines():
        finished = run_python(
            "-P", "-m", "dopamine_memento", *shlex.split(command)[1:], cwd=tmp_path
        )
        assert finished.returncode == 0, finished.stderr
    run = tmp_path / "runs/mine"
    assert "NormalisedTorso.units = 32" in (run / "operative_config.gin").read_text()
    # Logs keep the raw reward, which is 1 a step.
    assert all(episode["return"] == episode["length"] for episode in results(run)[1])
    measured = json.loads((run / "interference.json").read_text())
    assert (measured["context_function"], measured["contexts"]) == ("past_ten", ["0", "1"])
