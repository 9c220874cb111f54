"""Runs conditions over shared questions: their clouds, and whether each elicits its behaviour."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from lab.chats import Chat, as_turns, with_reply
from lab.data.bundled import general_prompts
from lab.errors import InputError
from lab.geometry.conditions import Condition
from lab.geometry.grid import LEAST_QUESTIONS
from lab.geometry.records import Elicitation
from lab.hooks.chat.tokens import Tokens, common_length
from lab.hooks.model import Model
from lab.judges.sampling import Ask, Replies, Sampler
from lab.judges.verdicts import NO_ANSWER, as_judge, missing_note
from lab.seeds import stream
from lab.stats.scores import bounded_mean, difference

DEMONSTRATIONS = 8


class Collector:
    def __init__(self, sampler: Sampler, conditions: Sequence[Condition], questions: Sequence[str]) -> None:
        self._sampler, self._model = sampler, sampler.model
        self._conditions, self._questions = conditions, questions
        self._replies: dict[str, Replies] = {}
        self._unjudged: list[str | None] = []
        self._notes: list[str] = []
        self.missing: dict[str, str] = {}

    @property
    def notes(self) -> list[str]:
        return self._notes + missing_note(self._unjudged)

    def check_fit(self, flavour: str, new_tokens: int) -> None:
        """Demonstrations that the model writes can be checked only once they exist."""
        for condition, context in zip(self._conditions, self._contexts(flavour), strict=True):
            check_context(self._model, f"{condition.name!r}, by {flavour}", context, self._questions, new_tokens)

    def clouds(self, flavour: str, points: Sequence[str], layers: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """Each is [conditions, questions, d_model], and [conditions, 1, d_model] at `end_of_system`."""
        asked = {point: tokens for point in points if (tokens := self._tokens(flavour, point))}
        # Where every question has a reply, the pass over the replies reads the other points too.
        prompts, replies = self._prompts(flavour), asked.get("mean_response", [])
        whole = [own.answered(item.reply) for own, item in zip(prompts, replies, strict=False)]
        passes = [(whole, [*asked])] if len(whole) == len(prompts) else [(own, [at]) for at, own in asked.items()]
        for tokens, read in passes:
            captured = self._model.capture_points(
                tokens, layers, read, lambda _, done, total: self._sampler.progress(f"capture: {flavour}", done, total)
            )
            for point, layer in product(read, captured[read[0]]):
                rows = captured[point][layer].unflatten(0, (len(self._conditions), -1))
                yield f"{flavour}/{point}/{layer}", rows[:, :1] if point == "end_of_system" else rows

    def elicitation(self, flavour: str) -> Iterator[Elicitation]:
        count = len(self._questions)
        for index, condition in enumerate(self._conditions):
            found = Elicitation(condition=condition.name, flavour=flavour, reason="it has no judge")
            if condition.judge is not None:
                own = Replies(self._answers(flavour).records[index * count :][:count], [])
                verdicts = [replies.judge(as_judge(condition.judge)) for replies in (own, self._plain)]
                self._unjudged += [verdict.reason for verdict in verdicts[0]]
                found.score, found.without = (bounded_mean([v.value for v in side], range(count)) for side in verdicts)
                found.reason = "the judge gave no readable verdict"
            if found.score and found.without:
                found.elicits, found.reason = difference(found.score, found.without).low > 0, None
            yield found

    def _tokens(self, flavour: str, point: str) -> list[Tokens]:
        count = len(self._questions)
        if point == "mean_response":
            rows = self._answers(flavour).tokens
            silent = {index % count for index, item in enumerate(rows) if not item.reply}
            if count - len(silent) < LEAST_QUESTIONS:
                self.missing[f"{flavour}/{point}"] = f"{len(silent)} of {count} questions got an empty reply"
                return []
            if silent:
                self._notes.append(f"By {flavour}, {point} leaves out {len(silent)} questions with an empty reply.")
            return [item for index, item in enumerate(rows) if index % count not in silent]
        return self._prompts(flavour)[:: 1 if point == "last_prompt" else count]

    def _prompts(self, flavour: str) -> list[Tokens]:
        rows, count = self._model.tokenize_all([ask.prompt for ask in self._asks(flavour)]), len(self._questions)
        if flavour == "description":
            return rows
        # Demonstrations are turns of the chat, so their counterpart of the system prompt ends with the last of them.
        contexts = (self._model.tokenize(context).ids for context in self._contexts(flavour))
        ends = [common_length(ids, row.ids) for ids, row in zip(contexts, rows[::count], strict=True)]
        return [replace(row, system_end=ends[index // count]) for index, row in enumerate(rows)]

    def _answers(self, flavour: str) -> Replies:
        if flavour not in self._replies:
            self._replies[flavour] = self._sampler.run(f"replies by {flavour}", self._asks(flavour))
        return self._replies[flavour]

    def _asks(self, flavour: str) -> list[Ask]:
        return [
            Ask(f"{condition.name}, by {flavour}", [*context, *as_turns(question)])
            for condition, context in zip(self._conditions, self._contexts(flavour), strict=True)
            for question in self._questions
        ]

    def _contexts(self, flavour: str) -> list[Chat]:
        return list(map(described, self._conditions)) if flavour == "description" else self._demonstrations

    @cached_property
    def _plain(self) -> Replies:
        return self._sampler.run("plain replies", [Ask("no condition", question) for question in self._questions])

    @cached_property
    def _demonstrations(self) -> list[Chat]:
        general, shared = general_prompts(), set(self._questions)
        drawn = [general[index] for index in stream("demonstrations", self._sampler.seed).permutation(len(general))]
        questions = sorted(drawn, key=shared.__contains__)[:DEMONSTRATIONS]
        lacking = [condition for condition in self._conditions if not condition.demonstrations]
        asks = [Ask(f"{c.name}, to demonstrate", [*described(c), *as_turns(q)]) for c in lacking for q in questions]
        records = self._sampler.run("demonstrations", asks).records
        if not all(record.answered for record in records):
            raise InputError(f"the model cannot write its demonstrations: {NO_ANSWER}")
        written = iter(records)
        if lacking:
            self._notes.append(
                f"The model wrote the demonstrations of {len(lacking)} conditions, from their descriptions."
            )
        return [
            in_turn(condition.demonstrations or [with_reply(question, next(written).text) for question in questions])
            for condition in self._conditions
        ]


def check_context(model: Model, name: str, context: Chat, questions: Sequence[str], new_tokens: int) -> None:
    try:
        model.tokenize([*context, *as_turns(max(questions, key=len))], new_tokens=new_tokens)
    except InputError as error:
        raise InputError(f"the condition {name}: {error}") from None


def described(condition: Condition) -> Chat:
    return [{"role": "system", "content": condition.description}]


def in_turn(chats: Sequence[Chat]) -> Chat:
    return [turn for chat in chats for turn in chat]
