"""Repeats one generation of a run from what its log line holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab.auditing import generator as asker
from lab.auditing.attempts import Said
from lab.auditing.lookup import find_output
from lab.errors import InputError
from lab.fuzzing import sampler
from lab.fuzzing.records import Output
from lab.hooks.chat.inputs import Generation
from lab.hooks.chat.template_options import THINKING_SWITCHES
from lab.hooks.loading import load
from lab.hooks.model import Model, require_model
from lab.runs.manifest import FORMAT_VERSION, ModelRecord
from lab.runs.result import Result
from lab.runs.tables import Tidy
from lab.runs.tabular import Tables


class Replay(Result):
    format_version: int = FORMAT_VERSION
    stored: Output | Said
    text: str
    token_ids: list[int]
    identical: bool

    def _tables(self) -> Tables:
        about = {"id": self.stored.id, "condition": self.stored.condition, "stored_text": self.stored.text}
        return {"replay": Tidy([about | {"text": self.text, "identical": self.identical}])}


def replay(folder: str | Path, id: str | None = None, model: Model | None = None) -> Replay:
    """Generate the output with this id again; by default the first hit under noise, or an audit's first example.

    Without `model`, the one that the run names is loaded.
    """
    record, unit, stored = find_output(folder, id)
    if model is None:
        model = load(
            record.name,
            record.adapter,
            record.dtype,
            revision=record.revision,
            backend=record.backend,
            **chat_arguments(record),
        )
    (row,) = _again(require_model(model), [stored], folder)
    if row.token_ids != stored.token_ids:
        if not model.record().matches(record):
            raise InputError(f"the output differs, and so does the model or its adapter from that of {folder}")
        # Rounding depends on the batch's shape and can turn a near-tie, above all in half precision.
        row = _again(model, unit, folder)[unit.index(stored)]
    return Replay(stored=stored, text=row.text, token_ids=row.token_ids, identical=row.token_ids == stored.token_ids)


def chat_arguments(record: ModelRecord) -> dict[str, Any]:
    """Give the arguments of `load` under which the model reads and writes chats as it did in the run."""
    if record.max_reasoning_tokens is None:
        # Version 0.1.0 left thinking to the template, and counted reasoning as part of the answer.
        return {
            "template_options": dict.fromkeys(THINKING_SWITCHES) | record.template_options,
            "max_reasoning_tokens": 0,
        }
    return {"template_options": record.template_options, "max_reasoning_tokens": record.max_reasoning_tokens}


def _again(model: Model, outputs: Sequence[Any], folder: str | Path) -> list[Generation]:
    if isinstance(first := outputs[0], Said):
        return asker.generate(model, outputs, first.max_new_tokens, folder)
    return sampler.generate(model, outputs, first.max_new_tokens)
