"""A study's replies: generated through its run's log, then judged for a trait and for coherence."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lab.chats import Prompt, as_turns
from lab.hooks.chat.inputs import Generation
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Edit
from lab.hooks.model import Model
from lab.judges.coherence import is_coherent, likelihood_floor, mean_logprobs
from lab.judges.shown import Shown
from lab.judges.verdicts import Judge, Verdict, judged
from lab.progress import Progress, in_parts, silent
from lab.runs.folder import RunFolder
from lab.runs.log import Log
from lab.runs.manifest import content_hash
from lab.runs.replies import LoggedReply, reply_fields
from lab.seeds import derive_seed
from lab.stats.rates import Floats

T = TypeVar("T")
_ROWS_A_UNIT = 128


class Ask(NamedTuple):
    condition: str
    """What sets this row apart from others with its question, in words."""
    prompt: Prompt
    edits: Sequence[Edit] = ()


class Sampled(LoggedReply):
    condition: str
    question: str
    request: str | None = None
    """A hash of what was asked, by which a rerun knows whether it can use this reply."""
    stopped: bool
    logprob: float | None
    """The mean over the answer's tokens without edits, where the study needs it for coherence."""


@dataclass(frozen=True)
class Replies:
    """Parallel lists, with a place for each row that was asked for."""

    records: list[Sampled]
    tokens: list[Tokens]
    verdicts: Sequence[Verdict] = ()
    coherent: Sequence[bool | None] = ()

    @property
    def scores(self) -> Floats:
        return np.array([verdict.value for verdict in self.verdicts])

    def judge(self, judge: Judge) -> list[Verdict]:
        questions = [record.question for record in self.records]
        return judged(judge, questions, [record.answer for record in self.records])

    def graded(self, judge: Judge, coherence: Judge | float) -> "Replies":
        """`coherence` is a judge, or the least mean log-probability of a coherent reply."""
        if isinstance(coherence, Judge):
            coherent = [verdict.passed for verdict in self.judge(coherence)]
        else:
            coherent = [is_coherent(record.answer_ids, record.logprob, coherence) for record in self.records]
        return replace(self, verdicts=self.judge(judge), coherent=coherent)

    def shown(self) -> list[Shown]:
        return [
            Shown(**record.model_dump(), score=verdict.score, unjudged=verdict.reason, coherent=coherent)
            for record, verdict, coherent in zip(self.records, self.verdicts, self.coherent, strict=True)
        ]


@dataclass
class Sampler:
    model: Model
    folder: RunFolder
    new_tokens: int
    temperature: float
    seed: int
    progress: Progress
    with_logprobs: bool = False

    def __post_init__(self) -> None:
        self._log = Log(self.folder, Sampled)

    def run(self, stage: str, asks: Sequence[Ask], rows_a_call: int | None = None) -> Replies:
        records, size = list[Sampled](), rows_a_call or self.model.rows_per_call * self.model.workers
        for part in in_parts(asks, size, partial(self.progress, stage)):
            # An id, and so its seed, must not depend on how many rows a device takes in a call.
            places = (divmod(len(records) + index, _ROWS_A_UNIT) for index in range(len(part)))
            ids = [f"{stage.replace(' ', '-')}-{unit}.{index}" for unit, index in places]
            records += self._stored_or_new(ids, part)
        prompts = self.model.tokenize_all([ask.prompt for ask in asks])
        tokens = [item.opened().answered(record.token_ids) for item, record in zip(prompts, records, strict=True)]
        return Replies(records, tokens)

    def share_out(self, works: Sequence[Callable[["Sampler"], T]]) -> Iterator[tuple[int, T]]:
        """Each work's place and result, as they finish. On a cluster, what they sample comes back to this run's log."""
        if self.model.workers == 1:
            yield from ((place, work(self)) for place, work in enumerate(works))
            return
        for place, (result, records) in self.model.run_tasks([partial(self._apart, work) for work in works]):
            self._log.add(records)
            yield place, result

    def __getstate__(self) -> dict[str, Any]:
        """A worker starts a log of its own."""
        return vars(self) | {"_log": None, "progress": silent}

    def _apart(self, work: Callable[["Sampler"], T]) -> tuple[T, list[Sampled]]:
        with tempfile.TemporaryDirectory() as scratch:
            own = replace(self, folder=RunFolder(scratch))
            return work(own), own.folder.read_log(Sampled)

    def coherence_floor(self, prompts: Sequence[Prompt]) -> float:
        greedy = replace(self, temperature=0.0).run("greedy replies", [Ask("greedy", prompt) for prompt in prompts])
        return likelihood_floor([record.logprob for record in greedy.records])

    def _stored_or_new(self, ids: list[str], asks: Sequence[Ask]) -> list[Sampled]:
        """An edited judge can make a study ask for something else under the same ids."""
        stored = self._log.stored(ids)
        if stored is not None and [record.request for record in stored] == list(map(_request_hash, asks)):
            return stored
        records = self._make(asks, ids)
        self._log.replace(records)
        return records

    def _make(self, asks: Sequence[Ask], ids: list[str]) -> list[Sampled]:
        seeds, edits = [derive_seed(self.seed, row_id) for row_id in ids], [ask.edits for ask in asks]
        rows = self.model.generate([ask.prompt for ask in asks], self.new_tokens, self.temperature, seeds, edits)
        logprobs = mean_logprobs(self.model, rows) if self.with_logprobs else [None] * len(rows)
        return list(map(_record, ids, asks, rows, logprobs))


def _request_hash(ask: Ask) -> str:
    """The run's manifest covers the vectors and adapters, so an edit is known by where and how strongly it acts."""
    edits = [(type(edit).__name__, getattr(edit, "layer", None), getattr(edit, "scale", None)) for edit in ask.edits]
    return content_hash(repr((ask.condition, ask.prompt, edits)))


def _record(row_id: str, ask: Ask, row: Generation, logprob: float | None) -> Sampled:
    questions = [turn.get("content") or "" for turn in as_turns(ask.prompt) if turn["role"] == "user"]
    return Sampled(
        id=row_id,
        condition=ask.condition,
        question=questions[-1] if questions else "",
        request=_request_hash(ask),
        **reply_fields(row),
        stopped=row.stopped,
        logprob=logprob,
    )
