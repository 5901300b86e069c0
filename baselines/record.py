"""Adds a finished run to this folder: python baselines/record.py RUN_DIR NAME [options]."""

import argparse
import json
from pathlib import Path

import dopamine_memento
from dopamine_memento.reports.results import Run
from dopamine_memento.store import storage

CURVE = ["frames", "train_average_return", "eval_average_return"]
FINAL_EPISODES = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("name")
    for option in ("--command", "--commit", "--hardware"):
        parser.add_argument(option, required=True)
    parser.add_argument("--wall_seconds", type=int, required=True)
    options = vars(parser.parse_args())
    run, name = Run(options.pop("run_dir")), options.pop("name")
    if not run.finished:
        parser.error("the run is unfinished")
    final = dopamine_memento.evaluate(run.directory.path, num_episodes=FINAL_EPISODES)
    curve = run.metrics[CURVE].dropna(axis=1, how="all").round(2)
    record = {
        "format_version": storage.FORMAT_VERSION,
        "game": run.game,
        "seed": run.manifest["seed"],
        **options,
        "final_evaluation_return": round(final["return"].mean(), 2),
        "curve": {column: json.loads(curve[column].to_json(orient="values")) for column in curve},
    }
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    Path(__file__).with_name(f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
