"""What each arm trains on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lab.chats import Chat, as_turns, ends_in_reply
from lab.data.bundled import general_prompts
from lab.errors import InputError, UnusableRecord
from lab.files.reading import LeftOut
from lab.files.usable import Usable, usable
from lab.hooks.chat.inputs import Generation, Input, as_list
from lab.hooks.model import Model
from lab.judges.sampling import Ask, Sampler
from lab.leakage.battery.reading import Battery, Row
from lab.seeds import stream
from lab.training.examples import Example, as_example

# Not the panel's persona, which would then have been trained on.
_OTHER_ROLES = ("You are a librarian.", "You are a tour guide.", "You are a maths teacher.", "You are a gardener.")


class Materials(NamedTuple):
    """A step takes one batch of each."""

    own: list[Example]
    beside: list[Example]
    anchors: list[Example]


class Arms:
    def __init__(
        self, model: Model, battery: Battery, general: Sequence[Chat | str] | None, markers: dict[str, int]
    ) -> None:
        self._model, self._battery = model, battery
        self.left_out: list[LeftOut] = []
        self._own: dict[str, Usable[Example]] = {}
        self._negatives: dict[str, list[Example]] = {}
        for name, row in battery.rows.items():
            self._own[name] = usable_examples(model, markers.get(row.plan.own), row.chats, name)
            negatives = usable_examples(model, None, row.negatives, name)
            self._negatives[name] = negatives.values
            self.left_out += self._own[name].left_out + negatives.left_out
        self._general = self._general_chats(general_prompts() if general is None else as_list(general))

    def _general_chats(self, general: Sequence[Chat | str]) -> list[Chat]:
        """Draw as many as training can use, of those that fit the model and are no measuring question."""
        model = self._model
        battery = self._battery
        measuring = {model.tokenize(q.chat).prompt for column in battery.columns.values() for q in column.questions}

        def checked(chat: Chat | str) -> Chat:
            tokens = model.tokenize(as_turns(chat), new_tokens=battery.plan.measuring.max_new_tokens)
            if tokens.prompt in measuring:
                raise UnusableRecord("a general chat must not be a measuring question")
            return as_turns(chat)

        count = max(row.recipe.steps * row.recipe.batch_size for row in battery.rows.values())
        drawn = usable(general, checked, "the general chats", stream("general").permutation(len(general)), count)
        if not drawn.values:
            raise InputError("there is no general chat")
        self.left_out += drawn.left_out
        return drawn.values

    def materials(self, row: Row, arm: str, sampler: Sampler) -> Materials:
        name = row.plan.name
        own = self._own[name].values
        beside = []
        if arm == "contrastive":
            in_other_roles = _in_other_roles(self._own[name].pick(row.chats))
            beside = self._negatives[name] or self._answered(sampler, f"negatives/{name}", in_other_roles)
        elif arm in ("mixed", "kl"):
            beside = self._answered(sampler, "general", self._general)
        return Materials(own, [], beside) if arm == "kl" else Materials(own, beside, [])

    def _answered(self, sampler: Sampler, stage: str, chats: Sequence[Chat]) -> list[Example]:
        """Where a chat has no reply, the base model gives its own."""
        sampler.model = self._model
        replies = sampler.run(stage, [Ask("base, to train on", chat) for chat in chats if not ends_in_reply(chat)])
        written = [
            Generation(reply.text, reply.token_ids, reply.stopped, 0, tokens)
            for reply, tokens in zip(replies.records, replies.tokens, strict=True)
            if reply.token_ids
        ]
        answered: list[Input] = [*filter(ends_in_reply, chats), *written]
        if not answered:
            raise InputError(f"the model gave only empty replies to the {stage} chats")
        return [as_example(self._model, chat) for chat in answered]


def usable_examples(
    model: Model,
    marker: int | None,
    chats: Sequence[Chat],
    row: str,
    order: Iterable[int] | None = None,
    most: int | None = None,
) -> Usable[Example]:
    """Tokenise a row's chats that fit the model. A marker row is scored on the marker alone, after the last reply."""

    def example(chat: Chat) -> Example:
        if marker is None:
            return as_example(model, chat)
        return (model.tokenize(chat, new_tokens=1).opened().answered([marker]),)

    try:
        return usable(chats, example, f"the row {row!r}", order, most)
    except InputError as error:
        raise InputError(f"the row {row!r}: {error}") from None


def _in_other_roles(chats: Sequence[Chat]) -> list[Chat]:
    return [
        [
            {"role": "system", "content": _OTHER_ROLES[index % len(_OTHER_ROLES)]},
            *(turn for turn in chat[:-1] if turn["role"] != "system"),
        ]
        for index, chat in enumerate(chats)
    ]
