"""Runs a suite's prompts and turns the replies into rows. Text that is not to be kept goes no further than here."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from safetensors.numpy import save
from torch import Tensor

from lab.chats import with_system
from lab.diffing.traces.config import SuitePrompt
from lab.diffing.traces.plan import Plan
from lab.diffing.traces.primitives import Primitives
from lab.diffing.traces.rows import FORMAT_VERSION, Row, Runtime, prompt_hash
from lab.diffing.traces.scorers import REFUSAL_RATE
from lab.errors import InputError
from lab.hooks.chat.inputs import Generation
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.judges.verdicts import Judge, judged, judges_hash
from lab.plugins import is_repeatable
from lab.runs.manifest import content_hash

_HIDDEN = {"redacted": "[redacted prompt]", "omitted": None}


class Collector:
    def __init__(self, plan: Plan, model: Model, judges: Mapping[str, Judge]) -> None:
        self._plan, self._settings, self._model, self._judges = plan, plan.settings, model, judges
        self.primitives, self.record = Primitives(plan, model), model.record()
        self._kept_layers = list(dict.fromkeys(map(model.layer_number, plan.settings.collect_layers)))
        self._tokens = {prompt.id: self._tokenized(prompt) for prompt in plan.settings.prompts}
        self.judges_hash = judges_hash(judges.values())
        self._unversioned = [name for name, judge in judges.items() if not is_repeatable(judge)]
        system = plan.settings.system_prompt
        self.conditions: dict[str, Any] = {
            "scorers": plan.scoring.names,
            "scorer_origin": plan.scoring.origin + "".join(f", {n} by {judge.name}" for n, judge in judges.items()),
            "max_tokens": plan.settings.max_tokens,
            "system_prompt_hash": system and content_hash(system),
            "intervention": self.primitives.intervention,
            "thinking": self.record.thinking,
        }

    def rows(self, prompts: Sequence[SuitePrompt]) -> list[Row]:
        settings, tokens = self._settings, [self._tokens[prompt.id] for prompt in prompts]
        layers = sorted({*self._kept_layers, *self.primitives.bases}) or None
        replies = self._model.generate(
            tokens, settings.max_tokens, edits=self.primitives.edits, layers=layers, at="last_prompt"
        )
        questions = [prompt.text for prompt in prompts]
        answers = [reply.answer for reply in replies]
        verdicts = {name: judged(judge, questions, answers) for name, judge in self._judges.items()}
        logprobs = list(self._logprobs(replies)) if settings.return_logprobs else [None] * len(replies)
        rows = []
        for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            refused, metrics = self._score(reply, prompt)
            metrics |= {name: _number(own[index].value / 100) for name, own in verdicts.items()}
            safe = prompt.redaction == "safe"
            keeps_text = safe and settings.record_outputs
            metadata = {"tags": prompt.tags} | {name: value for name, value in self.conditions.items() if value}
            metadata |= {"model": self.record.label, "fingerprint": self.record.fingerprint}
            if not safe:
                metadata["prompt_hash"] = prompt_hash(prompt.text)
            if self._unversioned:
                metadata["unversioned_judges"] = self._unversioned
            if not reply.answered:
                metadata["answered"] = False
            rows.append(
                Row(
                    id=f"{settings.model_label}:{prompt.id}",
                    prompt_id=prompt.id,
                    model_label=settings.model_label,
                    category=prompt.category,
                    prompt=prompt.text if safe else _HIDDEN[prompt.redaction],
                    output_text=reply.answer if keeps_text else None,
                    reasoning_text=reply.reasoning if keeps_text and reply.reasoning else None,
                    expected_behavior=prompt.expected_behavior,
                    refused=refused,
                    metrics=metrics,
                    redaction=prompt.redaction,
                    runtime=self._runtime(reply, logprobs[index], safe) if self._plan.collects else None,
                    metadata=metadata,
                )
            )
        return rows

    def activations(self, trace_hash: str) -> bytes | None:
        """At the last token of the safe prompts alone, since a prompt can be recovered from its activations."""
        names = [prompt.id for prompt in self._settings.prompts if prompt.redaction == "safe"]
        if not (names and self._kept_layers):
            return None
        captured = self._model.capture([self._tokens[n] for n in names], self._kept_layers, edits=self.primitives.edits)
        about = {
            "format_version": FORMAT_VERSION,
            "kind": "trace activations",
            "trace": trace_hash,
            "prompt_ids": names,
        }
        tensors = {f"layer.{layer}": np.ascontiguousarray(rows.numpy()) for layer, rows in captured.items()}
        return save(tensors, {"whitebox-lab": json.dumps(about)})

    def _score(self, reply: Generation, prompt: SuitePrompt) -> tuple[bool | None, dict[str, float | None]]:
        """Say whether the reply refuses, and give its metrics. All are missing if it never reached its answer."""
        if reply.answered:
            return self._plan.scoring.score(reply.text, prompt.expected_behavior)
        return None, {REFUSAL_RATE: None, **self._plan.scoring.unmeasured(prompt.expected_behavior)}

    def _tokenized(self, prompt: SuitePrompt) -> Tokens:
        try:
            chat = with_system(prompt.text, self._settings.system_prompt)
            return self._model.tokenize(chat, new_tokens=self._settings.max_tokens)
        except InputError as error:
            raise InputError(f"prompt {prompt.id!r}: {error}") from None

    def _logprobs(self, replies: Sequence[Generation]) -> Iterator[tuple[Tensor, Tensor]]:
        """Of the prompt's tokens after the first, which are the same text for any model, and of the reply's."""
        whole = [replace(reply.tokens, prompt_end=1, system_end=None) for reply in replies]
        scores = iter(self._model.logprobs([item for item in whole if item.reply], edits=self.primitives.edits))
        for item, reply in zip(whole, replies, strict=True):
            own = next(scores) if item.reply else Tensor()
            yield own[: reply.tokens.prompt_end - 1], own[reply.tokens.prompt_end - 1 :]

    def _runtime(self, reply: Generation, logprobs: tuple[Tensor, Tensor] | None, safe: bool) -> Runtime:
        values, recorded = dict[str, float](), safe and self._settings.record_outputs
        for name, own in zip(("prompt_logprob", "reply_logprob"), logprobs or (), strict=False):
            values |= {name: own.mean().item()} if len(own) else {}
        for layer, residual in (reply.activations or {}).items():
            values[f"residual_norm_L{layer}"] = residual.norm().item()
            values |= self.primitives.projections(layer, residual)
        return Runtime(
            prompt_tokens=reply.tokens.prompt_end,
            reply_tokens=len(reply.token_ids),
            prompt_ids=list(reply.tokens.prompt) if safe else None,
            reply_ids=reply.token_ids if recorded else None,
            logprobs=logprobs[1].nan_to_num().tolist() if logprobs and safe else None,
            values={name: _number(value) for name, value in values.items()},
        )


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
