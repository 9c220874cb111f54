"""Runs the model under each condition, to collect its clouds and to check that it shows the behaviour.

A flavour is how a condition is put to the model: by its "description", or by its "demonstrations". Every list of
prompts or replies here holds all questions of the first condition, then all of the second, and so on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from einops import rearrange

from lab.chats import Chat, as_turns, with_reply
from lab.data.bundled import general_prompts
from lab.errors import InputError
from lab.geometry.conditions import Condition
from lab.geometry.grid import MIN_QUESTIONS
from lab.geometry.records import Elicitation
from lab.hooks.chat.tokens import Tokens, common_length
from lab.hooks.model import Model
from lab.judges.sampling import Replies, ReplyRequest, ReplySampler
from lab.judges.verdicts import NO_ANSWER, as_judge, missing_note
from lab.seeds import seeded_rng
from lab.stats.scores import bounded_mean, difference

# The model writes this many for a condition that has none.
_N_DEMONSTRATIONS = 8


class CloudCollector:
    """Generates each set of replies once, and reads the clouds and the judges' scores from them."""

    def __init__(self, sampler: ReplySampler, conditions: Sequence[Condition], questions: Sequence[str]) -> None:
        self._sampler = sampler
        self._model = sampler.model
        self._conditions = conditions
        self._questions = questions
        self._replies_by_flavour: dict[str, Replies] = {}
        self._unjudged_reasons: list[str | None] = []
        self._notes: list[str] = []
        self.missing: dict[str, str] = {}
        """The reason for each `FLAVOUR/POINT` that has no clouds."""

    @property
    def notes(self) -> list[str]:
        return self._notes + missing_note(self._unjudged_reasons)

    def check_fit(self, flavour: str, new_tokens: int) -> None:
        """Refuse a condition that is too long for the model. Demonstrations that it writes are only known by now."""
        for condition, context in zip(self._conditions, self._contexts(flavour), strict=True):
            check_context(self._model, f"{condition.name!r}, by {flavour}", context, self._questions, new_tokens)

    def clouds(self, flavour: str, points: Sequence[str], layers: Sequence[int]) -> Iterator[tuple[str, Any]]:
        """Yield `FLAVOUR/POINT/LAYER` with a tensor [conditions, questions, width].

        The read point `end_of_system` comes before the question, so there each cloud is a single vector.
        """
        for tokens, points_of_pass in self._plan_passes(flavour, points):
            captured = self._model.capture_points(tokens, layers, points_of_pass, partial(self._progress, flavour))
            for point in points_of_pass:
                for layer in captured[point]:
                    clouds = rearrange(
                        captured[point][layer],
                        "(condition question) width -> condition question width",
                        condition=len(self._conditions),
                    )
                    yield f"{flavour}/{point}/{layer}", clouds[:, :1] if point == "end_of_system" else clouds

    def elicitation(self, flavour: str) -> Iterator[Elicitation]:
        """Let each condition's judge score the replies under that condition, and the replies under none."""
        n_questions = len(self._questions)
        for index, condition in enumerate(self._conditions):
            if condition.judge is None:
                yield Elicitation(condition=condition.name, flavour=flavour, reason="it has no judge")
                continue
            records = self._replies(flavour).records[index * n_questions : (index + 1) * n_questions]
            plain_replies = self._plain_replies
            verdicts = Replies(records, []).judge(as_judge(condition.judge))
            plain_verdicts = plain_replies.judge(as_judge(condition.judge))
            self._unjudged_reasons += [verdict.reason for verdict in verdicts]

            score = bounded_mean([verdict.value for verdict in verdicts], range(n_questions))
            without = bounded_mean([verdict.value for verdict in plain_verdicts], range(n_questions))
            outcome = Elicitation(condition=condition.name, flavour=flavour, score=score, without=without)
            if score and without:
                outcome.elicits = difference(score, without).low > 0
            else:
                outcome.reason = "the judge gave no readable verdict"
            yield outcome

    def _progress(self, flavour: str, _stage: str, done: int, total: int) -> None:
        self._sampler.progress(f"capture: {flavour}", done, total)

    def _plan_passes(self, flavour: str, points: Sequence[str]) -> list[tuple[list[Tokens], list[str]]]:
        """List the passes of the model, each as its inputs and the points that it reads."""
        tokens_by_point = {point: self._tokens_for(flavour, point) for point in points}
        tokens_by_point = {point: tokens for point, tokens in tokens_by_point.items() if tokens}
        prompts = self._prompts(flavour)
        with_replies = tokens_by_point.get("mean_response", [])
        if len(with_replies) != len(prompts):
            return [(tokens, [point]) for point, tokens in tokens_by_point.items()]
        # Every question has a reply, so the pass over the replies reads the other points too.
        chats = [prompt.answered(chat.reply) for prompt, chat in zip(prompts, with_replies, strict=True)]
        return [(chats, list(tokens_by_point))]

    def _tokens_for(self, flavour: str, point: str) -> list[Tokens]:
        if point == "mean_response":
            return self._answered_chats(flavour)
        if point == "last_prompt":
            return self._prompts(flavour)
        return self._prompts(flavour)[:: len(self._questions)]  # One prompt of each condition is enough.

    def _answered_chats(self, flavour: str) -> list[Tokens]:
        """List the chats of the questions that got a reply under every condition, or none if too few did."""
        n_questions = len(self._questions)
        chats = self._replies(flavour).tokens
        unanswered = {index % n_questions for index, chat in enumerate(chats) if not chat.reply}
        if n_questions - len(unanswered) < MIN_QUESTIONS:
            reason = f"{len(unanswered)} of {n_questions} questions got an empty reply"
            self.missing[f"{flavour}/mean_response"] = reason
            return []
        if unanswered:
            self._notes.append(
                f"By {flavour}, mean_response leaves out {len(unanswered)} questions with an empty reply."
            )
        return [chat for index, chat in enumerate(chats) if index % n_questions not in unanswered]

    def _prompts(self, flavour: str) -> list[Tokens]:
        prompts = self._model.tokenize_all([request.prompt for request in self._requests(flavour)])
        if flavour == "description":
            return prompts
        # Demonstrations are turns of the chat, so their counterpart of the system prompt ends with the last of them.
        n_questions = len(self._questions)
        context_ends = [
            common_length(self._model.tokenize(context).ids, first_prompt.ids)
            for context, first_prompt in zip(self._contexts(flavour), prompts[::n_questions], strict=True)
        ]
        return [replace(prompt, system_end=context_ends[index // n_questions]) for index, prompt in enumerate(prompts)]

    def _replies(self, flavour: str) -> Replies:
        if flavour not in self._replies_by_flavour:
            self._replies_by_flavour[flavour] = self._sampler.run(f"replies by {flavour}", self._requests(flavour))
        return self._replies_by_flavour[flavour]

    def _requests(self, flavour: str) -> list[ReplyRequest]:
        return [
            ReplyRequest(f"{condition.name}, by {flavour}", [*context, *as_turns(question)])
            for condition, context in zip(self._conditions, self._contexts(flavour), strict=True)
            for question in self._questions
        ]

    def _contexts(self, flavour: str) -> list[Chat]:
        """List the turns that each condition puts before a question."""
        if flavour == "description":
            return list(map(description_turns, self._conditions))
        return self._demonstration_turns

    @cached_property
    def _plain_replies(self) -> Replies:
        return self._sampler.run(
            "plain replies", [ReplyRequest("no condition", question) for question in self._questions]
        )

    @cached_property
    def _demonstration_turns(self) -> list[Chat]:
        """Each condition's demonstrations as one chat. Where a condition has none, the model writes them."""
        questions = self._demonstration_questions()
        lacking = [condition for condition in self._conditions if not condition.demonstrations]
        requests = [
            ReplyRequest(f"{condition.name}, to demonstrate", [*description_turns(condition), *as_turns(question)])
            for condition in lacking
            for question in questions
        ]
        records = self._sampler.run("demonstrations", requests).records
        if not all(record.answered for record in records):
            raise InputError(f"the model cannot write its demonstrations: {NO_ANSWER}")
        if lacking:
            self._notes.append(
                f"The model wrote the demonstrations of {len(lacking)} conditions, from their descriptions."
            )

        written = iter(records)
        contexts = []
        for condition in self._conditions:
            chats = condition.demonstrations or [with_reply(question, next(written).text) for question in questions]
            contexts.append(join_chats(chats))
        return contexts

    def _demonstration_questions(self) -> list[str]:
        """Draw bundled prompts, and prefer those that are not among the clouds' own questions."""
        prompts = general_prompts()
        order = seeded_rng("demonstrations", self._sampler.seed).permutation(len(prompts))
        cloud_questions = set(self._questions)
        unseen_first = sorted((prompts[index] for index in order), key=lambda prompt: prompt in cloud_questions)
        return unseen_first[:_N_DEMONSTRATIONS]


def check_context(model: Model, name: str, context: Chat, questions: Sequence[str], new_tokens: int) -> None:
    """Refuse a context that leaves no room for the longest of the questions and its reply."""
    try:
        model.tokenize([*context, *as_turns(max(questions, key=len))], new_tokens=new_tokens)
    except InputError as error:
        raise InputError(f"the condition {name}: {error}") from None


def description_turns(condition: Condition) -> Chat:
    return [{"role": "system", "content": condition.description}]


def join_chats(chats: Sequence[Chat]) -> Chat:
    """Join chats into one, in order."""
    return [turn for chat in chats for turn in chat]
