"""Short trials of a user's environment, which find before training what would spoil a result."""

import contextlib
import gc
import hashlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from dopamine_memento.envs.gym import GymEmulator, GymGame
from dopamine_memento.envs.noise import Noise, state_of
from dopamine_memento.interfaces import Outcome, State
from dopamine_memento.messages import UserError, say

_EPISODE_STEPS = 64
_EPISODES = 16
_TRIAL_STEPS = 160  # After so many, a trial begins no further episode.
_SEARCH_STEPS = 1_000
_USE_NP_RANDOM = (
    "Call super().reset(seed=seed) in reset, and draw all noise from self.np_random or from a "
    "NumPy or Python generator that the environment makes and keeps."
)


class _Played(NamedTuple):
    digest: str  # Of all frames and rewards.
    score: float


def check_lanes(game: GymGame) -> None:
    """No lane may move another, and no two may have the same noise."""
    name, actions = game.spec.game, _random_actions(game)
    alone = _trial(game, actions)
    if _digests(alone) != _digests(_trial(game, actions)):
        # Noise that no seed repeats does no harm, unless its generator is common to the lanes.
        kinds = (np.random.Generator, np.random.RandomState, random.Random)
        found = (item for item in gc.get_objects() if issubclass(type(item), kinds))
        outside = [item for item in found if not isinstance(item, random.SystemRandom)]
        before = list(map(state_of, outside))
        _trial(game, actions)
        if before != list(map(state_of, outside)):
            raise UserError(
                f"All instances of {name} draw from one generator of a module or class, so its "
                f"lanes are not independent. {_USE_NP_RANDOM}"
            )
        say(
            f"Two instances of {name} differ under one seed, so each lane, evaluation and resume "
            "gets its own. If they should be alike, draw their layout from a fixed seed."
        )
    elif _digests(alone) != _digests(_trial(game, actions, with_neighbour=True)):
        raise UserError(
            f"Playing one instance of {name} changes another, so its lanes are not independent. "
            "Make all of its state anew in each call of its function, and any layout from a seed."
        )
    elif _digests(alone) == _digests(_trial(game, actions, seed=1)):
        # A counter or a running mean also makes episodes differ, but not up and down.
        first, second = (_trial(game, actions[:16], seed, max_steps=np.inf) for seed in (2, 3))
        changes = np.sign(np.diff([played.score for played in first]))
        turns = np.count_nonzero(np.abs(np.diff(changes[changes != 0])) == 2)
        if turns > 1 and _digests(first) == _digests(second):
            raise UserError(
                f"{name}'s episodes vary, but in the same way in every lane, whatever the seed. "
                + _USE_NP_RANDOM
            )


def check_launches(game: GymGame) -> None:
    """States must be restorable, and the noise after one must be new at each launch."""
    actions = _lasting_actions(game)
    states: list[State] = []
    _trial(game, actions, states=states)
    with _open(game, 1) as emulator:
        try:
            for state in reversed(states):
                emulator.load(state, fresh_noise=False)
        except UserError:
            raise UserError(
                f"{game.spec.game} does not repeat an episode from its seed and actions, so its "
                "states cannot be restored for Memento. Remove whatever outlasts a reset, such as "
                f"NormalizeObservation or NormalizeReward. {_USE_NP_RANDOM}"
            ) from None
    with game.make() as env:
        if _hides_noise(game, env, actions):
            raise UserError(
                f"{game.spec.game} gives its seed to a generator that a launch cannot reach, so "
                f"every launch might replay the same noise. {_USE_NP_RANDOM}"
            )


def _hides_noise(game: GymGame, env: gymnasium.Env, actions: list[int]) -> bool:
    noise = Noise(env)
    assert isinstance(env.action_space, gymnasium.spaces.Discrete)
    first_action = int(env.action_space.start)

    def begin(seed: int, np_random_only: bool = False) -> Any:
        noise.seed(0)
        env.unwrapped.np_random = np.random.default_rng(seed)
        with noise:
            return env.reset(seed=None if np_random_only else seed)[0]

    def play(observation: Any) -> list[bytes]:
        seen = [game.observations.to_frame(env.observation_space, observation).tobytes()]
        for action in actions:
            with noise:
                observation, reward, terminated, truncated, _ = env.step(first_action + action)
            frame = game.observations.to_frame(env.observation_space, observation)
            seen.append(hashlib.md5(frame.tobytes() + repr(reward).encode()).digest())
            if terminated or truncated:
                break
        return seen

    def states_after_reset(seed: int) -> list[str]:
        begin(seed)
        return noise.other_states()

    if states_after_reset(0) != states_after_reset(1):
        return False  # The seed goes to a generator that a launch finds.
    episodes = [play(begin(seed)) for seed in range(_EPISODES)]
    # An environment that needs a number for its seed does more with it than pass it on.
    with contextlib.suppress(TypeError):
        if all(play(begin(seed, True)) == episode for seed, episode in enumerate(episodes)):
            return False  # It goes to `np_random` alone.
    # It may still choose only the start, if episodes that begin alike go on alike.
    starts = {episode[0] for episode in episodes}
    return len(starts) == len(episodes) or len(starts) != len(set(map(tuple, episodes)))


def _open(game: GymGame, seed: int) -> contextlib.closing[GymEmulator]:
    return contextlib.closing(game.open(np.random.default_rng(seed)))


def _random_actions(game: GymGame) -> list[int]:
    length = min(_EPISODE_STEPS, game.spec.max_episode_steps or _EPISODE_STEPS)
    return np.random.default_rng(0).integers(game.spec.num_actions, size=length).tolist()


def _lasting_actions(game: GymGame) -> list[int]:
    """Changes each action that ends an episode, to reach noise that random play would not."""
    actions, steps = _random_actions(game), 0
    with _open(game, 0) as emulator:
        for _ in range(_SEARCH_STEPS // 10):
            emulator.reset(power_on=True)
            length = len(list(_outcomes(emulator, actions)))
            steps += length
            if length == len(actions) or steps > _SEARCH_STEPS:
                break
            actions[length - 1] = (actions[length - 1] + 1) % game.spec.num_actions
    return actions


def _outcomes(emulator: GymEmulator, actions: list[int]) -> Iterator[Outcome]:
    for action in actions:
        yield (outcome := emulator.step(action))
        if outcome.terminated or outcome.truncated:
            return


def _endless_play(emulator: GymEmulator, actions: list[int]) -> Iterator[object]:
    while True:
        yield emulator.reset(power_on=False)
        yield from _outcomes(emulator, actions)


def _trial(
    game: GymGame,
    actions: list[int],
    seed: int = 0,
    max_steps: float = _TRIAL_STEPS,
    with_neighbour: bool = False,
    states: list[State] | None = None,
) -> list[_Played]:
    """Episodes of the same actions in a new instance. `states` receives where each one ends."""
    episodes: list[_Played] = []
    steps = 0
    with contextlib.ExitStack() as resources:
        emulator = resources.enter_context(_open(game, seed))
        neighbour: Iterator[object] = iter(())
        if with_neighbour:
            neighbour = _endless_play(resources.enter_context(_open(game, 1)), actions[::-1])
        while len(episodes) < _EPISODES and steps < max_steps:
            digest, score = hashlib.md5(emulator.reset(power_on=not episodes).tobytes()), 0.0
            next(neighbour, None)
            for outcome in _outcomes(emulator, actions):
                digest.update(outcome.frame.tobytes() + repr(outcome[1:]).encode())
                score, steps = score + outcome.reward, steps + 1
                next(neighbour, None)
            episodes.append(_Played(digest.hexdigest(), score))
            if states is not None:
                states.append(emulator.save())
    return episodes


def _digests(episodes: list[_Played]) -> list[str]:
    return [episode.digest for episode in episodes]
