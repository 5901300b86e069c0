"""The library's settings that are not part of an algorithm, by their full names."""

# These never change a result.
RESOURCES = (
    "Runner.num_workers",
    "Runner.worker_timeout_seconds",
    "Runner.keep_policy_period",
    "Runner.profile_steps",
    "Probes.period_iterations",
    "ReplayBuffer.frames_on_device",
    "PPOAgent.frames_on_device",
    "PQNAgent.frames_on_device",
)
# This changes no result either, but it adds columns to the logs.
LOGGING = ("create_agent.debug_mode",)

# These say where a run ends.
STEP_BUDGET, TIME_BUDGET = "Runner.step_budget", "Runner.time_budget_seconds"
LENGTH = ("Runner.num_iterations", STEP_BUDGET, TIME_BUDGET)

# A run may be resumed with other values for these.
RESUMABLE = (*LENGTH, *RESOURCES)

# These tell the runs of one variant apart: its game, its seed and its parent.
OF_ONE_RUN = (
    "create_atari_environment.game_name",
    "create_procgen_environment.game_name",
    "create_minatar_environment.game_name",
    "create_gym_environment.environment_name",
    "Runner.seed",
    "Memento.parent_dir",
    "Fork.parent_dir",
    "Diagnosis.parent_dir",
)
