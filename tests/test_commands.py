import os

import pytest

from dopamine_memento import UserError
from dopamine_memento.launchers import main
from dopamine_memento.launchers.commands import COMMANDS
from dopamine_memento.messages import cause_in
from tests.helpers import command_line, results, run_python, task_bindings


def test_the_readmes_two_commands_work_from_a_wheel_in_another_directory(tmp_path, site):
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = "from dopamine_memento.config.gin_files import SHIPPED; print(SHIPPED)"
    assert run_python("-c", script, **elsewhere).stdout.startswith(str(site))
    short = [
        "create_atari_environment.game_name='Breakout'",
        "Runner.num_iterations=1",
        "Runner.training_steps=1200",
        "Runner.num_envs=4",
        "JaxRainbowAgent.min_replay_history=1160",
    ]
    for arguments in (
        command_line("train", "runs/parent", ["atari/rainbow.gin"], short),
        command_line(
            "train",
            "runs/memento",
            ["atari/rainbow.gin", "memento.gin"],
            [*short, "Memento.parent_dir='runs/parent'"],
        ),
    ):
        finished = run_python("-m", "dopamine_memento", *arguments, **elsewhere)
        assert finished.returncode == 0, finished.stderr
    assert results(tmp_path / "runs/memento")[0][0]["updates"] > 0


def test_an_error_is_one_line_without_a_traceback(tmp_path):
    binding = "create_atari_environment.game_name='Brekout'"
    arguments = command_line("train", tmp_path / "run", ["atari/dqn.gin"], [binding])
    finished = run_python("-m", "dopamine_memento", *arguments)
    assert finished.returncode == 1 and finished.stderr.count("\n") == 1
    assert "Did you mean Breakout" in finished.stderr


def test_experiment_ends_with_a_table_and_a_plot_and_evaluate_prints_a_score(tmp_path, capsys):
    bindings = task_bindings(
        "ConflictingCorridor", Experiment__num_episodes=3, Interference__num_updates=10
    )
    main.run(command_line("experiment", tmp_path, [], bindings))
    printed = capsys.readouterr().out
    for row in ("Parent", "Memento", "Frozen parent", "Continued parent", "Relay"):
        assert row in printed
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    main.run([*command_line("evaluate", tmp_path / "memento_1"), "--num_episodes=4"])
    assert "Mean return of 4 episodes" in capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_short(name, capsys):
    main.run([name, "--help"])
    printed = capsys.readouterr().out
    assert all(f"--{flag}" in printed for flag in COMMANDS[name].flag_names)
    assert printed.count("\n") < 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean train"),
        (["train"], "--base_dir is required"),
        (["train", "--base_dir=x", "--video=a.mp4"], "Unknown command line flag 'video'"),
        (["train", "--base_dir=x", "--gin_files", "a.gin", "b.gin"], "Unexpected argument 'b.gin'"),
    ],
)
def test_bad_command_lines(arguments, message):
    with pytest.raises(UserError, match=message):
        main.run(arguments)


def test_a_failures_cause_is_found_above_jaxs_note_on_its_frames():
    code = "import jax; jax.jit(lambda x: 1 / 0)(1)"
    assert cause_in(run_python("-c", code).stderr) == "ZeroDivisionError: division by zero"
