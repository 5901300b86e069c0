import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Makes compiling cheap, here and in child processes. JAX reads this when it is imported."""
    if config.option.markexpr == "not slow":  # Long runs repay the optimiser's time.
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="compiled-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin.
    gc.set_threshold(100_000)  # Tracing makes many objects, and each collection walks JAX's caches.


def _fail_if_skipped_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI skips nothing. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder into which the project's wheel is installed."""
    from tests.helpers import ROOT, run_python  # It imports JAX, so it must follow the settings.

    path = tmp_path_factory.mktemp("wheel")
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, path / "source", ignore=ignored)
    run_python("-m", "pip", "install", "--no-deps", "--target", path / "site", source, check=True)
    return path / "site"


@pytest.fixture
def optimised():
    """For a test that computes for longer than it compiles."""
    import jax

    before = jax.config.read(name := "jax_disable_most_optimizations")
    jax.config.update(name, False)
    yield
    jax.config.update(name, before)


@pytest.fixture(scope="module")
def stand_in_figure_files():
    """For modules that never open a report's figures. Those are still drawn and laid out."""
    with pytest.MonkeyPatch.context() as patch:
        chart = "dopamine_memento.reports.figures.style.Chart"
        patch.setattr(f"{chart}.savefig", lambda _, path, **options: path.write_text("A figure"))
        yield
