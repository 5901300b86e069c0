"""Epsilon-greedy acting, which all value agents share."""

import dataclasses
from collections.abc import Callable

import gin
import numpy as np

from dopamine_memento.agents.agent import Agent
from dopamine_memento.interfaces import Count, Fraction, State, Step
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks.inputs import Outputs

GREEDY = -1


@gin.configurable(module="dqn_agent")
def linearly_decaying_epsilon(
    decay_period: int, step: int, warmup_steps: int, epsilon: float
) -> float:
    """1 during the warm-up, then a straight line down to `epsilon`."""
    remaining = (warmup_steps + decay_period - step) / decay_period
    return epsilon + (1 - epsilon) * min(max(remaining, 0.0), 1.0)


@gin.configurable(module="dqn_agent")
def identity_epsilon(decay_period: int, step: int, warmup_steps: int, epsilon: float) -> float:
    return epsilon


@dataclasses.dataclass(eq=False)
class EpsilonGreedyAgent(Agent):
    """Its `act` names an `action`. Steps are agent steps, summed over all lanes.

    Args:
        epsilon_fn: Epsilon in training, from `(decay_period, step, warmup_steps, epsilon)`.
        epsilon_train: Where epsilon ends.
        epsilon_eval: Epsilon in evaluation.
        epsilon_decay_period: The steps over which epsilon falls, after any `min_replay_history`.
    """

    epsilon_fn: Callable[[int, int, int, float], float] = linearly_decaying_epsilon
    epsilon_train: Fraction = 0.01
    epsilon_eval: Fraction = 0.001
    epsilon_decay_period: Count = 250_000

    def __post_init__(self) -> None:
        if self.epsilon_fn is identity_epsilon:
            ignore(type(self).__name__, "epsilon_decay_period", because="epsilon is constant")
            if self.run.skip_exploration:
                raise UserError(
                    "Memento.restart_exploration would have no effect: epsilon is constant."
                )
        self.steps = 0
        super().__post_init__()

    @property
    def warmup_steps(self) -> int:
        return 0

    @property
    def epsilon(self) -> float:
        schedule = identity_epsilon if self.run.skip_exploration else self.epsilon_fn
        return schedule(
            self.epsilon_decay_period, self.steps, self.warmup_steps, self.epsilon_train
        )

    def draw(
        self, rng: np.random.Generator, num_lanes: int, epsilon: float | None = None
    ) -> np.ndarray:
        explores = rng.random(num_lanes) < (self.epsilon_eval if epsilon is None else epsilon)
        return np.where(explores, rng.integers(self.spec.num_actions, size=num_lanes), GREEDY)

    def draw_for_training(self) -> np.ndarray:
        return self.draw(self.rng, self.run.num_lanes, self.epsilon)

    def choose(self, outputs: Outputs, drawn: np.ndarray) -> np.ndarray:
        return np.where(drawn == GREEDY, outputs["action"], drawn)

    def count_steps(self, step: Step) -> None:
        self.steps += int(np.count_nonzero(~step.is_first))

    def pop_summary(self) -> State:
        return super().pop_summary() | {"epsilon": float(self.epsilon)}

    def get_state(self) -> State:
        return super().get_state() | {"steps": self.steps}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.steps = state["steps"]
