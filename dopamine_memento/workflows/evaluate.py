"""`evaluate`: scores and video from a stored run."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento.config import gin_files
from dopamine_memento.envs.snapshots import verify_snapshots
from dopamine_memento.messages import UserError
from dopamine_memento.policies.bindings import check_changes, with_levels
from dopamine_memento.policies.outside import CallablePolicy, on_one_lane
from dopamine_memento.policies.policy import load_policy
from dopamine_memento.policies.stages import runs_at
from dopamine_memento.store import logs, snapshots
from dopamine_memento.training.evaluation import play_episodes
from dopamine_memento.training.setup import Stream
from dopamine_memento.training.video import VideoRecorder


def evaluate(
    base_dir: str | Path,
    gin_bindings: Sequence[str] = (),
    num_episodes: int = 30,
    snapshot: str | Path | None = None,
    from_game_start: bool = False,
    video: str | Path | None = None,
    iteration: int | None = None,
    level: int | None = None,
    policy: CallablePolicy | None = None,
) -> pd.DataFrame:
    """Plays fresh episodes with a run's newest weights or an experiment's relay: a row for each.

    Episodes begin where the run's own do, or at the file `snapshot`, or `from_game_start`.
    `video` is an MP4 file to record one of them in. `iteration` picks a policy that was kept
    (see `Runner.keep_policy_period`), and `level` a Procgen level. `policy` is a callable that
    plays in place of the run's agent.
    """
    if num_episodes < 1:
        raise UserError(f"num_episodes must be at least 1, not {num_episodes}.")
    from_game_start = from_game_start or level is not None
    if snapshot and from_game_start:
        raise UserError("Choose either a snapshot, or the start of the game or of a level.")
    if video and Path(video).suffix.lower() != ".mp4":
        raise UserError(f"The video's name must end in .mp4, unlike {str(video)!r}.")
    gin_files.import_named([], gin_bindings)
    *earlier_stages, run = runs_at(base_dir)
    stored, from_game_start = run.config(), from_game_start or bool(earlier_stages)
    is_launched = bool(snapshot or (run.stage and not from_game_start))
    config = with_levels(stored.extend(bindings=gin_bindings), level, is_launched)
    check_changes(config, stored)
    with run.built(config) as setup, contextlib.ExitStack() as resources:
        config.check_all_used()
        if policy and iteration is not None:
            raise UserError("Choose either a policy of your own, or one of the run's iterations.")
        if policy:
            player, iteration = on_one_lane(policy, setup), 0
        else:
            trained = load_policy(base_dir, iteration, gin_bindings)
            player, iteration = trained.for_lanes, trained.stages[-1].iteration
        if snapshot:
            setup.check_environment(launches=True)
            loaded = [snapshots.load(Path(snapshot).expanduser())]
            starts = verify_snapshots(loaded, setup.game, setup.agent.stack_size)
        else:
            starts = [] if from_game_start else run.start_states(setup)
        envs = resources.enter_context(setup.open_evaluation_envs(1 if policy else None))
        watchers = []
        if video:
            recorder = VideoRecorder(envs, Path(video).expanduser())
            watchers.append(resources.enter_context(contextlib.closing(recorder)))
        seed = setup.seed(Stream.SCORING)
        episodes = play_episodes(envs, player, seed, starts, num_episodes, *watchers)
    return pd.DataFrame(logs.episode_row("eval", iteration, episode) for episode in episodes)
