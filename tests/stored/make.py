"""Writes the tiny runs of the current format, unless they exist."""

import os
import shutil
from pathlib import Path

import dopamine_memento as dm
from dopamine_memento.store.storage import FORMAT_VERSION
from tests.helpers import SMALL_RAINBOW, TINY_ATARI, policy_bindings

TINIER = [
    *TINY_ATARI,
    "create_torso.width = 0.06",
    "SmallTorso.dense_units = 4",
    "JaxRainbowAgent.num_atoms = 5",
    "JaxRainbowAgent.min_replay_history = 100",
    "Runner.num_envs = 1",
    "Runner.num_iterations = 1",
    "Runner.training_steps = 300",
    "Runner.max_steps_per_episode = 140",
    "Experiment.num_episodes = 2",
    "Interference.num_updates = 2",
    "Interference.min_transitions = 4",
    "Interference.min_probes = 4",
]

if __name__ == "__main__":
    (folder := Path(__file__).with_name(f"format_{FORMAT_VERSION}")).mkdir()
    os.chdir(folder)
    dm.run_experiment("experiment", SMALL_RAINBOW, TINIER)
    dm.train("ppg", [], policy_bindings("Chain", "ppg", Runner__num_iterations=1))
    dm.load_policy("experiment").save("relay.npz")
    # Nothing reads these back.
    for path in [*Path().rglob("tensorboard"), *Path().rglob("report_files")]:
        shutil.rmtree(path)
    for pattern in ("report.html", "curves.png", ".lock"):
        for path in Path().rglob(pattern):
            path.unlink()
