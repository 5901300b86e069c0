"""One file for each algorithm, what they share, and the gin function that chooses among them."""

import dataclasses
from collections.abc import Callable, Sequence

import gin

from dopamine_memento.agents import cswm, monet  # noqa: F401 (gin names)
from dopamine_memento.agents.agent import Agent, RunSpec
from dopamine_memento.agents.options import OptionsAgent
from dopamine_memento.agents.ppg import AuxiliaryPhase
from dopamine_memento.agents.ppo import PPOAgent
from dopamine_memento.agents.pqn import PQNAgent
from dopamine_memento.agents.q_learning import JaxDQNAgent, JaxRainbowAgent
from dopamine_memento.agents.sac import SACAgent
from dopamine_memento.losses.terms import LossTerm
from dopamine_memento.messages import UserError, suggest
from dopamine_memento.networks.heads import Head, linear_head

AgentFactory = Callable[[RunSpec], Agent]
_BY_NAME: dict[str, AgentFactory] = {
    "jax_dqn": JaxDQNAgent,
    "jax_rainbow": JaxRainbowAgent,
    "pqn": PQNAgent,
    "sac": SACAgent,
    "ppo": PPOAgent,
    "ppg": lambda run: PPOAgent(run, auxiliary=AuxiliaryPhase()),
    "ppo_options": OptionsAgent,
    "ppg_options": lambda run: OptionsAgent(run, auxiliary=AuxiliaryPhase()),
}


@gin.configurable(denylist=["run"])
def create_agent(
    run: RunSpec,
    agent_name: str | AgentFactory | None = None,
    debug_mode: bool = False,
    head: Head | None = None,
    loss_terms: Sequence[Callable[[], LossTerm]] = (),
    stored_outputs: Sequence[str] = (),
) -> Agent:
    """Builds the agent. These bindings work alike for all agents.

    Args:
        agent_name: 'jax_dqn', 'jax_rainbow', 'pqn', 'sac', 'ppo', 'ppg', 'ppo_options',
            'ppg_options', or a @reference.
        debug_mode: Whether a value agent also logs its Q-values and the norm of its gradient.
        head: A function that takes the place of each linear output layer.
        loss_terms: Subclasses of `LossTerm`, which are added to the agent's loss.
        stored_outputs: The network's outputs to keep with each step, for `batch.extras`.
    """
    create = agent_name if callable(agent_name) else _BY_NAME.get(agent_name or "")
    if not create:
        raise UserError(
            f"create_agent.agent_name is {agent_name!r}, but must be a @reference or one of "
            f"{', '.join(_BY_NAME)}.{suggest(str(agent_name), _BY_NAME)}"
        )
    run = dataclasses.replace(run, loss_terms=loss_terms, stored_outputs=stored_outputs)
    return create(dataclasses.replace(run, debug=debug_mode, head=head or linear_head))
