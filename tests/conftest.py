import shutil

import pytest
from hypothesis import settings

from tests.helpers import ROOT, run_python

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder into which the project's wheel is installed."""
    path = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, path / "source", ignore=ignored)
    run_python("-m", "pip", "install", "--no-deps", "--target", path / "site", source, check=True)
    return path / "site"
