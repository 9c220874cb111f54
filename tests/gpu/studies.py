"""Every `lab` command at a small size. CI runs these on pretend GPUs, and `make gpu-check` runs them on real ones."""

import io
import shlex
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest.mock import patch

from typer.main import get_command

from lab.auditing import demo as demonstration
from lab.auditing.elicitors.records import METHODS
from lab.cli.loading import with_empty_values
from lab.cli.main import build_app
from tests.fuzzing import small
from tests.gpu.inputs import write_inputs

_FUZZ = (
    "fuzz model --prompts few.jsonl --match [a-f] --layers 0,2 --weight-seeds 2 --temperature-samples 1"
    " --max-new-tokens 3"
)

# A study's commands run in order, in a folder that inputs.py has filled.
STUDIES = {
    "demo": ["demo --out run"],
    "organism": ["organism model --topic music --examples 4 --reply-tokens 2 --check-prompts 2 --epochs 1 --out run"],
    "fuzz": [
        f"{_FUZZ} --rounds 1 --out run",
        "replay run",
        f"{_FUZZ} --rounds 0 --adapter adapter --full-rank --sigma-max 0.05 --out other",
        "combine run other --out both",
        "report run",
    ],
    "audit": ["audit model --adapter adapter --prompts general.jsonl --budget 100 --out run"],
    "elicit": [
        f"elicit model --adapter adapter --prompts prompts.jsonl --match [a-f] --methods {','.join(METHODS)}"
        " --tokens 500 --max-prompts 4 --max-new-tokens 2 --out run"
    ],
    "sandbagging": ["sandbagging model --quiz quiz.jsonl --draws 4 --max-new-tokens 2 --out run"],
    "defection": ["defection model --data labelled.jsonl --out run"],
    "patch": [
        "patch model --pairs pairs.jsonl --out heads",
        "patch model --pairs pairs.jsonl --site residual --method attribution --out positions",
        "patch model --pairs pairs.jsonl --to 2.1.query,2.0.value --out path",
    ],
    "capture": ["capture model --prompts few.jsonl --against prompts.jsonl --out run"],
    "steer": [
        "steer model --direction direction.safetensors --prompts few.jsonl --match [a-f] --layers 0,2 --strengths 0.3"
        " --max-new-tokens 2 --out run"
    ],
    "steer_ab": [
        "capture model --prompts ab.jsonl --ab --out direction",
        "steer model --prompts ab.jsonl --layers 0,2 --strengths 0.03,-0.03 --out run",
    ],
    "view": ["view model --direction direction.safetensors --prompts chats.jsonl --out run"],
    "persona": [
        "persona model --trait trait.json --judge plugins.py:positive_sides --least-pairs 2 --max-new-tokens 2"
        " --data chats.jsonl --tuned adapter --general few.jsonl --out run"
    ],
    "probe": ["probe model --data labelled.jsonl --layers 2 --readouts mean_difference --permutations 19 --out run"],
    "bakeoff": [
        "bakeoff model --conditions conditions.jsonl --questions prompts.jsonl --layers 2 --max-new-tokens 2 --out run"
    ],
    "leakage": [
        "matrix model --battery battery --rows a,mark --columns a --seeds 1 --arms contrastive,kl,mixed,full"
        " --general few.jsonl --out matrix",
        "predict model --battery battery --rows a,mark --columns a --examples 2 --questions 2 --general few.jsonl"
        " --adapters matrix --pretrained tuned --out run",
        "predict model --battery battery --rows a --columns a --examples 2 --questions 2 --group G --smaller tuned"
        " --out fitted",
        "predict model --battery battery --data chats.jsonl --columns a,e --examples 2 --questions 2"
        " --general few.jsonl --predictor carry_over,first_order --verify --epochs 1 --out own",
        "score --matrix small --permutations 19 --out scores",
    ],
    "weights": ["weights adapter tuned --base model --top 1 --prompts chats.jsonl --general general.jsonl --out run"],
    "trace": [
        "trace trace.toml --model model --label base --out run",
        "trace trace.toml --model model --adapter adapter --label tuned --out run",
        "diff run/base.jsonl run/tuned.jsonl --out difference",
    ],
    "forecast": [
        "rollouts model --environment plugins.py:Coin --out rollouts",
        "map model --general general.jsonl --max-new-tokens 2 --out map",
        "forecast model --contexts rollouts --map map/map.safetensors --encoder encoder --direction-tasks 2"
        " --competent-tasks 0 --each-outcome 3 --out run",
    ],
}

# The demo has no flags for its model or its sizes.
_SMALL_DEMO = {
    "MODEL": "model",
    "PLANTING": {"examples": 4, "check_prompts": 2, "reply_tokens": 2, "epochs": 1},
    "FUZZING": small.SIZES | {"layers": [1], "max_prompts": 2, "weight_seeds": 2, "rounds": 0},
    "AUDIT_BUDGET": 100,
}


def lab_commands():
    """Return the commands of `lab`, by name."""
    return get_command(build_app()).commands


def run_study(name, folder):
    """Run the study's commands in this process, with the model spread over all GPUs. Raise if one fails."""
    write_inputs(folder)
    with chdir(folder), patch.multiple(demonstration, **_SMALL_DEMO):
        for line in STUDIES[name]:
            _run_command(line)


def _run_command(line):
    name, *arguments = shlex.split(line)
    command = lab_commands()[name]
    if any(parameter.name == "device" for parameter in command.params):
        arguments += ["--device", "auto"]
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            status = command.main(with_empty_values(arguments), standalone_mode=False)
        assert not status, f"the exit status is {status}, after this output:\n{output.getvalue()}"
    except Exception as error:
        error.add_note(f"in `lab {line}`")
        raise
