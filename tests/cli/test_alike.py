"""Commands take the same flags for the same things."""

from typer.main import get_command

from lab.cli.main import build_app

COMMANDS = get_command(build_app()).commands
FLAGS = {name: {flag.opts[0]: flag for flag in command.params} for name, command in COMMANDS.items()}
LOADING = {"--adapter", "--dtype", "--device", "--revision", "--template-options", "--trust-remote-code"}


def having(flag):
    return {name for name, flags in FLAGS.items() if flag in flags}


def test_every_command_takes_out_and_those_with_a_model_take_its_flags():
    assert having("--out") == set(COMMANDS) and len(having("model")) > 12
    for name in having("model"):
        assert COMMANDS[name].params[0].name == "model" and LOADING | {"--seed", "--allow-pickle"} <= FLAGS[name].keys()


def test_flags_that_belong_together_come_together():
    assert (
        having("--ray") == having("--workers") == having("--gpus-per-worker") == {"fuzz", "audit", "matrix", "predict"}
    )
    assert having("--backend") == {"fuzz", "matrix", "rollouts"}
    assert having("--judge") == having("--judge-batch") >= having("--match") == having("--rubric")


def test_every_flag_is_explained():
    shown = [flag for flags in FLAGS.values() for name, flag in flags.items() if name.startswith("--")]
    assert [flag.name for flag in shown if not (flag.help or flag.hidden)] == []
