"""Which bindings a trained agent still needs, and which may change when it plays."""

import inspect

import gin

from dopamine_memento.agents.agent import Agent
from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config, referred_to
from dopamine_memento.messages import UserError

_FOR_TRAINING = (
    *("hooks", "loss_terms", "stored_outputs", "reward_transforms", "learning_check"),
    *("replay_scheme", "regulariser", "optimizer", "learning_rate", "epsilon_fn"),
    *("augmentation", "start_states"),
)
# Besides the environment's own, and those of the user's modules.
_EVALUATION_PARAMETERS = (
    "epsilon_eval",
    "seed",
    "num_eval_envs",
    "num_workers",
    "max_steps_per_episode",
)


def check_changes(config: Config, stored: Config, is_saved_policy: bool = False) -> None:
    # A user's own part that only training calls, such as a reward transform.
    training_only = {
        reference.configurable.selector
        for key, value in config.bindings.items()
        if not gin_files.may_shape_the_environment(key) and key.parameter != "network"
        for reference in gin.config.iterate_references(value)
    }
    for key, value in config.bindings.items():
        is_free = key.parameter in _EVALUATION_PARAMETERS or (
            gin_files.may_shape_the_environment(key) and key.selector not in training_only
        )
        # A run keeps its plain weights beside their average; a saved policy keeps one of the two.
        is_free |= str(key) == "Remedies.average" and not (value or is_saved_policy)
        if not is_free and value != stored.bindings.get(key, ...):
            raise UserError(
                f"{key} cannot be changed for an evaluation. The environment's bindings can, and "
                f"{', '.join(_EVALUATION_PARAMETERS)}."
            )


def with_levels(config: Config, level: int | None, is_launched: bool) -> Config:
    """The Procgen levels that an evaluation's bindings or `level` name are those that it plays."""
    name = "create_procgen_environment"
    given = {
        key.parameter: value
        for key, value in config.bindings.items()
        if key.configurable == name and config.origins[key] is gin_files.Origin.BINDING
    }
    names_levels = bool(given.keys() & {"start_level", "num_levels"})
    if level is not None:
        if not config.binds(name):
            raise UserError("Only Procgen has levels to choose.")
        if names_levels:
            raise UserError("Choose either a level, or bindings for start_level and num_levels.")
        config = config.extend([], [f"{name}.start_level = {level}", f"{name}.num_levels = 1"])
    elif is_launched and (names_levels or "evaluation_levels" in given):
        raise UserError("A start state has its own level. To choose others, add from_game_start.")
    elif not names_levels:
        return config
    if given.get("evaluation_levels") == "all":
        raise UserError(f"{name}.evaluation_levels = 'all' would ignore the levels that you chose.")
    return config.set({f"{name}.evaluation_levels": "training"})


def _is_ours(selector: str) -> bool:
    return gin_files.module_of(selector).startswith("dopamine_memento.")


def without_training(config: Config, *more: str, keep_imports: bool = False) -> Config:
    """Leaves out the parts that only training calls, and the user's modules if none is left."""

    def is_dropped(key: gin_files.Key) -> bool:
        target = gin_files.target_of(key.selector)
        is_agent = inspect.isclass(target) and issubclass(target, Agent)
        is_named = key.parameter in (*_FOR_TRAINING, *more) or key.configurable == "Probes"
        return is_named and (is_agent or _is_ours(key.selector))

    kept = {key: value for key, value in config.bindings.items() if not is_dropped(key)}
    while True:
        referred, bound = referred_to([*kept.values()]), {key.selector for key in kept}
        if not (orphans := (referred_to([*config.bindings.values()]) - referred) & bound):
            break
        kept = {key: value for key, value in kept.items() if key.selector not in orphans}
    needs_imports = keep_imports or not all(map(_is_ours, referred | bound))
    return Config(config.imports if needs_imports else (), kept)
