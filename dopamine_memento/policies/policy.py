"""`load_policy`: a trained agent as a callable that plays one game."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dopamine_memento.agents.agent import FrozenPolicy
from dopamine_memento.interfaces import NO_ACTION, STEP_DTYPE, Moment, Step
from dopamine_memento.memento.relay import Relay
from dopamine_memento.messages import UserError
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.policies.stages import Stage, load_stages, save_stages
from dopamine_memento.training.setup import Stream


def load_policy(
    path: str | Path, iteration: int | None = None, gin_bindings: Sequence[str] = ()
) -> "TrainedPolicy":
    """The newest agent of a run, the relay of an experiment, or a policy that was saved.

    `iteration` picks weights that the run kept. `gin_bindings` may set `epsilon_eval` or
    `Runner.seed`, or import the module of a network of your own.
    """
    return TrainedPolicy(load_stages(path, iteration, gin_bindings))


class TrainedPolicy:
    """Acts as the first lane of `evaluate` does. It keeps its own frame stack, memory and score."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages, last = stages, stages[-1]
        self.spec, self.stack_size = last.agent.spec, last.agent.stack_size
        seed = [*Stream.SCORING.seed(last.runner, last.number), 1]
        self._player = self.for_lanes(seed, last.runner.num_eval_envs)
        self._step: Step | None = None
        self._status = np.zeros(1, STEP_DTYPE)
        self.reset()

    def reset(self) -> None:
        """Call it before each episode."""
        self._begin_life()
        self._status[:] = 0
        self._status["previous_action"] = NO_ACTION

    def __call__(
        self, observation: np.ndarray, reward: float = 0.0, info: Mapping[str, Any] | None = None
    ) -> int:
        """The action for one frame, given the raw reward that came with it.

        `info` is needed only if the run took its contexts from it, or ended episodes with lives.
        """
        if np.shape(observation) != self.spec.frame_shape:
            raise UserError(
                f"The policy takes one frame of shape {self.spec.frame_shape}, as "
                f"make_environment gives it, and not {np.shape(observation)}."
            )
        if info and info.get("life_lost"):
            self._begin_life()
        status, frame = self._status, np.asarray(observation, self.spec.frame_dtype)
        self._stack: np.ndarray = np.concatenate([self._stack[1:], frame[None]])
        status["reward"], status["is_first"] = reward, self._step is None
        status["score"] += reward
        status["score_events"] += reward != 0
        status["context"] = self._context(frame, info)
        self._step = Step(self._stack[None], *(status[name].copy() for name in STEP_DTYPE.fields))
        status["previous_action"] = action = int(self._player(self._step)[0])
        status["episode_step"] += 1
        return action

    @property
    def outputs(self) -> Outputs:
        """Of the last call: `features`, and `q_values` or `logits` and `value`."""
        player = self._player
        acted = player.policies[player.in_charge[0]] if isinstance(player, Relay) else player
        return Outputs((name, np.asarray(rows)[0]) for name, rows in acted.outputs.items())

    def apply(self, inputs: Inputs) -> Outputs:
        """The outputs for a batch, as a pure function that a loss term can call.

        A recurrent network remembers nothing here, and a relay picks each step's stage by context.
        An agent with options takes them from `inputs.carry`; without that, each step is a first.
        """
        if (
            inputs.frames.shape[1] < self.stack_size
            or inputs.frames.shape[2:] != self.spec.frame_shape
        ):
            raise UserError(
                f"The policy needs {self.stack_size} frames of shape {self.spec.frame_shape}, but "
                f"got stacks of shape {inputs.frames.shape[1:]}."
            )
        inputs = inputs._replace(frames=inputs.frames[:, -self.stack_size :])

        def of(stage: Stage) -> Outputs:
            agent, count = stage.agent, len(inputs.frames)
            own = inputs._replace(memory=agent.blank_memory(count), noise=None)
            if own.carry is None and (carry := agent.first_carry(count, [0])) is not None:
                own = own._replace(carry=carry, is_first=np.ones(count, bool))
            return agent.apply(stage.params, own)

        outputs = of(self.stages[0])
        for stage in self.stages[1:]:
            pick = functools.partial(jax.vmap(jnp.where), inputs.context >= stage.handover)
            outputs = jax.tree.map(pick, of(stage), outputs)
        return outputs

    def save(self, path: str | Path) -> None:
        """Writes one file, with the network's parameters and its configuration."""
        save_stages(self.stages, Path(path).expanduser())

    def for_lanes(self, seed: Sequence[int], lanes: int = 0) -> Any:
        """A `Policy` for the library's own lanes."""
        each = [
            functools.partial(FrozenPolicy, s.agent, s.params, lanes=lanes) for s in self.stages
        ]
        handovers = [stage.handover for stage in self.stages[1:]]
        return Relay(each, handovers, seed) if handovers else each[0](seed)

    def _begin_life(self) -> None:
        if self._step:
            self._player(self._step)  # `evaluate` draws an action for the final frame too.
        self._step = None
        self._stack = np.zeros((self.stack_size, *self.spec.frame_shape), self.spec.frame_dtype)

    def _context(self, frame: np.ndarray, info: Mapping[str, Any] | None) -> float:
        score, events, step = self._status[["score", "score_events", "episode_step"]].item()
        if not (context_fn := self.stages[-1].context_fn):
            return score
        try:
            return context_fn(Moment(frame, info or {}, score, events, step))
        except KeyError as error:
            remedy = "Call policy(observation, reward, info)"
            raise UserError(f"This policy's context needs info[{error}]. {remedy}.") from error
