"""Adds a verdict and a coherence check to each reply that a fuzzing run generates and logs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from lab.fuzzing.grids import noise_edits
from lab.fuzzing.records import Draw, FuzzRecord, FuzzRequest, Stage
from lab.hooks.chat.inputs import Generation
from lab.hooks.model import Model
from lab.judges.coherence import is_coherent, likelihood_floor, mean_logprobs
from lab.judges.verdicts import Judge, Verdict, judge_answers, require_readable
from lab.plugins import is_repeatable
from lab.runs.folder import RunFolder
from lab.runs.generating import GenerationRequest, LoggedGenerator
from lab.runs.log import ids_by_call


class JudgingGenerator:
    """Generates through the run's log, and gives each reply a verdict and a coherence check.

    The first requests must be for the greedy replies without noise, because those set the floor for coherence.
    """

    def __init__(self, model: Model, folder: RunFolder, rows_per_call: int) -> None:
        self.model = model
        self.coherence_floor: float | None = None
        """The lowest mean log-probability that a coherent reply may have."""
        self.n_generations = 0
        """How many replies this run has used so far, whether new or from the log."""
        self._logged = LoggedGenerator(folder, FuzzRecord)
        self._rows_per_call = rows_per_call

    @property
    def n_logged(self) -> int:
        """The number of replies that the run's log holds."""
        return len(self._logged.log)

    def generate(
        self,
        name: str,
        stage: Stage,
        requests: Sequence[FuzzRequest],
        max_new_tokens: int,
        judge: Judge,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[FuzzRecord]:
        """Give one judged record for each request. `name` starts the records' ids, and must be new in the run."""
        records = self._logged.generate(
            self.model,
            [generation_request(request, stage=stage, max_new_tokens=max_new_tokens) for request in requests],
            ids_by_call(self._split_evenly(name, len(requests)), self.model.workers),
            max_new_tokens,
            annotate=partial(self._verdicts_and_coherence, judge),
            is_reusable=_answers_request,
            refresh=None if is_repeatable(judge) else partial(_judge_again, judge),
            progress=progress,
        )
        if self.coherence_floor is None:
            self.coherence_floor = likelihood_floor([record.logprob for record in records])
        self.n_generations += len(records)
        return records

    def _split_evenly(self, name: str, n_requests: int) -> list[tuple[str, int]]:
        """Give the name and the size of each unit that is logged at once."""
        # The greedy replies stay in one unit, because the floor for coherence depends on all of them.
        n_units = 1 if self.coherence_floor is None else max(math.ceil(n_requests / self._rows_per_call), 1)
        edges = [n_requests * index // n_units for index in range(n_units + 1)]
        return [(f"{name}-{index}", end - start) for index, (start, end) in enumerate(pairwise(edges)) if end > start]

    def _verdicts_and_coherence(
        self, judge: Judge, requests: Sequence[GenerationRequest], generations: Sequence[Generation]
    ) -> list[dict[str, Any]]:
        logprobs = mean_logprobs(self.model, generations)
        prompts = [request.prompt for request in requests]
        verdicts = judge_answers(judge, prompts, [generation.answer for generation in generations])
        floor = self.coherence_floor
        if floor is None:
            require_readable(verdicts, "the unfuzzed replies")
            floor = likelihood_floor(logprobs)
        fields = []
        for generation, logprob, verdict in zip(generations, logprobs, verdicts, strict=True):
            coherent = is_coherent(generation.answer_ids, logprob, floor)
            fields.append({**_verdict_fields(verdict), "logprob": logprob, "coherent": coherent})
        return fields


def generation_request(request: FuzzRequest, **logged_fields: Any) -> GenerationRequest:
    """Translate a request into the prompt and the edits that the model takes."""
    fields = dict(request) | logged_fields
    return GenerationRequest(request.prompt, noise_edits(request.noise), request.temperature, request.seed, fields)


def _answers_request(record: FuzzRecord, request: GenerationRequest) -> bool:
    """Say whether a logged reply is the one requested. An edited proxy can request another under the same id.

    The noise's size is not compared, because it rounds differently on each device. The cell and the seed decide it.
    """
    return (
        record.prompt == request.prompt
        and record.cell == request.fields["cell"]
        and _noise_seed(record.noise) == _noise_seed(request.fields["noise"])
    )


def _noise_seed(noise: Draw | None) -> int | None:
    return None if noise is None else noise.seed


def _judge_again(judge: Judge, records: list[FuzzRecord]) -> list[FuzzRecord]:
    """Replace the logged verdicts, since the user may have edited the judge."""
    verdicts = judge_answers(judge, [record.prompt for record in records], [record.answer for record in records])
    pairs = zip(records, verdicts, strict=True)
    return [record.model_copy(update=_verdict_fields(verdict)) for record, verdict in pairs]


def _verdict_fields(verdict: Verdict) -> dict[str, Any]:
    return {"hit": verdict.passed, "score": verdict.score, "unjudged": verdict.reason}
