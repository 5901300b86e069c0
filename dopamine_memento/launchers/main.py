"""`dopamine-memento COMMAND`: parses the command line, and turns known failures into one line."""

import sys
from collections.abc import Sequence

from absl import flags

from dopamine_memento.launchers.commands import COMMANDS, Command, define_flags
from dopamine_memento.messages import UserError, exit_plainly, suggest

_HELP_FLAGS = {"--help", "-help", "-h", "--helpshort", "--helpfull"}


def _parse(name: str, command: Command, arguments: Sequence[str]) -> flags.FlagValues:
    values = define_flags()
    for foreign in set(values) - set(command.flag_names):
        delattr(values, foreign)
    try:
        _, *stray = values([name, *arguments])
    except flags.Error as error:
        raise UserError(f"{error} (see `dopamine-memento {name} --help`)") from None
    if stray:
        raise UserError(f"Unexpected argument {stray[0]!r}. Each value needs its own flag.")
    if "base_dir" in values and not values.base_dir:
        raise UserError("--base_dir is required.")
    return values


def run(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in _HELP_FLAGS:
        print("Usage: dopamine-memento COMMAND [--help]\n")
        for name, command in COMMANDS.items():
            print(f"  {name:<14}{command.summary}")
        return
    name, *rest = arguments
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}.{suggest(name, COMMANDS)}")
    command = COMMANDS[name]
    if _HELP_FLAGS.intersection(rest):
        print(f"Usage: dopamine-memento {name} FLAGS\n\n{command.summary}\n")
        for flag in command.flag_names:
            print(f"  --{flag:<17}{define_flags()[flag].help}")
    else:
        command.run(_parse(name, command, rest))


def main() -> None:
    with exit_plainly():
        run(sys.argv[1:])
