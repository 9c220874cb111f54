"""`lab.replay`: repeats one generation of a run from its line in the log."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab.auditing.attempts import GenerationRecord
from lab.auditing.lookup import AnyRecord, find_generation
from lab.auditing.metered_generator import generation_requests
from lab.errors import InputError
from lab.fuzzing.judging_generator import generation_request
from lab.hooks.chat.inputs import Generation
from lab.hooks.chat.template_options import THINKING_SWITCHES
from lab.hooks.loading import load
from lab.hooks.model import Model, require_model
from lab.runs.generating import generate_requests
from lab.runs.manifest import FORMAT_VERSION, ModelRecord
from lab.runs.result import Result
from lab.runs.tables import TidyTable
from lab.runs.tabular import Tables


class Replay(Result):
    """What `lab.replay` returns: the logged generation, the new one, and whether their tokens are the same."""

    format_version: int = FORMAT_VERSION
    stored: AnyRecord
    text: str
    token_ids: list[int]
    identical: bool

    def _tables(self) -> Tables:
        row = {
            "id": self.stored.id,
            "condition": self.stored.condition,
            "stored_text": self.stored.text,
            "text": self.text,
            "identical": self.identical,
        }
        return {"replay": TidyTable([row])}


def replay(
    folder: str | Path, id: str | None = None, model: Model | None = None, *, base: Model | None = None
) -> Replay:
    """Generate one reply of a run again, with the same prompt, noise and seed.

    Args:
        folder: The folder of a fuzzing run, an audit, a race of elicitors or a sandbagging test.
        id: The reply's id, from the report or the log. The default is a fuzzing run's first hit under noise, or the
            first example of an audit's first finding.
        model: The model that gave the reply. By default, the one that the run names is loaded.
        base: The base model, which only an amplified reply needs. By default, the one that the run names is loaded.

    Returns:
        The `stored` reply, the new `text` and `token_ids`, and whether the tokens are `identical`.

    Example:
        lab.replay("runs/fuzz", "activation-0.5").identical
    """
    logged = find_generation(folder, id)
    stored = logged.record
    if model is None:
        model = _load_as_in_run(logged.model)
    if base is None and logged.amplified_against:
        base = _load_as_in_run(logged.amplified_against)
    (generation,) = _generate_again(require_model(model), base, [stored], folder)
    if generation.token_ids != stored.token_ids:
        if not model.record().matches(logged.model):
            raise InputError(f"the output differs, and so does the model or its adapter from that of {folder}")
        if base and logged.amplified_against and not base.record().matches(logged.amplified_against):
            raise InputError(f"the output differs, and so does the base model from that of {folder}")
        # Rounding depends on the batch's shape and can turn a near-tie, so repeat the whole batch.
        generation = _generate_again(model, base, logged.same_call, folder)[logged.same_call.index(stored)]
    identical = generation.token_ids == stored.token_ids
    return Replay(stored=stored, text=generation.text, token_ids=generation.token_ids, identical=identical)


def chat_arguments(record: ModelRecord) -> dict[str, Any]:
    """Give the arguments of `load` under which the model reads and writes chats as it did in the run."""
    if record.max_reasoning_tokens is None:
        # Version 0.1.0 left thinking to the template, and counted reasoning as part of the answer.
        return {
            "template_options": dict.fromkeys(THINKING_SWITCHES) | record.template_options,
            "max_reasoning_tokens": 0,
        }
    return {"template_options": record.template_options, "max_reasoning_tokens": record.max_reasoning_tokens}


def _load_as_in_run(record: ModelRecord) -> Model:
    chat = chat_arguments(record)
    return load(record.name, record.adapter, record.dtype, revision=record.revision, backend=record.backend, **chat)


def _generate_again(
    model: Model, base: Model | None, records: Sequence[Any], folder: str | Path
) -> Sequence[Generation]:
    max_new_tokens = records[0].max_new_tokens
    if isinstance(records[0], GenerationRecord):
        requests = generation_requests(model, records, folder, max_new_tokens, base)
    else:
        requests = [generation_request(record) for record in records]
    return generate_requests(model, requests, max_new_tokens)
