"""Times a report on made-up logs: `python -m tests.large_report DIRECTORY`.

They are of 60 games, two variants and five seeds, with probes in each of 200 iterations.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import dopamine_memento as dm
from dopamine_memento.envs.games import ATARI_GAMES
from dopamine_memento.reports.results import PROBES
from tests.test_reports import fake_run


def make_run(path, game, width, seed, rng):
    returns = np.linspace(0, 100 * width, 200) + rng.normal(0, 5, 200)
    fake_run(path, game, returns.tolist(), seed, settings=f"create_torso.width = {width}")
    rows = [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]
    for row in rows:
        shapes = {"relative_change": (8, 8), "gradient_cosines": (8, 8), "control": 8}
        row |= {f"probe_{name}": rng.random() for name in PROBES}
        row["probe_matrices"] = {
            name: rng.random(shape).tolist()
            for name, shape in (shapes | {"loss_before": 8}).items()
        } | {"contexts": [str(k) for k in range(8)]}
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
    for game, width, seed in np.ndindex(60, 2, 5) if not folder.exists() else ():
        make_run(folder / f"{game}_{width}_{seed}", ATARI_GAMES[game], 1 + width, seed, rng)
    began, cpu = time.monotonic(), time.process_time()
    dm.write_report(folder)
    print(f"{time.monotonic() - began:.0f} s, with {time.process_time() - cpu:.0f} s of CPU time")
