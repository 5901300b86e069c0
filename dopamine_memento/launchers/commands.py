"""Each command's flags and its call into the library, which loads only once the flags are good."""

from collections.abc import Callable
from typing import NamedTuple

from absl import flags

import dopamine_memento


class Command(NamedTuple):
    summary: str
    flag_names: tuple[str, ...]
    run: Callable[[flags.FlagValues], None]


def define_flags() -> flags.FlagValues:
    """A registry of our own, so that nothing clashes with a user's flags or a notebook's."""
    values = flags.FlagValues()
    own = {"flag_values": values, "module_name": __name__}
    for define, name, default, text in (
        (flags.DEFINE_string, "base_dir", None, "Directory of the run or experiment. Required."),
        (flags.DEFINE_multi_string, "gin_files", [], "A gin file, yours or shipped. Repeatable."),
        (flags.DEFINE_multi_string, "gin_bindings", [], "A gin binding. Repeatable; later wins."),
        (flags.DEFINE_integer, "num_episodes", 30, "How many episodes to play (default 30)."),
        (flags.DEFINE_string, "snapshot", None, "A snapshot file to start from."),
        (flags.DEFINE_bool, "from_game_start", False, "Start a Memento run at the game's start."),
        (flags.DEFINE_string, "video", None, "An MP4 file to record one episode in."),
    ):
        define(name, default, text, **own)  # type: ignore[operator]
    return values


def _train(values: flags.FlagValues) -> None:
    dopamine_memento.train(values.base_dir, values.gin_files, values.gin_bindings)


def _experiment(values: flags.FlagValues) -> None:
    from dopamine_memento.reports.findings import summarize

    result = dopamine_memento.run_experiment(values.base_dir, values.gin_files, values.gin_bindings)
    print(f"\n{summarize(result)}\n\nCurves: {result.layout.curves}")


def _evaluate(values: flags.FlagValues) -> None:
    from dopamine_memento.reports import statistics

    episodes = dopamine_memento.evaluate(
        **{name: values[name].value for name in COMMANDS["evaluate"].flag_names}
    )
    returns = episodes["return"]
    print(
        f"Mean return of {len(episodes)} episodes: {statistics.mean(returns.to_numpy()).show()} "
        f"(lowest {returns.min():g}, highest {returns.max():g}, mean start score "
        f"{episodes['start_score'].mean():g}, mean length {episodes['length'].mean():.0f} steps)"
    )
    if values.video:
        print(f"Video: {values.video}")


_GIN_FLAGS = ("base_dir", "gin_files", "gin_bindings")

COMMANDS = {
    "train": Command("Trains or resumes one run.", _GIN_FLAGS, _train),
    "experiment": Command(
        "Runs or resumes a parent, its Memento stages and their controls.", _GIN_FLAGS, _experiment
    ),
    "evaluate": Command(
        "Scores a run's newest checkpoint, and records video.",
        ("base_dir", "gin_bindings", "num_episodes", "snapshot", "from_game_start", "video"),
        _evaluate,
    ),
}
