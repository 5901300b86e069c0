"""What the library tells its user: errors that they can fix, and notes on the way."""

import contextlib
import difflib
import re
import signal
import sys
from collections.abc import Iterable, Iterator

from tqdm.auto import tqdm

INTERRUPTED = 130  # The exit code.
# Why the parts that the active configuration has built do not read some of their parameters.
ignored_parameters: dict[str, str] = {}


class UserError(Exception):
    """A problem with the input or the machine. Commands print its first line and no traceback."""


def ignore(configurable: str, *parameters: str, because: str) -> None:
    """Has a command refuse these gin parameters, if the user has bound them."""
    ignored_parameters.update({f"{configurable}.{name}": because for name in parameters})


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Schedulers often send it twice.
    raise KeyboardInterrupt


@contextlib.contextmanager
def exit_plainly() -> Iterator[None]:
    """Ends a command on a known failure with one line, and on SIGTERM as on Ctrl-C."""
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    except (UserError, OSError) as error:
        # Gin appends lines about its own call stack.
        sys.exit(f"Error: {str(error).splitlines()[0]}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0]
        sys.exit(f"Error: Out of memory. Lower the batch size, lanes or network. ({cause})")
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(INTERRUPTED)


def cause_in(output: str) -> str:
    """The line of a failed process's output that says why."""
    # JAX ends a traceback with a note on its own frames.
    text = re.sub(r"\n-+\nFor simplicity, JAX .*", "", output).strip()
    return text.rpartition("\n")[2].removeprefix("Error: ") or "it ended without a word"


def say(message: str) -> None:
    """Prints a line without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the choices nearest to `word`; or nothing."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(by_folded[n] for n in nearest)}?" if nearest else ""
