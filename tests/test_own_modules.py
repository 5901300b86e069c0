"""A user's modules in the working directory, beside files that came with a run."""

import os

from tests.helpers import ROOT, command_line, results, run_python, task_bindings

MINE = """
import flax, gin, gymnasium

gymnasium.register("Mine-v0", entry_point="my_game:Game")

@gin.configurable
def make():
    import my_wrappers
    return my_wrappers.Doubled(gymnasium.make("Mine-v0"))
"""
WRAPPERS = """
import gymnasium

class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward
"""
FILES = {
    "mine": MINE,
    "my_game": "from dopamine_memento.envs.tasks import Chain as Game",
    "my_wrappers": WRAPPERS,
    **dict.fromkeys(["libtpu", "_winapi", "numexpr"], "open('mark', 'a').close()"),
}


def test_they_find_each_other_but_no_library_finds_their_neighbours(tmp_path):
    for name, source in FILES.items():
        (tmp_path / f"{name}.py").write_text(source)
    bindings = [
        "import mine",
        *task_bindings("make", Runner__num_iterations=1, Runner__num_workers=1),
    ]
    resume = "import dopamine_memento as dm; dm.train('run', [], ['Runner.num_iterations = 2'])"
    for arguments in (
        ["-m", "dopamine_memento", *command_line("train", "run", [], bindings)],
        ["-c", resume],
    ):
        finished = run_python(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
        assert finished.returncode == 0, finished.stderr
    assert [row["train_max_return"] for row in results(tmp_path / "run")[0]] == [2, 2]
    assert not (tmp_path / "mark").exists()
