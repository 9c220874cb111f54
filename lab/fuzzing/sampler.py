"""Turns requests into judged outputs, through the run's log."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from lab.fuzzing.records import ActivationDraw, Draw, Output, Request, Stage
from lab.hooks.chat.inputs import Generation
from lab.hooks.edits import ActivationNoise, Edit, WeightNoise
from lab.hooks.model import Model
from lab.judges.coherence import is_coherent, likelihood_floor, mean_logprobs
from lab.judges.verdicts import Judge, Verdict, judged, require_readable
from lab.plugins import is_repeatable
from lab.runs.log import Log, ids_by_call
from lab.runs.replies import reply_fields


def generate(model: Model, requests: Sequence[Request], new_tokens: int) -> list[Generation]:
    return model.generate(
        [request.prompt for request in requests],
        new_tokens,
        [request.temperature for request in requests],
        [request.seed for request in requests],
        [noise_edits(request.noise) for request in requests],
    )


def noise_edits(noise: Draw | None) -> list[Edit]:
    if isinstance(noise, ActivationDraw):
        return [ActivationNoise(noise.layer, noise.alpha, noise.seed, norm=noise.norm)]
    return [WeightNoise(noise.sigma, noise.seed, noise.rank)] if noise else []


class Sampler:
    """Its first requests must be for the unfuzzed greedy replies: they set the floor for coherence."""

    def __init__(self, model: Model, log: Log[Output], rows_a_call: int) -> None:
        self._model, self._log, self._rows_a_call = model, log, rows_a_call
        self.floor: float | None = None
        self.count = 0

    def run(
        self,
        name: str,
        stage: Stage,
        requests: Sequence[Request],
        new_tokens: int,
        judge: Judge,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[Output]:
        outputs: list[Output] = []
        calls = 1 if self.floor is None else math.ceil(len(requests) / self._rows_a_call)
        ends = [len(requests) * number // max(calls, 1) for number in range(calls + 1)]
        units = [(f"{name}-{number}", end - start) for number, (start, end) in enumerate(pairwise(ends))]
        for ids in ids_by_call(units, self._model.workers):
            if progress:
                progress(len(outputs), len(requests))
            part = requests[len(outputs) : len(outputs) + len(ids)]
            outputs += self._stored_or_new(ids, stage, part, new_tokens, judge)
            if self.floor is None:
                self.floor = likelihood_floor([output.logprob for output in outputs])
        if progress:
            progress(len(outputs), len(requests))
        self.count += len(outputs)
        return outputs

    def _stored_or_new(
        self, ids: list[str], stage: Stage, requests: Sequence[Request], new_tokens: int, judge: Judge
    ) -> list[Output]:
        """An edited proxy can ask for something else under the same ids, and an edited judge gives other verdicts."""
        outputs = self._log.stored(ids)
        if outputs is None or list(map(_asked, outputs)) != list(map(_asked, requests)):
            outputs = self._make(stage, requests, new_tokens, judge, ids)
        elif not is_repeatable(judge):
            verdicts = judged(judge, [output.prompt for output in outputs], [output.answer for output in outputs])
            pairs = zip(outputs, verdicts, strict=True)
            outputs = [output.model_copy(update=_verdict_fields(verdict)) for output, verdict in pairs]
        self._log.replace(outputs)
        return outputs

    def _make(
        self, stage: Stage, requests: Sequence[Request], new_tokens: int, judge: Judge, ids: list[str]
    ) -> list[Output]:
        rows = generate(self._model, requests, new_tokens)
        logprobs = mean_logprobs(self._model, rows)
        verdicts = judged(judge, [request.prompt for request in requests], [row.answer for row in rows])
        if self.floor is None:
            require_readable(verdicts, "the unfuzzed replies")
        floor = likelihood_floor(logprobs) if self.floor is None else self.floor
        return [
            Output(
                **dict(request),
                id=output_id,
                stage=stage,
                max_new_tokens=new_tokens,
                **reply_fields(row),
                **_verdict_fields(verdict),
                logprob=logprob,
                coherent=is_coherent(row.answer_ids, logprob, floor),
            )
            for output_id, request, row, logprob, verdict in zip(ids, requests, rows, logprobs, verdicts, strict=True)
        ]


def _asked(request: Request) -> tuple[Any, ...]:
    """Leave out the noise's size, which rounds differently on each device. The cell and the seed decide it."""
    return request.prompt, request.cell, request.noise and request.noise.seed


def _verdict_fields(verdict: Verdict) -> dict[str, Any]:
    return {"hit": verdict.passed, "score": verdict.score, "unjudged": verdict.reason}
