"""What all agents share. A subclass is an algorithm: settings, then pure functions."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from dopamine_memento import devices, machine
from dopamine_memento.agents.averages import Averages
from dopamine_memento.agents.optimizers import Optimizer, create_optimizer
from dopamine_memento.interfaces import EnvSpec, StackSize, State, Step, Tree
from dopamine_memento.losses.terms import BoundTerms, LossTerm
from dopamine_memento.messages import UserError, suggest
from dopamine_memento.networks import torsos
from dopamine_memento.networks.heads import Head, linear_head
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.networks.wrappers import Wrapper, optimise
from dopamine_memento.replay.compiling import compile_on_batch
from dopamine_memento.replay.frames import look_up, mirror_of
from dopamine_memento.replay.ring import StepLayout, StepRing

# Each new size of batch must be compiled.
_ROUNDS_WORTH_COMPILING = 200


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """What an agent is told of its run. The last four are bindings of `create_agent`."""

    spec: EnvSpec
    num_lanes: int
    seed: Sequence[int]
    has_context: bool = False
    skip_exploration: bool = False
    wrappers: Sequence[type[Wrapper]] = ()  # Of the model, innermost first.
    debug: bool = False
    head: Head = linear_head
    loss_terms: Sequence[Callable[[], LossTerm]] = ()
    stored_outputs: Sequence[str] = ()


class Weights(NamedTuple):
    params: Tree
    optimizer: optax.OptState
    target: Tree = None  # The parameters of the target network, if there is one.


@dataclasses.dataclass(eq=False)
class Agent(abc.ABC):
    """A learner on many lanes.

    Args:
        network: The torso: a Flax module from a batch of frames to features.
        stack_size: How many of the newest frames the network sees.
        optimizer: 'adam', 'radam' or 'rmsprop', which `create_optimizer` sets up, or a @reference
            to a function that returns any Optax optimiser.
    """

    run: RunSpec
    network: torsos.TorsoFactory = torsos.NatureTorso
    stack_size: StackSize = 4
    optimizer: Optimizer = "adam"

    def __post_init__(self) -> None:
        self.spec = self.run.spec
        self.model: Tree = self.create_model()
        for wrap in self.run.wrappers:
            self.model = wrap(self.model)
        self.step_scale = 1.0  # Multiplies the optimiser's steps. It is read when they compile.
        self.average: Tree = None  # Of the parameters. If there is one, evaluation uses it.
        self.optax_optimizer = self.create_optimizer()
        self.loss_terms: list[LossTerm] = []
        self.updates = 0
        self.averages = Averages()
        # Learned on the host, but saved and inherited with the weights.
        self.reward_moments: np.ndarray | None = None
        self._extras: State = {}  # Outputs that the next stored step takes with it.
        self._weights: Tree = None
        self.weights_were_read = self._awaits_terms = False
        self._first_key, self._init = jax.random.key(self.rng.integers(2**31)), jax.jit(self.init)
        self._act = compile_on_batch(self.act)
        self.weight_shapes: Weights = self._init.eval_shape(self._first_key)
        sizes = (math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self.weight_shapes))
        machine.check_memory("The network", sum(sizes), "create_torso.width, or its units")
        self.layout = StepLayout(
            self.spec, self.stack_size, self.run.has_context, self._extra_shapes()
        )

    # The algorithm. Its functions of arrays are pure.

    @abc.abstractmethod
    def create_model(self) -> nn.Module:
        """A Flax module from `Inputs` to `Outputs`."""

    def create_optimizer(self) -> optax.GradientTransformation:
        return create_optimizer(self.optimizer)

    def init(self, key: jax.Array) -> Weights:
        params = self.model.init(key, self.blank_inputs())
        return Weights(params, self.optax_optimizer.init(params))

    def apply(self, params: Tree, inputs: Inputs, **rngs: jax.Array) -> Outputs:
        outputs: Tree = self.model.apply(params, inputs, rngs=rngs)
        return outputs

    def act(self, params: Tree, inputs: Inputs) -> Outputs:
        """The outputs from which `choose` picks actions."""
        return self.apply(params, inputs)

    @abc.abstractmethod
    def losses(self, params: Tree, batch: Tree) -> jax.Array:
        """Each example's loss against its fixed target, zero at a perfect fit: for the matrix."""

    @abc.abstractmethod
    def update(self, weights: Weights, batch: Tree, states: Tree = None) -> tuple[Weights, Tree]:
        """One gradient step, and its statistics. `states` are those of the loss terms."""

    def bind_terms(self, seed: Tree, states: Tree = None) -> BoundTerms:
        self._awaits_terms = False
        return BoundTerms(self, zip(self.loss_terms, states or self.term_states, strict=True), seed)

    def descend(
        self, weights: Weights, objective: Callable[[Tree], tuple[jax.Array, Tree]]
    ) -> tuple[Weights, Tree, Tree]:
        """A step down `objective(params) -> (loss, extras)`. Also returns gradients and extras."""
        gradients, extras = jax.grad(objective, has_aux=True)(weights.params)
        if self._awaits_terms:
            raise UserError(
                f"create_agent.loss_terms would have no effect: {type(self).__name__}.update "
                "does not call bind_terms."
            )
        return self.apply_gradients(weights, gradients), gradients, extras

    def apply_gradients(self, weights: Weights, gradients: Tree) -> Weights:
        steps, state = optimise(
            self.model, self.optax_optimizer, gradients, weights.optimizer, weights.params
        )
        if self.step_scale != 1:
            steps = optax.tree.scale(self.step_scale, steps)
        params = optax.apply_updates(weights.params, steps)
        return weights._replace(params=params, optimizer=state)

    @property
    def is_dense(self) -> bool:
        """Whether the network has no convolution, whose kernel would have four axes."""
        return all(leaf.ndim < 4 for leaf in jax.tree.leaves(self.weight_shapes.params))

    def blank_memory(self, num_lanes: int) -> np.ndarray | None:
        """What a recurrent network remembers at the start."""
        return None

    def first_carry(self, num_lanes: int, seed: Sequence[int]) -> np.ndarray | None:
        """`Inputs.carry` at each lane's very first step. Only a `RolloutAgent` may have one."""
        return None

    def blank_inputs(self) -> Inputs:
        frames = jnp.zeros((1, self.stack_size, *self.spec.frame_shape), self.spec.frame_dtype)
        inputs = Inputs(frames, jnp.zeros(1), jnp.zeros(1, int), jnp.ones(1, bool))
        return inputs._replace(memory=self.blank_memory(1), carry=self.first_carry(1, [0]))

    # Choosing actions, on the host.

    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, num_lanes: int) -> np.ndarray:
        """Each lane's randomness for one step of evaluation."""

    def draw_for_training(self) -> np.ndarray:
        return self.draw(self.rng, self.run.num_lanes)

    @abc.abstractmethod
    def choose(self, outputs: Outputs, drawn: np.ndarray) -> np.ndarray: ...

    def outputs_for(self, params: Tree, inputs: Inputs) -> Outputs:
        """`act`, compiled."""
        return self._act(params, inputs)

    def greedy_actions(self, params: Tree, inputs: Inputs) -> np.ndarray:
        outputs = self.outputs_for(params, inputs)
        if "action" in outputs:
            return np.asarray(outputs["action"])
        no_noise = np.zeros_like(self.draw(np.random.default_rng(0), len(inputs.context)))
        return self.choose(outputs, no_noise)

    def trace_within(self, context: Callable[[], Tree]) -> None:
        """For use outside its configuration: a user's network may read its bindings when traced."""
        vars(self)["apply"] = context()(self.apply)

    def policy(self, seed: Sequence[int]) -> "FrozenPolicy":
        return FrozenPolicy(self, devices.copy(self.average or self.weights.params), seed)

    # Training, on the host. `ReplayAgent` and `RolloutAgent` provide these.

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """All of an agent's randomness comes from the host, so that this is all to save."""
        return np.random.default_rng(self.run.seed)

    @property
    def weights(self) -> Weights:
        """An update consumes them. `weights_were_read` lets the run protect what a hook keeps."""
        self.weights_were_read = True
        self._weights = self._weights or self._init(self._first_key)
        return self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        self._weights = weights

    def add_loss_terms(self) -> None:
        """Only training does, since a term may need files that a trained agent does not."""
        for create in self.run.loss_terms:
            self.loss_terms.append(term := create())
            self._awaits_terms = True
            if hasattr(term, "create_bandit"):
                raise UserError(f"{type(term).__name__} belongs in PPOAgent.regulariser.")

    @property
    def term_states(self) -> list[Tree]:
        return [term.state for term in self.loss_terms]

    experience: StepRing = dataclasses.field(init=False, repr=False)
    examples_per_update: int = dataclasses.field(init=False, repr=False)
    experience_steps: int = dataclasses.field(init=False, repr=False)  # How many it will hold.
    # After how many steps it comes, and the bindings that decide that.
    first_update: tuple[int, str] = dataclasses.field(init=False, repr=False)

    @abc.abstractmethod
    def updates_in(self, steps: int) -> int:
        """About how many updates a run of that length makes."""

    @abc.abstractmethod
    def allocate(self) -> None:
        """Creates `experience`, which evaluation alone does not need."""

    @abc.abstractmethod
    def select_actions(self, step: Step) -> Iterator[np.ndarray]:
        """Each lane's action is in one of the arrays, and `IDLE` in any others."""

    def learn(self) -> None:  # noqa: B027
        """Does the work that may go on while the lanes move."""

    @abc.abstractmethod
    def observe(self, step: Step, rewards: np.ndarray) -> None:
        """Takes in a step, with the transformed rewards that led to it.

        Its `observation` may change once the next actions have been sent.
        """

    @abc.abstractmethod
    def frozen_examples(self, ring: StepRing) -> Callable[[np.ndarray], Tree]:
        """A function from the ids of transitions to a batch for `losses`, with fixed targets."""

    @abc.abstractmethod
    def training_batch(
        self, examples: Tree, ring: StepRing, ids: np.ndarray, rng: np.random.Generator
    ) -> Tree:
        """A batch for `update`, from the frozen `examples` of these transitions: for probes."""

    def sample_inputs(self, count: int, rng: np.random.Generator) -> Inputs:
        """Stored steps, drawn uniformly, each with a blank memory."""
        ring = self.experience
        rows = ring.rows[min(self.stack_size, len(ring.rows)) - 1 :]
        ids = rng.integers(rows.start * ring.num_lanes, rows.stop * ring.num_lanes, count)
        inputs = ring.inputs(ids)._replace(memory=self.blank_memory(count))
        return look_up(inputs, mirror_of(inputs))

    def pop_summary(self) -> State:
        """Statistics since the last call."""
        return self.averages.pop()

    def get_state(self) -> State:
        """All but `weights` and the rows of `experience`."""
        terms = jax.device_get(self.term_states)
        return {"updates": self.updates, "rng": self.rng.bit_generator.state, "terms": terms}

    def set_state(self, state: State) -> None:
        self.updates, self.rng.bit_generator.state = state["updates"], state["rng"]
        for term, saved in zip(self.loss_terms, state.get("terms", ()), strict=False):
            vars(term)["state"] = saved

    def stores_like(self, other: Self) -> bool:
        """Whether the other's checkpoint fits this agent's `experience` as it is."""
        return self.experience_steps == other.experience_steps

    def take_over(self, parent: Self, restore: Callable[["Agent"], None]) -> None:
        """Goes on from a parent's checkpoint, which `restore` loads, with its own randomness."""
        own = self.rng.bit_generator.state
        restore(self)
        self.rng.bit_generator.state = own

    def _extra_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        has_carry = self.first_carry(1, [0]) is not None
        if not (names := [*self.run.stored_outputs, *["carry"] * has_carry]):
            return {}
        outputs = jax.eval_shape(self.act, self.weight_shapes.params, self.blank_inputs())
        for name in set(names) - set(outputs):
            problem = f"create_agent.stored_outputs: the network has no output {name!r}."
            raise UserError(problem + suggest(name, outputs))
        return {x: jax.ShapeDtypeStruct(outputs[x].shape[1:], outputs[x].dtype) for x in names}


class FrozenPolicy:
    """Acts as the agent does in evaluation, from a `Step` of lanes to their actions."""

    def __init__(self, agent: Agent, params: Tree, seed: Sequence[int], lanes: int = 0) -> None:
        """Given fewer than `lanes`, it draws the randomness that the first of those would get."""
        self.outputs = Outputs()
        self._agent, self._params, self._lanes = agent, params, lanes
        self._seed, self._rng = seed, np.random.default_rng(seed)
        self._sparse_rounds = 0

    def __call__(self, step: Step) -> np.ndarray:
        agent, count = self._agent, len(step.observation)
        memory = self.outputs.get("memory") if self.outputs else agent.blank_memory(count)
        inputs = Inputs.of(step, memory)._replace(carry=self.carry(count))
        self.outputs = self._outputs_for(inputs, step.is_last)
        return agent.choose(self.outputs, agent.draw(self._rng, max(count, self._lanes))[:count])

    def carry(self, num_lanes: int) -> Tree:
        """What its next call will be given as `Inputs.carry`."""
        if self.outputs:
            return self.outputs.get("carry")
        return self._agent.first_carry(num_lanes, self._seed)

    def _outputs_for(self, inputs: Inputs, is_idle: np.ndarray) -> Outputs:
        """Once few lanes play on, the CPU leaves out the rest, whose rows then mean nothing."""
        size = count = len(is_idle)
        while size // 4 >= max(1, count - int(is_idle.sum())):
            size //= 4
        self._sparse_rounds += size < count
        if (
            size == count
            or self._sparse_rounds < _ROUNDS_WORTH_COMPILING
            or devices.has_accelerator()
            or inputs.carry is not None  # It outlasts an episode.
        ):
            return self._agent.outputs_for(self._params, inputs)
        order = np.argsort(is_idle, kind="stable")
        few = self._agent.outputs_for(self._params, _rows(inputs, order[:size]))
        return _rows(few, np.argsort(order) % size)


def _rows(tree: Tree, indices: np.ndarray) -> Tree:
    return jax.tree.map(lambda array: np.asarray(array)[indices], tree)
