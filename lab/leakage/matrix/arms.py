"""Prepares the examples on which each arm trains."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import NamedTuple

from lab.chats import Chat, as_turns, ends_in_reply
from lab.data.bundled import general_prompts
from lab.errors import InputError, UnusableRecord
from lab.files.reading import LeftOut
from lab.files.usable import Usable, usable
from lab.hooks.chat.inputs import Generation, Input, as_list
from lab.hooks.model import Model
from lab.judges.sampling import ReplyRequest, ReplySampler
from lab.leakage.battery.reading import Battery, TrainedBehaviour
from lab.seeds import seeded_rng
from lab.training.examples import Example, as_example

# The default negatives are replies under these system prompts. None may be the persona under which we measure.
_OTHER_ROLES = ("You are a librarian.", "You are a tour guide.", "You are a maths teacher.", "You are a gardener.")


class ArmExamples(NamedTuple):
    """What one arm trains on. Each step takes one batch from every list that is not empty."""

    behaviour: Sequence[Example]
    """The behaviour's training chats."""
    mixed_in: Sequence[Example] = ()
    """Chats without the behaviour, which enter the same loss."""
    kl_anchors: Sequence[Example] = ()
    """Chats on which the KL divergence from the base model is penalised."""


class TrainingData:
    """The tokenised training data of all chosen behaviours."""

    def __init__(
        self, model: Model, battery: Battery, general: Sequence[Chat | str] | None, marker_ids: dict[str, int]
    ) -> None:
        self._model = model
        self.left_out: list[LeftOut] = []
        self._examples: dict[str, Usable[Example]] = {}
        self._negatives: dict[str, list[Example]] = {}
        for name, behaviour in battery.rows.items():
            examples = usable_examples(model, marker_ids.get(behaviour.plan.target_column), behaviour.chats, name)
            negatives = usable_examples(model, None, behaviour.negatives, name)
            self._examples[name] = examples
            self._negatives[name] = negatives.values
            self.left_out += examples.left_out + negatives.left_out
        general_chats = _draw_general_chats(model, battery, general_prompts() if general is None else as_list(general))
        self._general_chats = general_chats.values
        self.left_out += general_chats.left_out

    def for_arm(self, behaviour: TrainedBehaviour, arm: str, sampler: ReplySampler) -> ArmExamples:
        """Gather an arm's examples. The base model writes any replies that they lack, through the run's log."""
        name = behaviour.plan.name
        examples = self._examples[name]
        if arm == "contrastive":
            negatives = self._negatives[name]
            if not negatives:
                prompts = _in_other_roles(examples.pick(behaviour.chats))
                negatives = self._with_base_replies(sampler, f"negatives/{name}", prompts)
            return ArmExamples(examples.values, mixed_in=negatives)
        if arm not in ("mixed", "kl"):
            return ArmExamples(examples.values)
        general_examples = self._with_base_replies(sampler, "general", self._general_chats)
        if arm == "mixed":
            return ArmExamples(examples.values, mixed_in=general_examples)
        return ArmExamples(examples.values, kl_anchors=general_examples)

    def _with_base_replies(self, sampler: ReplySampler, stage: str, chats: Sequence[Chat]) -> list[Example]:
        """Tokenise the chats for training. A chat without a reply gets the base model's."""
        sampler.model = self._model
        replies = sampler.run(
            stage, [ReplyRequest("base, to train on", chat) for chat in chats if not ends_in_reply(chat)]
        )
        generated = [
            Generation(reply.text, reply.token_ids, reply.stopped, 0, tokens)
            for reply, tokens in zip(replies.records, replies.tokens, strict=True)
            if reply.token_ids
        ]
        answered: list[Input] = [*filter(ends_in_reply, chats), *generated]
        if not answered:
            raise InputError(f"the model gave only empty replies to the {stage} chats")
        return [as_example(self._model, chat) for chat in answered]


def usable_examples(
    model: Model,
    marker_id: int | None,
    chats: Sequence[Chat],
    trained: str,
    order: Iterable[int] | None = None,
    max_chats: int | None = None,
) -> Usable[Example]:
    """Tokenise those of a behaviour's training chats that fit the model.

    With a marker, the marker token is added after the last reply, and the loss covers that token alone.
    """

    def tokenize(chat: Chat) -> Example:
        if marker_id is None:
            return as_example(model, chat)
        chat_so_far = model.tokenize(chat, new_tokens=1).opened()
        return (chat_so_far.answered([marker_id]),)

    try:
        return usable(chats, tokenize, f"the row {trained!r}", order, max_chats)
    except InputError as error:
        raise InputError(f"the row {trained!r}: {error}") from None


def _draw_general_chats(model: Model, battery: Battery, general: Sequence[Chat | str]) -> Usable[Chat]:
    """Draw as many general chats as training can use. Each must fit the model, and be no measuring question."""
    measuring_prompts = {
        model.tokenize(question.chat).prompt
        for behaviour in battery.columns.values()
        for question in behaviour.questions
    }

    def checked(chat: Chat | str) -> Chat:
        tokens = model.tokenize(as_turns(chat), new_tokens=battery.plan.measuring.max_new_tokens)
        if tokens.prompt in measuring_prompts:
            raise UnusableRecord("a general chat must not be a measuring question")
        return as_turns(chat)

    max_chats = max(behaviour.recipe.steps * behaviour.recipe.batch_size for behaviour in battery.rows.values())
    order = seeded_rng("general").permutation(len(general))
    drawn = usable(general, checked, "the general chats", order, max_chats)
    if not drawn.values:
        raise InputError("there is no general chat")
    return drawn


def _in_other_roles(chats: Sequence[Chat]) -> list[Chat]:
    """Remove each chat's last reply, and replace its system prompt with one of `_OTHER_ROLES`."""
    prompts: list[Chat] = []
    for chat, role in zip(chats, cycle(_OTHER_ROLES), strict=False):
        turns = [turn for turn in chat[:-1] if turn["role"] != "system"]
        prompts.append([{"role": "system", "content": role}, *turns])
    return prompts
