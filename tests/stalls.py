"""Small tasks on which an agent stalls for one known reason, or for none."""

import flax.linen as nn
import gin
import gymnasium
import jax.numpy as jnp
import numpy as np

import dopamine_memento as dm
from dopamine_memento.networks.torsos import Torso
from dopamine_memento.training.hooks import Hook


@gin.configurable
class Quiz(gymnasium.Env):
    """A walk, on which any action will do, and then random questions with four answers each."""

    def __init__(self, questions=16, length=10, walk=0, wrong=0.0, right=1.0, noise=0.0):
        self.observation_space = gymnasium.spaces.Box(0, 1, (questions + 1,))
        self.action_space = gymnasium.spaces.Discrete(4)
        self.length, self.walk, self.pay, self.noise = length, walk, (wrong, right), noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.ask(), self.info()

    def step(self, action):
        reward = 0.0
        if self.time >= self.walk:
            reward = self.pay[action == self.question % 4] + self.noise * self.np_random.normal()
        self.time += 1
        return self.ask(), reward, self.time == self.walk + self.length, False, self.info()

    def ask(self):
        frame = np.zeros(self.observation_space.shape, np.float32)
        self.question = int(self.np_random.random() * (len(frame) - 1))
        frame[self.question if self.time >= self.walk else -1] = 1
        return frame

    def info(self):
        return {"room": int(self.time >= (self.walk or self.length // 2))}


@gin.configurable
class TwoRooms(gymnasium.Env):
    """The frame holds the room and two dials, of which the room says which one to read out."""

    observation_space = gymnasium.spaces.Box(-1, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {"room": self.room}

    def step(self, action):
        reward = float(action == (self.frame[self.room] > 0))
        self.time += 1
        return self.look(), reward, self.time == 10, False, {"room": self.room}

    def look(self):
        self.room = int(self.time >= 5)
        self.frame = np.array([*self.np_random.uniform(-1, 1, 2), self.room], np.float32)
        return self.frame


@gin.configurable
def room_of(moment):
    return moment.info["room"]


@gin.configurable
class Narrow(Torso):
    """Both dials pass through one linear unit, so one room's gain is the other's loss."""

    dense_units: int = 32

    def encode(self, x):
        return jnp.concatenate([nn.Dense(1)(x[:, :2]), x[:, 2:]], axis=-1)


@gin.configurable
class KillUnits(Hook):
    """Leaves the first network with no live hidden unit."""

    def start(self, run):
        if not run.steps:
            layer = run.agent.weights.params["params"]["torso"]["Dense_0"]
            layer["bias"] -= 10


@gin.configurable
class Cells(nn.Module):
    def __call__(self, x):
        return x


@gin.configurable
def table_head(layer, features, inputs):
    """A lookup table, with an entry for each room and question: nothing is shared."""
    in_room = [(inputs.context == room)[:, None] * features for room in (0, 1)]
    cells = jnp.concatenate(in_room, axis=-1)
    return layer("")(cells) - layer("")(0 * cells)


COMMON = [
    "import tests.stalls",
    "Runner.create_environment_fn = @Quiz",
    "Runner.context_fn = @room_of",
    "create_runner.schedule = 'continuous_train'",
    "Runner.num_iterations = 1",
    "Runner.training_steps = 4000",
    "Runner.num_envs = 16",
    "Runner.num_workers = 0",
    "Runner.clip_rewards = False",
    "create_agent.agent_name = 'jax_dqn'",
    "JaxDQNAgent.network = @MLPTorso",
    "JaxDQNAgent.stack_size = 1",
    "JaxDQNAgent.gamma = 0.0",
    "JaxDQNAgent.min_replay_history = 100",
    "JaxDQNAgent.update_period = 4",
    "JaxDQNAgent.block_updates = 8",
    "JaxDQNAgent.epsilon_decay_period = 1000",
    "JaxDQNAgent.epsilon_train = 0.3",
    "ReplayBuffer.max_capacity = 4000",
    "create_optimizer.learning_rate = 3e-3",
    "Diagnosis.fork_share = 0.5",
    "Diagnosis.num_episodes = 32",
    "Resources.cores_per_run = 1000",
]
MLP = ["MLPTorso.hidden_units = (32,)"]
WALK = [
    "Quiz.walk = 30",
    "Quiz.length = 2",
    "Quiz.questions = 256",
    "Remedies.late_steps = 1",
    "Diagnosis.fork_share = 1",
    "Diagnosis.num_episodes = 128",
    "Runner.num_eval_envs = 32",
]

CAUSES = {
    "still_learning": [
        *MLP,
        "Quiz.questions = 256",
        "create_optimizer.learning_rate = 2e-4",
        "Diagnosis.fork_share = 1",
    ],
    "update_noise": [
        "JaxDQNAgent.network = @Cells",
        "Quiz.noise = 0.5",
        "ReplayBuffer.batch_size = 4",
        "create_optimizer.learning_rate = 0.3",
    ],
    "exploration": [
        *MLP,
        "Quiz.wrong = 0.6",
        "JaxDQNAgent.min_replay_history = 0",
        "JaxDQNAgent.epsilon_decay_period = 1",
        "JaxDQNAgent.epsilon_train = 0.0",
    ],
    "plasticity": [*MLP, "Runner.hooks = [@KillUnits]"],
    "practice": [*MLP, *WALK],
    "interference": ["Runner.create_environment_fn = @TwoRooms", "JaxDQNAgent.network = @Narrow"],
}
NOTHING = {
    # No action matters.
    "luck": [*MLP, "Quiz.wrong = 1.0", "Quiz.noise = 1.0"],
    # The parent already answers every question.
    "solved": [*MLP, "Quiz.questions = 4", "Quiz.noise = 0.2"],
    # Practice helps here, and so would Memento, but nothing can interfere.
    "table": [
        *WALK,
        "JaxDQNAgent.network = @Cells",
        "create_agent.head = @table_head",
        "create_optimizer.learning_rate = 2e-2",
        "Diagnosis.forks = ['split']",
    ],
}


def diagnose(path, task, seed=0, more=()):
    return dm.diagnose(
        path, [], [*COMMON, *(CAUSES | NOTHING)[task], f"Runner.seed = {seed}", *more]
    )
