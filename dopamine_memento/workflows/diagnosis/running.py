"""Runs a diagnosis's jobs: in this process, side by side on this machine, or on Ray."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from pathlib import Path

import jax

from dopamine_memento import devices, machine
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.setting_kinds import RESOURCES
from dopamine_memento.messages import UserError, say
from dopamine_memento.store import storage
from dopamine_memento.store.run_directory import RunDirectory, SweepLayout
from dopamine_memento.workflows.diagnosis.jobs import BY_COMMAND
from dopamine_memento.workflows.diagnosis.plan import Plan
from dopamine_memento.workflows.sweep import executors, sizing
from dopamine_memento.workflows.sweep.grid import Point, Resources, Sweep, read_job
from dopamine_memento.workflows.sweep.job import Job, Memory

_NOT_MEASURED = Memory(0, 0, 0, (), 0)


def _has_room_for_one(resources: Resources) -> bool:
    """Whether this process has just what a single job would be given."""
    if resources.use_gpus not in (None, devices.has_accelerator()):
        return False
    if devices.has_accelerator():
        return jax.default_backend() == "tpu" or jax.local_device_count() == 1
    return machine.usable_cores() < 2 * (resources.cores_per_run or 1)


class Workforce:
    def __init__(self, plan: Plan, base_dir: Path, ray_address: str | None) -> None:
        self._plan, self._layout, self._ray_address = plan, SweepLayout(base_dir), ray_address
        if ray_address:
            executors.import_ray(ray_address)

    def job(self, run: RunDirectory, command: str, config: Config, rests_on: object = None) -> Job:
        """Writes its gin file. It is done anew if that, or all else that it `rests_on`, changes."""
        config = config.set({"Diagnosis.num_episodes": self._plan.settings.num_episodes})
        free = (*RESOURCES, "Fork.parent_dir")
        asked = sorted(item for item in config.bindings.items() if str(item[0]) not in free)
        digest = hashlib.sha256(repr([command, asked, rests_on]).encode()).hexdigest()
        layout, name = self._layout, run.path.relative_to(self._layout.path).as_posix()
        layout.config(name).parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(layout.config(name), config.to_text())
        return Job(layout, name, command, False, digest, _NOT_MEASURED, Path.cwd())

    def run(self, jobs: Sequence[Job], tell: Callable[[str], None] = say) -> dict[str, str]:
        """Returns why any of them failed, by name."""
        failures, left = {}, [job for job in jobs if not job.is_finished]
        with contextlib.closing(self._outcomes(jobs, left)) as outcomes:
            for number, (job, cause) in enumerate(outcomes, len(jobs) - len(left) + 1):
                if cause:
                    failures[job.name] = cause.splitlines()[0]
                    say(f"{job.name} failed; see {job.layout.log(job.name)}.")
                elif len(jobs) > 1:
                    tell(f"[{number}/{len(jobs)}] {job.name} finished.")
        return failures

    @functools.cached_property
    def _memory(self) -> Memory | None:
        """Of the largest job; or None, if jobs run in this process."""
        if not self._ray_address and _has_room_for_one(self._plan.resources):
            return None
        points = [Point(name, {}, x.config, Sweep()) for name, x in self._plan.trials.items()]
        try:
            sizes = [needs.memory for needs in sizing.measure(points)]
        except UserError as error:
            # This process has built them, so they use parts that only it knows, as in a notebook.
            problem = f"Another process cannot build the forks ({str(error).splitlines()[0]})"
            if self._ray_address:
                raise UserError(f"{problem}.") from None
            say(f"{problem}, so they will run here, one by one.")
            return None
        return max(sizes, key=lambda size: size.total_bytes(1, on_cpu=True))

    def _outcomes(
        self, jobs: Sequence[Job], left: Sequence[Job]
    ) -> Generator[tuple[Job, str | None]]:
        if not (left and self._memory):
            yield from ((job, _run_here(job)) for job in left)
            return
        resources = self._plan.resources
        jobs, left = (
            [dataclasses.replace(j, memory=self._memory) for j in x] for x in (jobs, left)
        )
        with (
            executors.on_ray(left, resources, self._ray_address)
            if self._ray_address
            else executors.on_this_machine(left, resources, executors.place_here(jobs, resources))
        ) as results:
            by_result = dict(zip(results, left, strict=True))
            for result in futures.as_completed(results):
                yield by_result[result], executors.failure_of(result)


def _run_here(job: Job) -> str | None:
    layout, directory = job.layout, RunDirectory(job.layout.path / job.name)
    layout.receipt(job.name).unlink(missing_ok=True)
    with layout.log(job.name).open("a") as log, contextlib.redirect_stderr(log):
        try:
            BY_COMMAND[job.command](directory, read_job(layout, job.name))
        except UserError as error:
            say(f"Error: {error}")
            return str(error)
    storage.write_text(layout.receipt(job.name), job.digest)
    return None
