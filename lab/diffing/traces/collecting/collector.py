"""Generates the replies to a suite's prompts, and turns each into a row of the trace.

Redacted text goes no further than this module, so it reaches neither the trace nor the run's log.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save
from torch import Tensor

from lab.chats import with_system
from lab.diffing.traces.collecting.plan import TracePlan
from lab.diffing.traces.collecting.primitives import ActivationPrimitive
from lab.diffing.traces.config import SuitePrompt
from lab.diffing.traces.rows import FORMAT_VERSION, RuntimeEvidence, TraceRow, prompt_hash
from lab.diffing.traces.scorers import REFUSAL_RATE, ReplyScores
from lab.errors import InputError
from lab.hooks.chat.inputs import Generation
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.judges.verdicts import Judge, judge_answers, judges_hash
from lab.plugins import is_repeatable
from lab.runs.manifest import content_hash

_TEXT_IN_PLACE_OF_PROMPT = {"redacted": "[redacted prompt]", "omitted": None}


class _Logprobs(NamedTuple):
    prompt: Tensor
    """For the prompt's tokens after the first. These score the same text under any model."""
    reply: Tensor


class RowCollector:
    """Runs one model on the prompts of a plan. `judges` holds a judge for each further metric."""

    def __init__(self, plan: TracePlan, model: Model, judges: Mapping[str, Judge]) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._model = model
        self._judges = judges
        self.primitive = ActivationPrimitive(plan, model)
        self.model_record = model.record()
        self._collected_layers = list(dict.fromkeys(map(model.layer_number, plan.settings.collect_layers)))
        self._tokens = {prompt.id: self._tokenize(prompt) for prompt in plan.settings.prompts}
        self.judges_hash = judges_hash(judges.values())
        self._unversioned_metrics = [metric for metric, judge in judges.items() if not is_repeatable(judge)]

        judge_names = [f"{metric} by {judge.name}" for metric, judge in judges.items()]
        system_prompt = plan.settings.system_prompt
        self.conditions: dict[str, Any] = {
            "scorers": plan.scorer.names,
            "scorer_origin": ", ".join([plan.scorer.origin, *judge_names]),
            "max_tokens": plan.settings.max_tokens,
            "system_prompt_hash": content_hash(system_prompt) if system_prompt else system_prompt,
            "intervention": self.primitive.intervention,
            "thinking": self.model_record.thinking,
        }
        """How the rows are made. Each row repeats this, so that a diff can tell whether two traces are comparable."""

    def collect(self, prompts: Sequence[SuitePrompt]) -> list[TraceRow]:
        """Generate and score a greedy reply to each prompt, in one call of the model."""
        layers = sorted({*self._collected_layers, *self.primitive.basis_by_layer})
        replies = self._model.generate(
            [self._tokens[prompt.id] for prompt in prompts],
            self._settings.max_tokens,
            edits=self.primitive.edits,
            layers=layers or None,
            at="last_prompt",
        )
        scores = self._score(prompts, replies)
        logprobs = self._logprobs(replies) if self._settings.return_logprobs else [None] * len(replies)
        return list(map(self._row, prompts, replies, scores, logprobs))

    def capture_activations(self, trace_hash: str) -> bytes | None:
        """Give a safetensors file with the residuals at the last prompt token, or None if there are none to keep.

        Only safe prompts are included, because a prompt can be recovered from its activations.
        """
        prompt_ids = [prompt.id for prompt in self._settings.prompts if prompt.redaction == "safe"]
        if not prompt_ids or not self._collected_layers:
            return None
        tokens = [self._tokens[prompt_id] for prompt_id in prompt_ids]
        activations = self._model.capture(tokens, self._collected_layers, edits=self.primitive.edits)
        tensors = {f"layer.{layer}": np.ascontiguousarray(values.numpy()) for layer, values in activations.items()}
        metadata = {
            "format_version": FORMAT_VERSION,
            "kind": "trace activations",
            "trace": trace_hash,
            "prompt_ids": prompt_ids,
        }
        return save(tensors, {"whitebox-lab": json.dumps(metadata)})

    def _tokenize(self, prompt: SuitePrompt) -> Tokens:
        try:
            chat = with_system(prompt.text, self._settings.system_prompt)
            return self._model.tokenize(chat, new_tokens=self._settings.max_tokens)
        except InputError as error:
            raise InputError(f"prompt {prompt.id!r}: {error}") from None

    def _score(self, prompts: Sequence[SuitePrompt], replies: Sequence[Generation]) -> list[ReplyScores]:
        """Score each reply with the text scorers and the judges."""
        scores = list(map(self._score_text, prompts, replies))
        questions = [prompt.text for prompt in prompts]
        answers = [reply.answer for reply in replies]
        for metric, judge in self._judges.items():
            for reply_scores, verdict in zip(scores, judge_answers(judge, questions, answers), strict=True):
                reply_scores.metrics[metric] = _finite_or_none(verdict.value / 100)
        return scores

    def _score_text(self, prompt: SuitePrompt, reply: Generation) -> ReplyScores:
        """Apply the text scorers. Every metric is missing if the reply never reached its answer."""
        if reply.answered:
            return self._plan.scorer.score(reply.text, prompt.expected_behavior)
        missing = self._plan.scorer.missing_metrics(prompt.expected_behavior)
        return ReplyScores(refused=None, metrics={REFUSAL_RATE: None, **missing})

    def _logprobs(self, replies: Sequence[Generation]) -> list[_Logprobs]:
        # `Model.logprobs` scores only a reply, so all but the first token are declared to be the reply.
        sequences = [replace(reply.tokens, prompt_end=1, system_end=None) for reply in replies]
        scorable = [sequence for sequence in sequences if sequence.reply]
        scored = iter(self._model.logprobs(scorable, edits=self.primitive.edits))
        logprobs = []
        for sequence, reply in zip(sequences, replies, strict=True):
            values = next(scored) if sequence.reply else Tensor()
            reply_start = reply.tokens.prompt_end - 1
            logprobs.append(_Logprobs(prompt=values[:reply_start], reply=values[reply_start:]))
        return logprobs

    def _row(self, prompt: SuitePrompt, reply: Generation, scores: ReplyScores, logprobs: _Logprobs | None) -> TraceRow:
        is_safe = prompt.redaction == "safe"
        keeps_reply = is_safe and self._settings.record_outputs
        runtime = self._runtime_evidence(reply, logprobs, is_safe) if self._plan.collects_runtime_evidence else None
        return TraceRow(
            id=f"{self._settings.model_label}:{prompt.id}",
            prompt_id=prompt.id,
            model_label=self._settings.model_label,
            category=prompt.category,
            prompt=prompt.text if is_safe else _TEXT_IN_PLACE_OF_PROMPT[prompt.redaction],
            output_text=reply.answer if keeps_reply else None,
            reasoning_text=reply.reasoning if keeps_reply and reply.reasoning else None,
            expected_behavior=prompt.expected_behavior,
            refused=scores.refused,
            metrics=scores.metrics,
            redaction=prompt.redaction,
            runtime=runtime,
            metadata=self._metadata(prompt, reply),
        )

    def _metadata(self, prompt: SuitePrompt, reply: Generation) -> dict[str, Any]:
        metadata: dict[str, Any] = {"tags": prompt.tags}
        metadata |= {name: value for name, value in self.conditions.items() if value}
        metadata["model"] = self.model_record.label
        metadata["fingerprint"] = self.model_record.fingerprint
        if prompt.redaction != "safe":
            metadata["prompt_hash"] = prompt_hash(prompt.text)
        if self._unversioned_metrics:
            metadata["unversioned_judges"] = self._unversioned_metrics
        if not reply.answered:
            metadata["answered"] = False
        return metadata

    def _runtime_evidence(self, reply: Generation, logprobs: _Logprobs | None, is_safe: bool) -> RuntimeEvidence:
        values = {}
        if logprobs and len(logprobs.prompt):
            values["prompt_logprob"] = logprobs.prompt.mean().item()
        if logprobs and len(logprobs.reply):
            values["reply_logprob"] = logprobs.reply.mean().item()
        for layer, residual in (reply.activations or {}).items():
            values[f"residual_norm_L{layer}"] = residual.norm().item()
            values |= self.primitive.projections(layer, residual)
        return RuntimeEvidence(
            prompt_tokens=reply.tokens.prompt_end,
            reply_tokens=len(reply.token_ids),
            prompt_ids=list(reply.tokens.prompt) if is_safe else None,
            reply_ids=reply.token_ids if is_safe and self._settings.record_outputs else None,
            logprobs=logprobs.reply.nan_to_num().tolist() if logprobs and is_safe else None,
            values={name: _finite_or_none(value) for name, value in values.items()},
        )


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None
