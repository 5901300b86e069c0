"""What a diagnosis's jobs do. Each trains its run if need be, and leaves its scores in it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import gin
import numpy as np

from dopamine_memento.agents import schedules
from dopamine_memento.agents.agent import Agent, FrozenPolicy
from dopamine_memento.config.configuration import Config
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Episode, State, Step, Tree
from dopamine_memento.memento import plateaus
from dopamine_memento.memento.forks import version_of
from dopamine_memento.messages import UserError
from dopamine_memento.remedies.late_game import choose_handover, handover_range
from dopamine_memento.store import storage
from dopamine_memento.store.checkpoints import Checkpoint
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.store.weights import arrange, read_arrays
from dopamine_memento.training.evaluation import Watcher, play_episodes
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun
from dopamine_memento.workflows.diagnosis.late_weights import late_weight_paths
from dopamine_memento.workflows.train import train_with

# A single agent's score has no replicates to steady it, so it gets more episodes.
_MORE_FOR_ONE_AGENT = 4


class _Scorer:
    """Plays whole games. Each call has a random stream of its own, and none is `evaluate`'s."""

    def __init__(self, setup: Setup, checkpoint: Checkpoint, envs: EnvPool, calls: int) -> None:
        self.agent, self.checkpoint = setup.agent, checkpoint
        self._setup, self._envs, self._calls = setup, envs, calls

    def play(self, params: Tree, count: int, *watchers: Watcher) -> list[float]:
        self._calls += 1
        seed = self._setup.seed(Stream.SCORING, self._calls)
        episodes = play_episodes(
            self._envs, lambda s: FrozenPolicy(self.agent, params, s), seed, [], count, *watchers
        )
        return [episode.score for episode in episodes]


@contextlib.contextmanager
def _scoring(directory: RunDirectory, job: Config, first_stream: int = 0) -> Iterator[_Scorer]:
    with StoredRun(directory.path).restored(job.without("Diagnosis")) as (setup, checkpoint):
        runner = setup.runner
        lanes = min(job.get("Diagnosis.num_episodes"), max(runner.num_envs, runner.num_eval_envs))
        with setup.open_evaluation_envs(lanes) as envs:
            yield _Scorer(setup, checkpoint, envs, first_stream)


def survey_parent(directory: RunDirectory, job: Config) -> None:
    """Also finds where its games could be split in two."""
    contexts: list[np.ndarray] = []

    def note_contexts(step: Step, episodes: Sequence[Episode]) -> None:
        contexts.append(step.context[~step.is_last])

    count = _MORE_FOR_ONE_AGENT * job.get("Diagnosis.num_episodes")
    with _scoring(directory, job, first_stream=200) as scorer:
        _check_can_learn(scorer.agent)
        returns = scorer.play(scorer.agent.weights.params, count, note_contexts)
        kept = plateaus.from_state(scorer.checkpoint.state(plateaus.CHECKPOINT_PART))
    seen = np.concatenate(contexts)
    storage.write_json(
        directory.scores,
        {
            "of": version_of(StoredRun(directory.path)),
            "episodes": returns,
            "handover": choose_handover(seen, kept),
            "handover_range": handover_range(seen),
        },
    )


def _check_can_learn(agent: Agent) -> None:
    if gin.get_bindings("create_optimizer").get("learning_rate") == 0 or schedules.is_spent(agent):
        raise UserError(
            "The learning rate has come to 0, so no fork could learn. Diagnose a parent whose "
            "schedule goes on."
        )


def train_parent(directory: RunDirectory, job: Config) -> None:
    train_with(directory, job.without("Diagnosis"))
    survey_parent(directory, job)


def train_fork(directory: RunDirectory, job: Config) -> None:
    train_with(directory, job.without("Diagnosis"))
    count = job.get("Diagnosis.num_episodes")
    with _scoring(directory, job) as scorer:
        params, paths = scorer.agent.weights.params, late_weight_paths(directory)
        late = [*(arrange(read_arrays(path), params, path) for path in paths), params]
        scores: State = {
            "late": [scorer.play(weights, math.ceil(count / len(late))) for weights in late],
            "plain": scorer.play(params, count),
            "averaged": scorer.play(scorer.agent.average, count),
        }
    storage.write_json(directory.scores, scores)


def score_best(directory: RunDirectory, job: Config) -> None:
    """On other episodes than those by which it was chosen, which flatter it."""
    count = _MORE_FOR_ONE_AGENT * job.get("Diagnosis.num_episodes")
    with _scoring(directory, job, first_stream=100) as scorer:
        returns = scorer.play(scorer.agent.average or scorer.agent.weights.params, count)
    storage.write_json(directory.scores, {"episodes": returns})


BY_COMMAND: dict[str, Callable[[RunDirectory, Config], None]] = {
    job.__name__: job for job in (survey_parent, train_parent, train_fork, score_best)
}
