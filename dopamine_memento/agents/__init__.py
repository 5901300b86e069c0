"""The learners, and the gin names that choose among them."""

from collections.abc import Callable

import gin

from dopamine_memento.agents.policy_agent import PolicyAgent
from dopamine_memento.agents.policy_settings import AuxiliaryPhase, PPOAgent
from dopamine_memento.agents.value_settings import JaxDQNAgent, JaxRainbowAgent, SACAgent
from dopamine_memento.interfaces import Agent, AgentContext
from dopamine_memento.messages import UserError, suggest


def _create_policy_agent(context: AgentContext, phase: AuxiliaryPhase | None) -> Agent:
    settings = PPOAgent()
    return PolicyAgent(settings.create_learner(context, phase), settings, phase, context)


_BUILDERS: dict[str, Callable[[AgentContext, bool], Agent]] = {
    "jax_dqn": lambda context, debug: JaxDQNAgent().build(context, debug),
    "jax_rainbow": lambda context, debug: JaxRainbowAgent().build(context, debug),
    "sac": lambda context, debug: SACAgent().build(context, debug),
    "ppo": lambda context, debug: _create_policy_agent(context, None),
    "ppg": lambda context, debug: _create_policy_agent(context, AuxiliaryPhase()),
}


@gin.configurable(allowlist=["agent_name", "debug_mode"])
def create_agent(
    context: AgentContext, agent_name: str | None = None, debug_mode: bool = False
) -> Agent:
    """`debug_mode` adds a value agent's diagnostics to the logs; PPO and PPG always log theirs."""
    if agent_name not in _BUILDERS:
        raise UserError(
            f"create_agent.agent_name is {agent_name!r}, but must be one of "
            f"{', '.join(_BUILDERS)}.{suggest(agent_name or '', _BUILDERS)}"
        )
    return _BUILDERS[agent_name](context, debug_mode)
