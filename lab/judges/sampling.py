"""Generates a study's replies through its run's log, and judges them for a behaviour and for coherence."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lab.chats import Prompt, as_turns
from lab.hooks.chat.inputs import Generation, Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Edit
from lab.hooks.model import Model
from lab.judges.coherence import is_coherent, likelihood_floor, mean_logprobs
from lab.judges.judged_reply import JudgedReply
from lab.judges.verdicts import Judge, Verdict, judge_answers
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.runs.generating import GenerationRequest, LoggedGenerator
from lab.runs.manifest import content_hash
from lab.runs.replies import LoggedReply
from lab.seeds import derive_seed
from lab.stats.arrays import Floats

T = TypeVar("T")
# A reply's id is STAGE-UNIT.INDEX, and its seed follows from the id. The size of a unit is fixed, so that neither
# depends on how many rows a device takes in one call.
_IDS_PER_UNIT = 128


class ReplyRequest(NamedTuple):
    """One reply that a study wants."""

    condition: str
    """What sets this reply apart from other replies to its question, in words."""
    prompt: Prompt
    edits: Sequence[Edit] = ()


class SampledReply(LoggedReply):
    """One line of the log."""

    condition: str
    question: str
    request: str | None = None
    """A hash of what was asked, by which a rerun knows whether it can use this reply."""
    stopped: bool
    logprob: float | None
    """The mean log-probability of the answer's tokens without edits, if the study needs it for coherence."""


@dataclass(frozen=True)
class Replies:
    """Generated replies as parallel lists. `verdicts` and `coherent` are empty until `graded` fills them."""

    records: list[SampledReply]
    tokens: list[Tokens]
    """Each prompt with its reply, ready for a capture."""
    verdicts: Sequence[Verdict] = ()
    coherent: Sequence[bool | None] = ()

    @property
    def scores(self) -> Floats:
        """The verdicts' scores, with NaN for a missing one."""
        return np.array([verdict.value for verdict in self.verdicts])

    def judge(self, judge: Judge) -> list[Verdict]:
        questions = [record.question for record in self.records]
        answers = [record.answer for record in self.records]
        return judge_answers(judge, questions, answers)

    def graded(self, judge: Judge, coherence: Judge | float) -> "Replies":
        """Add each reply's verdict and coherence.

        `coherence` is a judge of coherence, or the lowest mean log-probability of a coherent reply.
        """
        if isinstance(coherence, Judge):
            coherent = [verdict.passed for verdict in self.judge(coherence)]
        else:
            coherent = [is_coherent(record.answer_ids, record.logprob, coherence) for record in self.records]
        return replace(self, verdicts=self.judge(judge), coherent=coherent)

    def as_judged_replies(self) -> list[JudgedReply]:
        return [
            JudgedReply(**record.model_dump(), score=verdict.score, unjudged=verdict.reason, coherent=coherent)
            for record, verdict, coherent in zip(self.records, self.verdicts, self.coherent, strict=True)
        ]


@dataclass
class ReplySampler:
    """Generates replies with one set of sampling settings, and reuses those that the run's log already holds."""

    model: Model
    folder: RunFolder
    new_tokens: int
    temperature: float
    seed: int
    progress: Progress
    with_logprobs: bool = False
    """Whether to log each reply's likelihood, which takes a second pass."""

    def __post_init__(self) -> None:
        self._generator = LoggedGenerator(self.folder, SampledReply)

    def run(self, stage: str, asks: Sequence[ReplyRequest], max_rows_per_call: int | None = None) -> Replies:
        """Get a reply for each request. `stage` starts the replies' ids, and labels the progress."""
        ids = [_reply_id(stage, number) for number in range(len(asks))]
        call_size = max_rows_per_call or self.model.rows_per_call * self.model.workers
        ids_by_call = [ids[start : start + call_size] for start in range(0, len(ids), call_size)]
        records = self._generator.generate(
            self.model,
            list(map(self._as_generation_request, ids, asks)),
            ids_by_call,
            self.new_tokens,
            annotate=self._annotate,
            is_reusable=_answers_same_request,
            progress=partial(self.progress, stage),
        )
        prompts = self.model.tokenize_all([ask.prompt for ask in asks])
        tokens = [prompt.opened().answered(record.token_ids) for prompt, record in zip(prompts, records, strict=True)]
        return Replies(records, tokens)

    def coherence_floor(self, prompts: Sequence[Prompt]) -> float:
        """Find the lowest mean log-probability of a coherent reply, from the model's greedy replies to the prompts."""
        greedy_sampler = replace(self, temperature=0.0)
        replies = greedy_sampler.run("greedy replies", [ReplyRequest("greedy", prompt) for prompt in prompts])
        return likelihood_floor([record.logprob for record in replies.records])

    def run_tasks(self, tasks: Sequence[Callable[["ReplySampler"], T]]) -> Iterator[tuple[int, T]]:
        """Run each task with a sampler, and yield its index and its result as it finishes.

        On a cluster the tasks run on the workers, and the replies that they generate are added to this run's log.
        """
        if self.model.workers == 1:
            for index, task in enumerate(tasks):
                yield index, task(self)
            return
        worker_tasks = [partial(self._run_with_scratch_log, task) for task in tasks]
        for index, (result, records) in self.model.run_tasks(worker_tasks):
            self._generator.log.add(records)
            yield index, result

    def __getstate__(self) -> dict[str, Any]:
        """Leave the log and the progress bars behind when the sampler is sent to a worker."""
        return vars(self) | {"_generator": None, "progress": silent}

    def _run_with_scratch_log(self, task: Callable[["ReplySampler"], T]) -> tuple[T, list[SampledReply]]:
        with tempfile.TemporaryDirectory() as scratch:
            worker_sampler = replace(self, folder=RunFolder(scratch))
            result = task(worker_sampler)
            return result, worker_sampler.folder.read_log(SampledReply)

    def _as_generation_request(self, reply_id: str, ask: ReplyRequest) -> GenerationRequest:
        fields = {
            "condition": ask.condition,
            "question": last_user_turn(ask.prompt) or "",
            "request": _request_hash(ask),
        }
        return GenerationRequest(ask.prompt, ask.edits, self.temperature, derive_seed(self.seed, reply_id), fields)

    def _annotate(self, _: Sequence[GenerationRequest], generations: Sequence[Generation]) -> list[dict[str, Any]]:
        logprobs = mean_logprobs(self.model, generations) if self.with_logprobs else [None] * len(generations)
        return [
            {"stopped": generation.stopped, "logprob": logprob}
            for generation, logprob in zip(generations, logprobs, strict=True)
        ]


def last_user_turn(prompt: Input) -> str | None:
    """Give the text of the last user turn, or None if the prompt has none or is given as tokens."""
    questions = [turn.get("content") or "" for turn in as_turns(prompt) if turn["role"] == "user"]
    return questions[-1] if questions else None


def _reply_id(stage: str, number: int) -> str:
    unit, index = divmod(number, _IDS_PER_UNIT)
    return f"{stage.replace(' ', '-')}-{unit}.{index}"


def _request_hash(ask: ReplyRequest) -> str:
    """Hash a request. The run's manifest covers vectors and adapters, so an edit needs only its layer and scale."""
    edits = [(type(edit).__name__, getattr(edit, "layer", None), getattr(edit, "scale", None)) for edit in ask.edits]
    return content_hash(repr((ask.condition, ask.prompt, edits)))


def _answers_same_request(record: SampledReply, request: GenerationRequest) -> bool:
    # After a judge was edited, a study may pick another cell, and so ask for something else under the same id.
    return record.request == request.fields["request"]
