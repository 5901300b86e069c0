"""A fork: a new run that goes on from another's checkpoint, with some settings changed."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import gin

from dopamine_memento.agents.agent import Agent
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.config.configuration import Config
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import State, Tree
from dopamine_memento.messages import UserError
from dopamine_memento.store.checkpoints import Checkpoint, Checkpoints
from dopamine_memento.store.weights import arrange, by_name, check_fit
from dopamine_memento.training.hooks import Hook, part_of
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.stored_run import StoredRun

PARENT_DIR = "Fork.parent_dir"


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Fork:
    """Binding this makes a run a fork. It counts its own steps and iterations from 0.

    Args:
        parent_dir: The run whose weights, optimiser, replay and games under way it takes over.
    """

    parent_dir: str | None = None


def open_parent(path: str | None, binding: str = PARENT_DIR) -> StoredRun:
    try:
        if not path:
            raise UserError("bind it to the parent's base_dir.")
        if (parent := StoredRun(path)).stage:
            raise UserError(f"{path} is a Memento run, which plays only the end of the game.")
        parent.directory.check_replay_remains()
        parent.progress()
    except UserError as error:
        raise UserError(f"{binding}: {error}") from None
    return parent


def version_of(parent: StoredRun, progress: Progress | None = None) -> State:
    """How a fork's manifest names its parent, whose steps include those of its own parent."""
    steps = parent.steps_before + (progress or parent.progress()).steps
    return {"parent_id": parent.manifest["id"], "parent_steps": steps}


def check_can_fork(parent: Setup, fork: Setup) -> None:
    """Refuses a change after which what the parent has stored would not fit."""

    def kept(setup: Setup) -> State:
        agent = setup.agent
        can_resize = isinstance(agent, ReplayAgent)
        return {
            "the game": (agent.spec.game, agent.spec.frame_shape, agent.spec.num_actions),
            "the agent": type(agent).__name__,
            "Runner.num_envs": setup.runner.num_envs,
            "what is stored of a step": (agent.stack_size, agent.layout.record.names),
            "the rollouts' steps": None if can_resize else agent.experience_steps,
            "the rollouts' parts": [
                type(part).__name__ for part in getattr(agent, "parts", ())[1:]
            ],
        }

    for (what, theirs), ours in zip(kept(parent).items(), kept(fork).values(), strict=True):
        if ours != theirs:
            raise UserError(f"A fork cannot change {what}, from {theirs} to {ours}.")
    check_fit(by_name(parent.weight_shapes), fork.weight_shapes, "The parent's weights", True)


class Origin:
    """The checkpoint from which a fork begins. The parent is only read."""

    def __init__(self, parent: StoredRun, config: Config, setup: Setup) -> None:
        self._config, self._setup, self._parent_config = config, setup, parent.config()
        with parent.restored() as (self._theirs, self._checkpoint):
            check_can_fork(self._theirs, setup)
        self.summary = version = version_of(parent, Progress.at(self._checkpoint))
        version["frames_before"] = version["parent_steps"] * setup.game.spec.frames_per_step

    def restore(self, envs: EnvPool, hooks: Mapping[str, Hook], own: Checkpoints) -> None:
        """Everything comes from the parent but the random streams, which are the fork's own."""
        checkpoint, setup = self._checkpoint, self._setup
        arrays = checkpoint.arrays()
        # Initialising a network takes a while, and only one with new layers needs it.
        if by_name({"agent": setup.agent.weight_shapes}).keys() <= arrays.keys():
            setup.agent.weights = self._theirs.agent.weights
        setup.weights = arrange(arrays, setup.weights, checkpoint.path, may_add=True)
        self._restore_agent(setup.agent, checkpoint, own)
        hook_lists = self._lists("Runner.hooks")
        unrelated = map(part_of, range(_shared_length(*hook_lists), len(setup.hooks)))
        for name in filter(checkpoint.has, hooks.keys() - unrelated):
            hooks[name].state = checkpoint.state(name)
        lanes = checkpoint.state("envs")
        stops_practising = self._theirs.remedies.practice and not setup.remedies.practice
        if stops_practising or _shared_length(*hook_lists) < len(hook_lists[0]):
            lanes["starts"] = None  # Whatever chose them may be gone.
        envs.set_state(lanes, fresh_noise=True)
        del self._theirs, self._checkpoint  # The parent's replay is free, and it may prune again.

    def _restore_agent(self, agent: Agent, checkpoint: Checkpoint, own: Checkpoints) -> None:
        state, theirs = checkpoint.state("agent"), self._theirs.agent
        terms = self._lists("PPOAgent.regulariser", "create_agent.loss_terms")
        state["terms"] = state.get("terms", [])[: _shared_length(*terms)]

        def fill(filled: Agent) -> None:
            checkpoint.fill(filled.experience)
            filled.set_state(state)

        if agent.stores_like(theirs):
            own.share(checkpoint)
        agent.take_over(theirs, fill)

    def _lists(self, *bindings: str) -> list[list[str]]:
        """The parts that these bindings list: the parent's, and then the fork's."""

        def listed(value: Tree) -> Sequence[Tree]:
            return value if isinstance(value, list | tuple) else [value] * (value is not None)

        return [
            [repr(part) for name in bindings for part in listed(config.get(name))]
            for config in (self._parent_config, self._config)
        ]


def _shared_length(these: Sequence[str], those: Sequence[str]) -> int:
    pairs = zip(these, those, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
