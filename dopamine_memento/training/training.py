"""Dopamine's iterations: train, evaluate, log, save."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import numpy as np
from tqdm.auto import tqdm

from dopamine_memento import devices
from dopamine_memento.envs.lane import Starts
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Snapshot, State, Step
from dopamine_memento.messages import UserError, say
from dopamine_memento.store import logs
from dopamine_memento.store.checkpoints import Checkpoint, Checkpoints
from dopamine_memento.store.log_reading import read_metrics, read_rows
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.store.weights import save_weights
from dopamine_memento.training.evaluation import play_rounds
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.loop import Rounds, profiled, train_rounds
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stopping import stop_requests

TakeOver = Callable[[EnvPool, Mapping[str, Hook], Checkpoints], None]


def long_episodes_are_missing(step: Step, progress: Progress) -> bool:
    """Whether an iteration has finished only its short episodes, whose mean would mislead."""
    ages, lengths = step.episode_step[~step.is_last], [row["length"] for row in progress.episodes]
    # Episodes that have lasted for most of the run hold over 5% of its steps.
    if ages[ages > progress.steps / len(step.is_last) / 2].sum() > 0.05 * progress.steps:
        return True
    # Or most of the iteration went to episodes that go on, and are far longer already.
    are_few = 0 < sum(lengths) < (progress.steps - progress.first_step) / 2
    return bool(are_few and len(ages) and ages.mean() > 2 * np.mean(lengths))


def _identity(state: Snapshot | None) -> object:
    """The same for a snapshot and for its copy from a checkpoint."""
    return state and (state.step, state.score, state.frames.tobytes())


class Training:
    """A run under way, as hooks see it.

    Lanes play on across iterations: an episode counts in the iteration in which it ends.
    """

    def __init__(
        self,
        setup: Setup,
        directory: RunDirectory,
        hooks: Mapping[str, Hook],
        start_states: Sequence[Snapshot],
        steps_before: int = 0,
        observers: Sequence[Hook] = (),
    ) -> None:
        """`hooks` are by the name of their part of a checkpoint.

        `observers` are hooks without a state. They come first, so the others see what they add.
        """
        self.steps_before = steps_before  # Those of a fork's parent.
        self.last_step = steps_before + setup.runner.planned_steps
        self.agent = setup.agent
        self.directory = directory
        # Where the run's own episodes begin. `None` is the game's start.
        self.start_states: list[Snapshot | None] = list(start_states) or [None]
        self._setup, self._runner, self._hooks = setup, setup.runner, hooks
        self._all_hooks = [*observers, *hooks.values()]
        self._launch_states = start_states
        self._checkpoints = Checkpoints(directory.checkpoints)
        self._progress = Progress()

    @property
    def steps(self) -> int:
        return self.steps_before + self._progress.steps

    def create_rng(self) -> np.random.Generator:
        """A generator that depends on the seed and the step alone, and so survives a resume."""
        return np.random.default_rng(self._setup.seed(Stream.HOOKS, self.steps))

    def set_start_states(
        self,
        states: Sequence[Snapshot | None],
        weights: Sequence[float] | None = None,
        lanes: Sequence[int] | None = None,
    ) -> None:
        """Each later episode begins at a draw from `states`, in proportion to `weights`.

        Those that begin outside `start_states` are logged, but count in no score. If `lanes` are
        given, the other lanes begin where the run's own episodes do.
        """
        shares = np.ones(len(states)) if weights is None else np.array(weights, float)
        if shares.shape != (len(states),) or not (0 < shares.sum() < np.inf and shares.min() >= 0):
            raise UserError("set_start_states needs states, and a weight of 0 or more for each.")
        own = set(map(_identity, self.start_states))
        added = [place for place, state in enumerate(states) if _identity(state) not in own]
        if added and not (self.envs.starts and self.envs.starts.added):
            self._setup.check_environment(launches=True)
        self.envs.set_starts(Starts(list(states), (shares / shares.sum()).tolist(), added, lanes))

    def run(self, on_ready: Callable[[], None], take_over: TakeOver | None = None) -> None:
        """Trains to the configured end. On Ctrl-C or SIGTERM, saves and raises an interrupt.

        `on_ready` is called once all that was stored has been read without fault. A fork without
        a checkpoint of its own begins with `take_over`.
        """
        with contextlib.ExitStack() as resources:
            self.envs = resources.enter_context(self._setup.open_training_envs())
            if self._runner.evaluation_steps:
                self._eval_envs = resources.enter_context(
                    self._setup.open_evaluation_envs(beside=self.envs)
                )
            step = self.envs.restart(self._setup.seed(Stream.TRAINING_LANES), self._launch_states)
            if self._checkpoints.paths():
                self._checkpoints.read_newest(self._restore)
                say(f"Resuming at step {self._progress.steps:,}.")
            elif take_over:
                take_over(self.envs, self._hooks, self._checkpoints)
            else:
                self.agent.observe(step, np.zeros(self.envs.num_lanes))
            log = logs.Logs(self.directory, self._progress.iterations)
            resources.callback(log.close)
            on_ready()
            for hook in self._all_hooks:
                self._call([hook], "start")
                resources.callback(hook.close)
            self._rounds = resources.enter_context(contextlib.closing(self._open_rounds()))
            self._is_asked_to_stop = resources.enter_context(stop_requests())
            self._bar = resources.enter_context(self._open_bar())
            has_ended = self._progress.steps == self._progress.first_step and self._ended_by()
            while not has_ended:
                self._run_iteration(log)
                if not (has_ended := self._ended_by()):
                    self._stop_if_asked()
        if not self.agent.updates:
            say("The run ended before the agent's first update.")
        if self._setup.check:
            say(self._setup.check.verdict(read_metrics(self.directory)[-1]))

    def _call(self, hooks: Iterable[Hook], method: str, *arguments: object) -> None:
        self.agent.weights_were_read = False
        for hook in hooks:
            getattr(hook, method)(self, *arguments)
        if self.agent.weights_were_read:  # The next update must not consume what a hook has kept.
            self.agent.weights = devices.copy(self.agent.weights)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._progress = self._reopened(Progress.at(checkpoint))
        self._setup.weights = checkpoint.weights(self._setup.weight_shapes)
        checkpoint.fill(self.agent.experience)
        self.agent.set_state(checkpoint.state("agent"))
        self.envs.set_state(checkpoint.state("envs"))
        for name, hook in self._hooks.items():
            hook.state = checkpoint.state(name)
        self._checkpoints.continue_from(checkpoint)

    def _reopened(self, progress: Progress) -> Progress:
        """Format 1 closed an iteration that a budget had cut short. It goes on from its logs."""
        is_cut = progress.first_step < progress.iterations * self._runner.training_steps
        if not is_cut or progress.ended_by(self._runner) or progress.steps > progress.first_step:
            return progress
        iteration = progress.iterations - 1
        before = [{}, *read_metrics(self.directory)][iteration]
        episodes = read_rows(self.directory.episodes)
        return dataclasses.replace(
            progress,
            iterations=iteration,
            first_step=before.get("agent_steps", 0),
            first_second=before.get("training_seconds", 0.0),
            episodes=[e for e in episodes if (e["phase"], e["iteration"]) == ("train", iteration)],
        )

    def _save(self) -> None:
        progress, setup = self._progress, self._setup
        states = {name: hook.state for name, hook in self._hooks.items()}
        states |= {"agent": self.agent.get_state(), "envs": self.envs.get_state()}
        states["progress"] = vars(progress)
        self._checkpoints.save(
            progress.iterations, progress.steps, setup.weights, states, setup.agent.experience
        )

    def _ended_by(self) -> str | None:
        return self._progress.ended_by(self._runner)

    def _run_iteration(self, log: logs.Logs) -> None:
        self._train()
        evaluated, eval_metrics = self._evaluate() if self._runner.evaluation_steps else ([], {})
        progress, agent = self._progress, self.agent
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
        if long_episodes_are_missing(self.envs.current_step(), progress):
            metrics |= {"train_average_return": None, "train_average_length": None}
        if (ended_by := self._ended_by()) not in (None, "num_iterations"):
            metrics["ended_by"] = ended_by
        self._call(self._all_hooks, "after_iteration", metrics)
        # A hook's entry may be an array, or the mean of nothing.
        text = json.dumps(metrics, default=lambda value: value.tolist())
        metrics = json.loads(text, parse_constant=lambda _: None)
        log.write(metrics, episodes, sampling)
        period = self._runner.keep_policy_period
        if period and self._progress.iterations % period == 0:
            save_weights(self.directory.policy_path(progress.iterations), self._setup.weights)
        if not stays_open:
            self._save()
        self._announce(metrics, episodes)

    def _train(self) -> None:
        progress = self._progress
        goal = (progress.iterations + 1) * self._runner.training_steps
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
                recent = np.mean([row["return"] for row in progress.episodes[-20:]])
                self._bar.set_postfix_str(f"score {recent:.1f}", refresh=False)
            self._call(self._all_hooks, "after_round", episodes)
        jax.block_until_ready(self.agent.weights)  # The last updates are part of training's time.
        progress.seconds = time.monotonic() - began

    def _evaluate(self) -> tuple[list[State], State]:
        iteration, began = self._progress.iterations, time.monotonic()
        rows: list[State] = []
        for _, episodes in play_rounds(
            self._eval_envs,
            self.agent.policy,
            self._setup.seed(Stream.EVALUATION, iteration),
            self._launch_states,
            wants_more=lambda _, steps: steps < self._runner.evaluation_steps,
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
        agent, steps = self.agent, self._runner.profile_steps
        rounds = train_rounds(self.envs, agent, self._setup.rewards)
        return profiled(rounds, agent, steps, self.directory.tensorboard) if steps else rounds

    def _open_bar(self) -> tqdm:
        return tqdm(
            total=self._runner.total_steps,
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
            0 if self._ended_by() else (self._runner.total_steps - metrics["agent_steps"]) / speed
        )
        evaluation = f", evaluation {score('eval')}" if "eval_episodes" in metrics else ""
        say(
            f"Iteration {metrics['iteration'] + 1}/{self._runner.num_iterations}: "
            f"score {score('train')}{evaluation}, {speed:,.0f} steps/s, "
            f"{tqdm.format_interval(left)} of training left"
        )
        if any("score_wraps" in episode for episode in episodes):
            say("The game's score counter rolled over; returns hold the true score.")
        if metrics.get("ended_by", "").endswith("_budget"):
            say(f"Training ends here: its {metrics['ended_by'].replace('_', ' ')} is spent.")
