"""Times Dopamine's own agent through its own runner's calls. Runs as a script, in any environment.

Usage: peer.py dqn|rainbow GAME SECONDS. Prints training and evaluation steps a second.
"""

import sys
import time
from typing import Any
from unittest import mock

_WARM_UP_STEPS = 1000
# Dopamine imports these, but its JAX agents on Atari do no work in them.
_STOOD_IN_FOR = (
    "baselines baselines.common dopamine.jax.continuous_networks gym gym.wrappers "
    "gym.wrappers.time_limit tensorflow tensorflow_probability tensorflow_probability.substrates"
)


def main(name: str, game: str, seconds: str) -> None:
    for module in _STOOD_IN_FOR.split():
        sys.modules[module] = mock.MagicMock()
    import gin
    from dopamine.discrete_domains.atari_lib import create_atari_environment
    from dopamine.jax.agents.dqn.dqn_agent import JaxDQNAgent
    from dopamine.jax.agents.rainbow.rainbow_agent import JaxRainbowAgent

    for configurable in ("ReplayBuffer", "PrioritizedSamplingDistribution"):
        gin.bind_parameter(f"{configurable}.max_capacity", 1_000_000)
    gin.bind_parameter("ReplayBuffer.batch_size", 32)
    env = create_atari_environment(game)
    agent_class, horizon = (JaxDQNAgent, 1) if name == "dqn" else (JaxRainbowAgent, 3)
    settings = {"update_horizon": horizon, "min_replay_history": _WARM_UP_STEPS, "seed": 0}
    agent = agent_class(env.action_space.n, **settings)

    def steps() -> Any:
        while True:
            action = agent.begin_episode(env.reset())
            while True:
                frame, reward, terminal, _ = env.step(action)
                yield
                reward = max(-1.0, min(1.0, reward))
                if env.game_over:
                    agent.end_episode(reward, terminal)
                    break
                action = agent.step(reward, frame)

    playing = steps()
    for agent.eval_mode, warm_up in ((False, _WARM_UP_STEPS + 100), (True, 50)):
        for _ in range(warm_up):
            next(playing)
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < float(seconds) / (1 + 3 * agent.eval_mode):
            next(playing)
            count += 1
        print(count / elapsed)


if __name__ == "__main__":
    main(*sys.argv[1:])
