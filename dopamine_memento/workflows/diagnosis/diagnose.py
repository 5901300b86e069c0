"""`diagnose`: the parent, its forks, the best agent and the verdict, in one resumable go."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento.config.configuration import Config
from dopamine_memento.config.gin_files import import_named
from dopamine_memento.messages import UserError
from dopamine_memento.reports.diagnosis import DiagnosisResult
from dopamine_memento.reports.page import PAGE, write_report
from dopamine_memento.reports.verdict import judge
from dopamine_memento.store import copies, storage
from dopamine_memento.store.run_directory import (
    DiagnosisLayout,
    RunDirectory,
    check_unclaimed,
    locked,
    records_in,
)
from dopamine_memento.training.stored_run import StoredRun, config_at
from dopamine_memento.user_code import libraries_only
from dopamine_memento.workflows.diagnosis.estimate import estimate
from dopamine_memento.workflows.diagnosis.plan import Plan, plan_diagnosis
from dopamine_memento.workflows.diagnosis.running import Workforce
from dopamine_memento.workflows.diagnosis.search import Search


def diagnose(
    base_dir: str | Path,
    gin_files: Sequence[str | Path] = (),
    gin_bindings: Sequence[str] = (),
    dry_run: bool = False,
    ray_address: str | None = None,
) -> DiagnosisResult | pd.DataFrame:
    """Runs or resumes the diagnosis in `base_dir`, here or on the Ray cluster at `ray_address`.

    Without gin files, an existing diagnosis goes on with its own configuration and the bindings.
    A `dry_run` writes nothing, and returns the frames, minutes and disk of the parent and forks.
    """
    layout = DiagnosisLayout(Path(base_dir).expanduser().absolute())
    with libraries_only(layout.exists):
        import_named(gin_files, gin_bindings)
        base = config_at(layout.path) if layout.exists and not gin_files else Config()
        config = base.extend(gin_files, gin_bindings)
        if dry_run:
            return estimate(_checked_plan(layout, config))
        return diagnose_with(layout, config, ray_address)


def diagnose_with(
    layout: DiagnosisLayout, config: Config, ray_address: str | None = None
) -> DiagnosisResult:
    plan = _checked_plan(layout, config)
    workforce = Workforce(plan, layout.path, ray_address)
    with locked(layout.path):
        storage.write_text(layout.config, plan.whole.to_text())
        layout.forks.mkdir(exist_ok=True)
        if plan.existing and not layout.parent.exists:
            copies.copy_run(plan.existing.directory.path, layout.parent.path)
        storage.write_json(layout.record, judge(Search(layout, plan, workforce).measure()))
        write_report(layout.path)
    return DiagnosisResult(layout.path)


def _checked_plan(layout: DiagnosisLayout, config: Config) -> Plan:
    if RunDirectory(layout.path).exists:
        raise UserError(
            f"{layout.path} is a run. To diagnose it, bind Diagnosis.parent_dir to it, and choose "
            "a new base_dir."
        )
    if not layout.exists:
        own = [layout.config, layout.forks, layout.jobs, layout.path / PAGE]
        runs = [layout.parent.path, layout.best.path]
        check_unclaimed(layout.path, [*records_in(layout.path), *own, *runs])
    plan = plan_diagnosis(config, layout if layout.exists else None)
    if plan.existing:
        if layout.path.resolve().is_relative_to(plan.existing.directory.path.resolve()):
            raise UserError("The base_dir must lie outside the parent, which is only read.")
    elif layout.parent.config.exists():
        (parent := StoredRun(layout.parent.path)).check_same_run(plan.parent)
        parent.check_not_longer_than(plan.parent)
    return plan
