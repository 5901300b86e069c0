"""The remedies that change how the agent learns or acts."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from dopamine_memento import devices
from dopamine_memento.interfaces import Episode, State
from dopamine_memento.memento.plateaus import PlateauKeeper
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks import wrappers
from dopamine_memento.remedies.remedy import Remedy
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.training import Training

# The average takes in the weights so many times within the updates that it spans.
_SAMPLES_IN_AVERAGE = 16
_move_towards = jax.jit(
    lambda new, old, rate: optax.tree.add_scale(old, rate, optax.tree.sub(new, old))
)


class Calm(Remedy):
    changes_the_update = True

    def start(self, run: Training) -> None:
        self.agent.step_scale = self.settings.calm_scale


class Explore(Remedy):
    """Raises epsilon to 1, or the entropy weight, and lowers it again in a straight line."""

    def __init__(self, setup: Setup, plateaus: PlateauKeeper) -> None:
        super().__init__(setup, plateaus)
        own: dict[str, Any] = vars(self.agent)
        self._own = own
        self._schedule, self._entropy_weight = own.get("epsilon_fn"), own.get("entropy_weight", 0)
        if self._schedule:
            ignore("Remedies", "entropy_boost", because="this agent explores by its epsilon")
        elif "entropy_weight" not in own:
            raise UserError("Remedies.explore needs an agent with an epsilon_fn or entropy_weight.")
        if self.agent.run.skip_exploration:
            raise UserError("Remedies.explore contradicts Memento.restart_exploration = False.")

    def begin(self, run: Training) -> State:
        steps = self.settings.exploration_steps or max(1, (run.last_step - run.steps) // 3)
        return {"first_step": run.steps, "steps": steps}

    def start(self, run: Training) -> None:
        self.after_round(run, [])

    def after_round(self, run: Training, episodes: Sequence[Episode]) -> None:
        left = max(0.0, 1 - (run.steps - self.state["first_step"]) / self.state["steps"])
        if schedule := self._schedule:

            def raised(*arguments: Any) -> float:
                return left + (1 - left) * schedule(*arguments)

            self._own["epsilon_fn"] = raised if left else schedule
        else:
            self._own["entropy_weight"] = self._entropy_weight + left * self.settings.entropy_boost


class Refresh(Remedy):
    changes_the_update = True

    def wait(self) -> None:
        head = wrappers.find(self.agent.model, wrappers.InjectedHead)
        head.is_in_use = head.has_begun(self.agent.weights.params)  # A parent's may have.

    def begin(self, run: Training) -> State:
        if not wrappers.InjectedHead.has_begun(self.agent.weights.params):
            self.agent.weights = devices.copy(wrappers.InjectedHead.begin(self.agent.weights))
        return {}

    def start(self, run: Training) -> None:
        wrappers.find(self.agent.model, wrappers.InjectedHead).is_in_use = True


class Average(Remedy):
    """Its span grows with the training, so one setting suits runs of any length."""

    def wait(self) -> None:
        self.agent.average = None

    def begin(self, run: Training) -> State:
        self.agent.average = devices.copy(self.agent.weights.params)
        return {"first_update": self.agent.updates, "last_update": self.agent.updates}

    def after_round(self, run: Training, episodes: Sequence[Episode]) -> None:
        agent, state = self.agent, self.state
        span = self.settings.average_share * (agent.updates - state["first_update"])
        if (new := agent.updates - state["last_update"]) > span / _SAMPLES_IN_AVERAGE:
            rate = min(1.0, new / span)
            agent.average = _move_towards(agent.weights.params, agent.average, rate)
            state["last_update"] = agent.updates
