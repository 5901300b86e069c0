"""Each command's flags and its call into the library, which loads only once the flags are good."""

import re
from collections.abc import Callable
from typing import NamedTuple

from absl import flags

import dopamine_memento
from dopamine_memento.messages import UserError

_FLAGS: dict[str, tuple[Callable[..., object], object, str]] = {
    "base_dir": (flags.DEFINE_string, None, "Directory to work in. Required."),
    "gin_files": (flags.DEFINE_multi_string, [], "A gin file, yours or shipped. Repeatable."),
    "gin_bindings": (flags.DEFINE_multi_string, [], "A gin binding. Repeatable; later ones win."),
    "num_episodes": (flags.DEFINE_integer, 30, "How many episodes to play (default 30)."),
    "snapshot": (flags.DEFINE_string, None, "A snapshot file to start from."),
    "from_game_start": (flags.DEFINE_bool, False, "Start a Memento run at the game's start."),
    "video": (flags.DEFINE_string, None, "An MP4 file to record one episode in."),
    "iteration": (flags.DEFINE_integer, None, "Use the policy kept at this iteration."),
    "level": (flags.DEFINE_integer, None, "The Procgen level to play."),
    "game_groups": (flags.DEFINE_multi_string, [], "WEIGHT:GAME,GAME for the mean. Repeatable."),
    "groups": (flags.DEFINE_list, [], "Such as emulator,cts (default all but accelerator)."),
    "games": (flags.DEFINE_list, ["Breakout"], "Atari games, with commas (default Breakout)."),
    "seconds": (flags.DEFINE_float, 10, "Roughly how long to measure each rate (default 10)."),
    "dry_run": (flags.DEFINE_bool, False, "Only list the runs, with what they will need."),
    "ray_address": (flags.DEFINE_string, None, "Run on the Ray cluster at HOST:PORT, or 'auto'."),
    "output_dir": (flags.DEFINE_string, None, "Where to write (default BASE_DIR/rlds)."),
    "play_episodes": (flags.DEFINE_integer, None, "Play so many episodes, in place of the replay."),
    "overwrite": (flags.DEFINE_bool, False, "Replace an earlier export."),
    "baseline": (flags.DEFINE_string, None, "A run of the variant to compare the others with."),
    "published": (flags.DEFINE_string, None, "A JSON file of Dopamine's curves, or a folder."),
}


class Command(NamedTuple):
    summary: str
    flag_names: tuple[str, ...]
    run: Callable[[flags.FlagValues], None]


def define_flags() -> flags.FlagValues:
    """A registry of our own, so that nothing clashes with a user's flags or a notebook's."""
    values = flags.FlagValues()
    for name, (define, default, text) in _FLAGS.items():
        define(name, default, text, flag_values=values, module_name=__name__)
    return values


def _arguments(values: flags.FlagValues) -> dict[str, object]:
    """A command's flags, which are named as its function's parameters are."""
    return {name: values[name].value for name in values}


def _train(values: flags.FlagValues) -> None:
    dopamine_memento.train(**_arguments(values))


def _experiment(values: flags.FlagValues) -> None:
    from dopamine_memento.reports.findings import summarize
    from dopamine_memento.reports.page import PAGE

    result = dopamine_memento.run_experiment(**_arguments(values))
    print(f"\n{summarize(result)}\n\nCurves: {result.layout.curves}")
    print(f"Report: {result.layout.path / PAGE}")


def _diagnose(values: flags.FlagValues) -> None:
    result = dopamine_memento.diagnose(**_arguments(values))
    if not values.dry_run:
        return print(f"\n{result}")
    formats = {"frames": "{:,}".format, "minutes": "{:.1f}".format, "disk_gb": "{:.2f}".format}
    print(result.to_string(index=False, formatters=formats))
    print(
        f"In all: {result['frames'].sum():,} frames, about {result['disk_gb'].sum():.2f} GB of "
        f"disk, and about {result['minutes'].sum():.0f} minutes of training if the runs go one by "
        "one. Forks run side by side where they can, and scoring takes extra time."
    )


def _evaluate(values: flags.FlagValues) -> None:
    from dopamine_memento.reports import statistics

    episodes = dopamine_memento.evaluate(**_arguments(values))
    returns = episodes["return"]
    print(
        f"Mean return of {len(episodes)} episodes: {statistics.mean(returns.to_numpy()).show()} "
        f"(lowest {returns.min():g}, highest {returns.max():g}, mean start score "
        f"{episodes['start_score'].mean():g}, mean length {episodes['length'].mean():.0f} steps)"
    )
    if values.video:
        print(f"Video: {values.video}")


def _interference(values: flags.FlagValues) -> None:
    from dopamine_memento.reports.findings import describe_interference, matrix_table
    from dopamine_memento.store.run_directory import SweepLayout

    measured = dopamine_memento.measure_interference(**_arguments(values))
    if SweepLayout(values.base_dir).exists:
        return print(f"Measured {len(measured)} runs. `report` on this directory compares them.")
    print("Change in the loss of each context (columns) after training on one (rows):")
    print(matrix_table(measured).to_string(), *describe_interference(measured), sep="\n")


def _report(values: flags.FlagValues) -> None:
    groups = []
    for text in values.game_groups:
        if not (match := re.fullmatch(r"\s*(\d*\.?\d+)\s*:(.+)", text)):
            raise UserError(f"--game_groups takes WEIGHT:GAME,GAME, not {text!r}.")
        groups.append((float(match[1]), [game.strip() for game in match[2].split(",")]))
    page = dopamine_memento.write_report(**_arguments(values) | {"game_groups": groups})
    print(f"Report: {page}")


def _sweep(values: flags.FlagValues) -> None:
    table = dopamine_memento.run_sweep(**_arguments(values))
    if values.dry_run:
        print(table.to_string(index=False, float_format="{:.2f}".format))
    else:
        print(f"All {len(table)} runs have finished. `report` on this directory compares them.")


def _export(values: flags.FlagValues) -> None:
    print(f"Dataset: {dopamine_memento.export_dataset(**_arguments(values))}")


def _benchmark(values: flags.FlagValues) -> None:
    from dopamine_memento.reports.statistics import format_number

    table = dopamine_memento.benchmark(**_arguments(values))

    def show(value: float) -> str:
        return f"{value:.1e}" if 0 < abs(value) < 0.01 else format_number(value)

    print(table.to_string(index=False, na_rep="", float_format=show))
    if failed := table["name"][table["error"] != ""].tolist():
        raise UserError(f"These parts failed: {'; '.join(failed)}.")


_GIN_FLAGS = ("base_dir", "gin_files", "gin_bindings")

COMMANDS = {
    "train": Command("Trains or resumes one run.", _GIN_FLAGS, _train),
    "experiment": Command(
        "Runs or resumes a parent, Memento, the controls, interference and the report.",
        _GIN_FLAGS,
        _experiment,
    ),
    "diagnose": Command(
        "Finds out why an agent has stalled, and saves a better one.",
        (*_GIN_FLAGS, "dry_run", "ray_address"),
        _diagnose,
    ),
    "evaluate": Command(
        "Scores a run's newest checkpoint, and records video.",
        (
            "base_dir",
            "gin_bindings",
            "num_episodes",
            "snapshot",
            "from_game_start",
            "video",
            "iteration",
            "level",
        ),
        _evaluate,
    ),
    "interference": Command(
        "Measures how learning one part of a game changes the others, in a run or a sweep.",
        (*_GIN_FLAGS, "iteration"),
        _interference,
    ),
    "sweep": Command(
        "Runs or resumes a grid of runs, experiments or diagnoses, here or on Ray.",
        (*_GIN_FLAGS, "dry_run", "ray_address"),
        _sweep,
    ),
    "report": Command(
        "Writes report.html for a run, an experiment, a diagnosis, a sweep or a folder of them.",
        ("base_dir", "baseline", "game_groups", "published"),
        _report,
    ),
    "export": Command(
        "Writes a run's experience as an RLDS dataset.",
        ("base_dir", "output_dir", "play_episodes", "overwrite"),
        _export,
    ),
    "benchmark": Command(
        "Times the product on this machine.", ("groups", "games", "seconds"), _benchmark
    ),
}
