"""The learners, and the gin names that choose among them."""

from collections.abc import Callable

import gin

from dopamine_memento.agents.value_configs import JaxDQNAgent, JaxRainbowAgent
from dopamine_memento.interfaces import Agent, AgentContext
from dopamine_memento.messages import UserError, suggest

_CONFIGS: dict[str, Callable[[], JaxDQNAgent | JaxRainbowAgent]] = {
    "jax_dqn": JaxDQNAgent,
    "jax_rainbow": JaxRainbowAgent,
}


@gin.configurable(allowlist=["agent_name", "debug_mode"])
def create_agent(
    context: AgentContext, agent_name: str | None = None, debug_mode: bool = False
) -> Agent:
    """`debug_mode` adds the learner's diagnostics to the logs."""
    if agent_name not in _CONFIGS:
        raise UserError(
            f"create_agent.agent_name is {agent_name!r}, but must be one of "
            f"{', '.join(_CONFIGS)}.{suggest(agent_name or '', _CONFIGS)}"
        )
    return _CONFIGS[agent_name]().build(context, debug_mode)
