"""Interference in score: how copies of an agent play from the start of each context."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dopamine_memento.agents.agent import Agent, FrozenPolicy
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Snapshot, State, Step, Tree
from dopamine_memento.interference.contexts import Situations
from dopamine_memento.interference.matrix import with_nulls
from dopamine_memento.interference.partition import Partition, values_of
from dopamine_memento.interference.settings import Interference
from dopamine_memento.interference.sources import Experience
from dopamine_memento.messages import UserError
from dopamine_memento.training.evaluation import play_rounds

# From a step's score, count of rewards and context to the number of its row in the matrix.
_Locator = Callable[[float, int, float], int | None]
_SITUATIONS_CHECKED = 8  # Of each context.


def check_contexts_can_be_found(
    experience: Experience, split: Partition, settings: Interference
) -> None:
    """In play, the context function sees one step at a time."""
    situations = experience.situations()
    for place, context in enumerate(split.contexts):
        for position in context.training[:: max(1, len(context.training) // _SITUATIONS_CHECKED)]:
            if split.place_of(values_of(situations.at(position), settings)[0]) != place:
                raise UserError("Interference.context_fn cannot place a single step.")


class ScoreMatrix:
    """Every copy gets the same starts and the same noise, so that their returns pair up."""

    def __init__(
        self,
        agent: Agent,
        envs: EnvPool,
        start_states: Sequence[Snapshot],
        split: Partition,
        settings: Interference,
        seed: Sequence[int],
    ) -> None:
        """`envs` has a lane for each episode."""
        self._agent, self._envs, self._seed = agent, envs, seed
        self._play_steps = settings.play_steps

        @functools.lru_cache(4096)
        def locate(*situation: float) -> int | None:
            alone = Situations(*(np.array([number]) for number in situation))
            return split.place_of(values_of(alone, settings)[0])

        count = len(split.contexts)
        wanted = [k for k in range(count) if split.contexts[k].measurable]
        self._starts = self._find_starts(start_states, wanted, locate)
        # The copies: one for each context, then the control, and last the agent as it is.
        self._returns = np.full((count + 2, count, envs.num_lanes), np.nan)
        self.add(-1, agent.weights.params)

    def add(self, row: int, params: Tree) -> None:
        for column, starts in self._starts.items():
            if starts:
                rounds = self._rounds(params, [*self._seed, 1 + column], starts)
                scores = [step.score for step in itertools.islice(rounds, self._play_steps + 1)]
                self._returns[row, column] = scores[-1] - scores[0]

    def record(self) -> State:
        *trained, control, before = self._returns
        return {
            "play_steps": self._play_steps,
            "starts": [len(self._starts.get(k, ())) for k in range(len(before))],
            "before": with_nulls(before),
            "after": with_nulls(np.array(trained)),
            "control": with_nulls(control),
        }

    def _rounds(
        self, params: Tree, seed: Sequence[int], starts: Sequence[Snapshot]
    ) -> Iterator[Step]:
        """One episode in each lane. A lane that has finished keeps its last step."""
        envs, policy = self._envs, functools.partial(FrozenPolicy, self._agent, params)
        rounds = play_rounds(envs, policy, seed, starts, lambda begun, _: begun < envs.num_lanes)
        return (step for step, _ in rounds)

    def _find_starts(
        self, start_states: Sequence[Snapshot], wanted: Sequence[int], locate: _Locator
    ) -> dict[int, list[Snapshot]]:
        """The states at which the agent's own episodes first enter each context."""
        starts: dict[int, list[Snapshot]] = {k: [] for k in wanted}
        ahead = [set(wanted) for _ in range(self._envs.num_lanes)]
        for step in self._rounds(self._agent.weights.params, [*self._seed, 0], start_states):
            for lane in np.flatnonzero(~step.is_last):
                place = locate(step.score[lane], step.score_events[lane], step.context[lane])
                if place in ahead[lane]:
                    ahead[lane].remove(place)
                    starts[place].append(self._envs.snapshot(int(lane)))
            if not any(ahead):
                break
        return starts
