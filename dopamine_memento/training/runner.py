"""Dopamine's iterations: train, evaluate, log, save."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from tqdm.auto import tqdm

from dopamine_memento.interfaces import Episode, Snapshot, State, Stateful, Step
from dopamine_memento.messages import say
from dopamine_memento.training import logs
from dopamine_memento.training.checkpoints import Checkpoint, Checkpoints
from dopamine_memento.training.evaluation import play_rounds
from dopamine_memento.training.log_reading import read_metrics, read_rows
from dopamine_memento.training.loop import Rounds, train_rounds
from dopamine_memento.training.profiling import profiled
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.run_directory import RunDirectory
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stopping import stop_requests
from dopamine_memento.training.weights import save_weights


class Tracker(Stateful, Protocol):
    """Follows the training episodes; its state is saved with each checkpoint."""

    def track(self, episodes: Sequence[Episode]) -> None: ...

    def end_iteration(self) -> None: ...


def long_episodes_are_missing(step: Step, total_steps: int) -> bool:
    """Whether the episodes that have ended are only the short ones, whose mean would mislead.

    That is so while episodes that have lasted for most of the run hold over 5% of its steps.
    """
    ages = step.episode_step[~step.is_last]
    return bool(ages[ages > total_steps / len(step.is_last) / 2].sum() > 0.05 * total_steps)


class Runner:
    """Lanes play on across iterations: an episode counts in the iteration in which it ends."""

    def __init__(
        self,
        setup: Setup,
        directory: RunDirectory,
        trackers: Mapping[str, Tracker],
        start_states: Sequence[Snapshot],
    ) -> None:
        self._setup = setup
        self._settings = setup.settings
        self._directory = directory
        self._trackers = trackers
        self._start_states = start_states
        self._checkpoints = Checkpoints(directory.checkpoints)
        self._progress = Progress()

    def run(self, on_ready: Callable[[], None]) -> None:
        """Trains to the configured end. On Ctrl-C or SIGTERM, saves and raises an interrupt.

        `on_ready` is called once all that was stored has been read without fault.
        """
        with contextlib.ExitStack() as resources:
            self._envs = resources.enter_context(self._setup.open_training_envs())
            if self._settings.evaluation_steps:
                self._eval_envs = resources.enter_context(self._setup.open_evaluation_envs())
            self._begin()
            log = logs.Logs(self._directory, self._progress.iterations)
            resources.callback(log.close)
            on_ready()
            self._rounds = resources.enter_context(contextlib.closing(self._open_rounds()))
            self._is_asked_to_stop = resources.enter_context(stop_requests())
            self._bar = resources.enter_context(self._open_bar())
            is_finished = self._progress.steps == self._progress.first_step and self._ended_by()
            while not is_finished:
                self._run_iteration(log)
                if not (is_finished := self._ended_by()):
                    self._stop_if_asked()
        if not self._setup.agent.updates:
            say("The run ended before the agent's first update.")
        if self._setup.check:
            say(self._setup.check.verdict(read_metrics(self._directory)[-1]))

    @property
    def _parts(self) -> dict[str, Stateful]:
        return {"agent": self._setup.agent, "envs": self._envs, **self._trackers}

    def _begin(self) -> None:
        setup = self._setup
        step = self._envs.restart(setup.seed(Stream.TRAINING_LANES), self._start_states)
        if self._checkpoints.paths():
            self._checkpoints.read_newest(self._restore)
            say(f"Resuming at step {self._progress.steps:,}.")
        else:
            setup.agent.observe(step, np.zeros(self._envs.num_lanes))

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._progress = self._reopened(Progress.at(checkpoint))
        self._setup.weights = checkpoint.weights(self._setup.weights)
        checkpoint.fill(self._setup.agent.experience)
        for name, part in self._parts.items():
            part.set_state(checkpoint.state(name))
        self._checkpoints.continue_from(checkpoint)

    def _reopened(self, progress: Progress) -> Progress:
        """Format 1 closed an iteration that a budget had cut short. It goes on from its logs."""
        is_cut = progress.first_step < progress.iterations * self._settings.training_steps
        if not is_cut or progress.ended_by(self._settings) or progress.steps > progress.first_step:
            return progress
        iteration = progress.iterations - 1
        before = [{}, *read_metrics(self._directory)][iteration]
        episodes = read_rows(self._directory.episodes)
        return dataclasses.replace(
            progress,
            iterations=iteration,
            first_step=before.get("agent_steps", 0),
            first_second=before.get("training_seconds", 0.0),
            episodes=[e for e in episodes if (e["phase"], e["iteration"]) == ("train", iteration)],
        )

    def _save(self) -> None:
        progress, setup = self._progress, self._setup
        states = {name: part.get_state() for name, part in self._parts.items()}
        states["progress"] = vars(progress)
        self._checkpoints.save(
            progress.iterations, progress.steps, setup.weights, states, setup.agent.experience
        )

    def _ended_by(self) -> str | None:
        return self._progress.ended_by(self._settings)

    def _run_iteration(self, log: logs.Logs) -> None:
        self._train()
        evaluated, eval_metrics = self._evaluate() if self._settings.evaluation_steps else ([], {})
        progress, agent = self._progress, self._setup.agent
        episodes = progress.episodes + evaluated
        steps, seconds = progress.steps, progress.seconds
        passed = bool(self._setup.check and self._setup.check.passes(eval_metrics))
        # A budget leaves its iteration open, so that the run can go on as if it had never ended.
        stays_open = not passed and self._ended_by() in ("step_budget", "time_budget")
        if stays_open:
            self._save()
        self._progress = Progress(progress.iterations + 1, steps, seconds, passed, steps, seconds)
        summary = agent.pop_summary()
        sampling = summary.pop("sampling", None)
        metrics = {
            "iteration": progress.iterations,
            "agent_steps": steps,
            "frames": steps * self._setup.game.spec.frames_per_step,
            "updates": agent.updates,
            "training_seconds": seconds,
            **logs.phase_metrics(
                "train",
                progress.episodes,
                steps - progress.first_step,
                seconds - progress.first_second,
            ),
            "train_loss": None,
            **{f"train_{name}": value for name, value in summary.items()},
            **eval_metrics,
        }
        if long_episodes_are_missing(self._envs.current_step(), steps):
            metrics |= {"train_average_return": None, "train_average_length": None}
        if (ended_by := self._ended_by()) not in (None, "num_iterations"):
            metrics["ended_by"] = ended_by
        log.write(metrics, episodes, sampling)
        for tracker in self._trackers.values():
            tracker.end_iteration()
        period = self._settings.keep_policy_period
        if period and self._progress.iterations % period == 0:
            save_weights(self._directory.policy_path(progress.iterations), self._setup.weights)
        if not stays_open:
            self._save()
        self._announce(metrics, episodes)

    def _train(self) -> None:
        progress = self._progress
        goal = (progress.iterations + 1) * self._settings.training_steps
        began = time.monotonic() - progress.seconds
        while progress.steps < goal and not self._ended_by():
            self._stop_if_asked()
            steps, episodes = next(self._rounds)
            progress.steps += steps
            progress.seconds = time.monotonic() - began
            self._bar.update(steps)
            if episodes:
                progress.episodes += [
                    logs.episode_row("train", progress.iterations, episode) for episode in episodes
                ]
                for tracker in self._trackers.values():
                    tracker.track(episodes)
                recent = np.mean([row["return"] for row in progress.episodes[-20:]])
                self._bar.set_postfix_str(f"score {recent:.1f}", refresh=False)

    def _evaluate(self) -> tuple[list[State], State]:
        iteration, began = self._progress.iterations, time.monotonic()
        rows: list[State] = []
        for _, episodes in play_rounds(
            self._eval_envs,
            self._setup.agent.policy,
            self._setup.seed(Stream.EVALUATION, iteration),
            self._start_states,
            wants_more=lambda _, steps: steps < self._settings.evaluation_steps,
        ):
            self._stop_if_asked()
            rows += [logs.episode_row("eval", iteration, episode) for episode in episodes]
        steps = sum(row["length"] for row in rows)
        return rows, logs.phase_metrics("eval", rows, steps, time.monotonic() - began)

    def _stop_if_asked(self) -> None:
        if self._is_asked_to_stop():
            self._save()
            say(f"Saved at step {self._progress.steps:,}. Run the same command again to resume.")
            raise KeyboardInterrupt

    def _open_rounds(self) -> Rounds:
        agent, steps = self._setup.agent, self._settings.profile_steps
        rounds = train_rounds(self._envs, agent, self._setup.rewards)
        return profiled(rounds, agent, steps, self._directory.tensorboard) if steps else rounds

    def _open_bar(self) -> tqdm:
        return tqdm(
            total=self._settings.total_steps,
            initial=self._progress.steps,
            unit=" steps",
            unit_scale=True,
            smoothing=0.02,
            leave=False,
            disable=None,  # In a log file, the line per iteration says the same.
        )

    def _announce(self, metrics: State, episodes: Sequence[State]) -> None:
        def score(phase: str) -> str:
            value = metrics[f"{phase}_average_return"]
            return "none (too few episodes have ended)" if value is None else f"{value:.2f}"

        speed = metrics["train_average_steps_per_second"] or np.inf
        left = (
            0 if self._ended_by() else (self._settings.total_steps - metrics["agent_steps"]) / speed
        )
        evaluation = f", evaluation {score('eval')}" if "eval_episodes" in metrics else ""
        say(
            f"Iteration {metrics['iteration'] + 1}/{self._settings.num_iterations}: "
            f"score {score('train')}{evaluation}, {speed:,.0f} steps/s, "
            f"{tqdm.format_interval(left)} of training left"
        )
        if any("score_wraps" in episode for episode in episodes):
            say("The game's score counter rolled over; returns hold the true score.")
        if metrics.get("ended_by", "").endswith("_budget"):
            say(f"Training ends here: its {metrics['ended_by'].replace('_', ' ')} is spent.")
