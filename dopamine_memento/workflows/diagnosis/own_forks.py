"""A user's own forks: their lines, and the changes that would spoil a comparison."""

from collections.abc import Sequence
from pathlib import Path

from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.setting_kinds import LENGTH
from dopamine_memento.messages import UserError
from dopamine_memento.training.runner import create_runner
from dopamine_memento.training.setup import create_game

_SET_BY_A_DIAGNOSIS = (
    *LENGTH,
    *("Runner.training_steps", "Runner.evaluation_steps", "Runner.learning_check", "Runner.seed"),
    *("Remedies.average", "Remedies.start_step"),
)
_OF_SCORING = ("create_environment_fn", "max_steps_per_episode", "context_fn", "epsilon_eval")


def read_lines(lines: Sequence[str], stored_at: Path | None) -> Config:
    """Lines that came from a diagnosis's own record import only what is known to be the user's."""
    if stored_at:
        return Config().add(gin_files.parse_stored(stored_at, "\n".join(lines)))
    statements = gin_files.parse_lines(lines)
    for macro in (x for x in statements if isinstance(x, gin_files.Macro) and x.preset):
        raise UserError(
            f"Diagnosis.own_forks cannot change the macro {macro.name}. Bind its parameter."
        )
    return Config().add(statements)


def as_lines(change: Config) -> list[str]:
    """With no files among them, so that they mean the same wherever they are read."""
    imports = [f"import {module}" for module in change.imports]
    return [*imports, *(f"{key} = {value!r}" for key, value in change.bindings.items())]


def check_comparable(change: Config, parent: Config) -> None:
    with parent.active():
        create_game(create_runner())
        of_the_game = {key.configurable for key in parent.operative().bindings} - {"Runner"}
    for key, value in change.bindings.items():
        if value == parent.bindings.get(key, ...):
            continue
        if str(key) in _SET_BY_A_DIAGNOSIS or key.configurable in ("Fork", "Memento"):
            raise UserError(f"the diagnosis itself sets {key}.")
        if key.parameter in _OF_SCORING or key.configurable in of_the_game:
            raise UserError(f"with another {key}, its scores could not be compared with the rest.")
    if all(value == parent.bindings.get(key, ...) for key, value in change.bindings.items()):
        raise UserError("it changes nothing, since the parent has these settings.")
