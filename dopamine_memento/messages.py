"""What the library tells its user: errors that they can fix, and notes on the way."""

import difflib
import sys
from collections.abc import Iterable

from tqdm.auto import tqdm


class UserError(Exception):
    """A problem with the input or the machine. Commands print its first line and no traceback."""


def say(message: str) -> None:
    """Prints a line without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the choices nearest to `word`; or nothing."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=3)
    return f" Did you mean {' or '.join(by_folded[n] for n in nearest)}?" if nearest else ""
