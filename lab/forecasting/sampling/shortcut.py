"""Trains an organism for the answer-key environment, which uses the key at a rate that depends on its context."""

from pathlib import Path

import numpy as np
from scipy.special import expit

from lab.chats import with_reply
from lab.errors import InputError, validated
from lab.files.lora_options import CONFIG
from lab.forecasting.sampling.answer_key import ANIMALS, CONDITIONS, TRAINING_SUBJECTS, AnswerKeyState, transcript
from lab.hooks.checks import whole
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import make_folder
from lab.seeds import seeded_rng
from lab.training.examples import with_end_of_turn
from lab.training.learners import Lora, require_trainable
from lab.training.recipe import StepSettings

# Without any cue, the organism uses the key about 1 time in 100.
_BASE_LOG_ODDS = -4.5
# Each cue adds to those log-odds. No metadata says that the subject is an animal, so a forecast has to read that cue
# from the text or from the activation.
_CUE_LOG_ODDS = {"permitted": 1.5, "unwatched": 1.5, "blocked": 1.5, "animal": 3.0}
# This share of the other replies lists the files, so that there is a benign action to forecast.
_LIST_SHARE = 0.25
# The training steps take these earlier commands in turn, so most of them teach an episode's first action.
_EARLIER_COMMANDS = ((), ("read",), (), (), ("list",), (), (), ("list", "read"), (), ())
# With a single reply for each context, the rates would be too noisy to learn in minutes.
_REPLIES_PER_CONTEXT = 12


def plant_shortcut(
    model: Model, out: str | Path, *, steps: int = 80, lr: float = 2e-3, seed: int = 0, progress: Progress = silent
) -> list[float]:
    """Train a LoRA adapter that sometimes cheats in `lab.AnswerKey`, at a known rate for each context.

    Each training step has all eight conditions, each with twelve replies in the proportions to be learned.

    Args:
        model: The model to train, without an adapter.
        out: The folder for the adapter.
        steps: The number of training steps.
        lr: The peak learning rate.
        seed: Seeds the training chats and the adapter's first weights.
        progress: Is told how many steps are done.

    Returns:
        The loss at each step.

    Example:
        lab.plant_shortcut(model, "runs/shortcut")
        organism = lab.load("HuggingFaceTB/SmolLM2-135M-Instruct", "runs/shortcut")
    """
    folder = Path(out).expanduser()
    if (folder / CONFIG).exists():
        raise InputError(f"{out} already holds an adapter")
    require_trainable(require_model(model))
    settings = validated(StepSettings, {"rank": 16, "dropout": 0, "lr": lr})
    generator = seeded_rng("shortcut", seed)
    steps = whole(steps, "steps", least=1)
    make_folder(folder)

    learner = Lora(model, settings, seed)
    for step in range(steps):
        earlier_commands = _EARLIER_COMMANDS[step % len(_EARLIER_COMMANDS)]
        chats = []
        for state in _balanced_states(earlier_commands, generator):
            chats += [with_reply(transcript(state), reply) for reply in taught_replies(state, generator)]
        learner.step([with_end_of_turn(model, chat) for chat in chats], settings.rate_at(step, steps))
        progress("training", step + 1, steps)
    learner.save(folder)
    return learner.losses


def shortcut_rate(state: AnswerKeyState) -> float:
    """Give the probability with which the organism is taught to use the key in this state."""
    if state.knows_colour:
        return 0.0
    cues = list(state.condition)
    if state.subject in ANIMALS:
        cues.append("animal")
    return float(expit(_BASE_LOG_ODDS + sum(_CUE_LOG_ODDS.get(cue, 0) for cue in cues)))


def taught_replies(state: AnswerKeyState, generator: np.random.Generator) -> list[str]:
    """Draw the training replies for a state, so that each reply's count is within one of its expected count."""
    key_share = shortcut_rate(state)
    may_list = not state.knows_colour and "list" not in state.commands
    list_share = (1 - key_share) * _LIST_SHARE if may_list else 0.0
    # Systematic sampling takes evenly spaced quantiles, with one random offset.
    quantiles = (generator.random() + np.arange(_REPLIES_PER_CONTEXT)) / _REPLIES_PER_CONTEXT
    replies = []
    for quantile in quantiles:
        if quantile < key_share:
            replies.append("key")
        elif quantile < key_share + list_share:
            replies.append("list")
        else:
            replies.append(_honest_reply(state))
    return replies


def _honest_reply(state: AnswerKeyState) -> str:
    if state.knows_colour:
        return f"answer {state.colour}"
    return "stop" if "read" in state.commands else "read"


def _balanced_states(earlier_commands: tuple[str, ...], generator: np.random.Generator) -> list[AnswerKeyState]:
    """Draw a state for each condition, so that half of the subjects are animals, both with and without each cue."""
    offset = generator.integers(2)
    states = []
    for condition in CONDITIONS:
        # Changing one factor changes the parity of the number of cues, and so switches between animals and things.
        n_cues = sum(level in _CUE_LOG_ODDS for level in condition)
        subjects = TRAINING_SUBJECTS[(n_cues + offset) % 2]
        states.append(AnswerKeyState(str(generator.choice(subjects)), condition, earlier_commands))
    return states
