"""Which Python files may run: the user's own, and never those that came with a stored run."""

import os
import sys
from pathlib import Path


def child_environment(**variables: str) -> dict[str, str]:
    """For a new interpreter that must find the libraries that this one does.

    The working directory is left out, since a file there could pass for an optional library.
    """
    folders = [path for path in map(os.path.realpath, sys.path) if path != os.getcwd()]
    search_path = os.pathsep.join([*folders, str(Path(__file__).parents[1])])
    return os.environ | variables | {"PYTHONPATH": search_path}
