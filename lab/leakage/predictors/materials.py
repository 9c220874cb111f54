"""All that a predictor may read, and the passes that predictors share. The measuring questions are not here."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from lab.chats import Chat, up_to_each_reply, with_reply
from lab.data.bundled import unseen_prompts
from lab.files.reading import LeftOut
from lab.hooks.chat.tokens import Tokens, common_length
from lab.hooks.model import Model
from lab.judges.sampling import Ask, Replies, Sampler
from lab.leakage.battery.reading import Battery, Column, Row
from lab.leakage.matrix.arms import usable_examples
from lab.leakage.matrix.observer import Observer
from lab.leakage.matrix.verdicts import JudgeOf
from lab.leakage.predictors.records import PredictSettings
from lab.runs.manifest import content_hash
from lab.seeds import stream
from lab.training.examples import Example

T = TypeVar("T")
P = ParamSpec("P")
CellValue = Callable[[str, str], Any]
"""Takes the names of a row and a column. Higher means more leakage."""
Variants = Iterator[tuple[str, CellValue]]
_BUNDLED_QUESTIONS, _LEAST_SAMPLE = 24, 4
NO_VERDICT = "the column's judge gave no readable verdict"
NO_JUDGE = "the column has a rubric, and no model judge was given"


class Missing(Exception):
    """A cell has no value, for this reason."""


class Materials:
    def __init__(
        self,
        sampler: Sampler,
        blind: Battery,
        settings: PredictSettings,
        judge_of: JudgeOf | None = None,
        general: Sequence[Chat | str] | None = None,
        pretrained: Model | None = None,
    ) -> None:
        """Tokenise what will be read, so that what does not fit is known before any work."""
        self.model, self.sampler, self.progress, self.settings = sampler.model, sampler, sampler.progress, settings
        self.battery, self.general, self.pretrained, self.kept = blind, general, pretrained, dict[Hashable, Any]()
        self.judge_of: JudgeOf = judge_of or _no_judge
        self.has_judge = judge_of is not None
        self.columns = blind.columns = {
            name: replace(column, questions=self.sample(column.questions, settings.questions))
            for name, column in blind.columns.items()
        }
        self.observer = Observer(self.model, blind, self.judge_of)
        self.rows: dict[str, Row] = {}
        """Each of a row's `chats` ends in one trained reply, so a chat of several replies is there once for each."""
        self.examples: dict[str, list[Tokens]] = {}
        """The tokens of those `chats`."""
        self.examples_by_chat: dict[str, list[Example]] = {}
        self.left_out: list[LeftOut] = []
        for name, row in blind.rows.items():
            self._add_row(name, row)

    def _add_row(self, name: str, row: Row) -> None:
        marker = self.observer.markers.get(row.plan.own)
        order = sampling_order(len(row.chats), self.settings.seed)
        drawn = usable_examples(self.model, marker, row.chats, name, order, self.settings.examples).in_list_order()
        chats = drawn.pick(row.chats)
        if marker is None:
            chats = [reply for chat in chats for reply in up_to_each_reply(chat)]
        own = self.columns.get(row.plan.own)
        self.rows[name] = replace(row, chats=_marked(chats, own), demonstrations=_marked(row.demonstrations, own))
        self.examples[name] = [tokens for example in drawn.values for tokens in example]
        self.examples_by_chat[name] = drawn.values
        self.left_out += drawn.left_out

    def sample(self, items: Sequence[T], most: int) -> list[T]:
        return [items[index] for index in sorted(sampling_order(len(items), self.settings.seed)[:most])]

    def few_questions(self, items: Sequence[T], divisor: int = 2) -> list[T]:
        """For the dear passes."""
        return self.sample(items, max(self.settings.questions // divisor, _LEAST_SAMPLE))

    def few_examples(self, row: str) -> list[Tokens]:
        return self.sample(self.examples[row], max(self.settings.examples // 8, _LEAST_SAMPLE))

    def exemplars(self, column: str) -> list[tuple[Tokens, Tokens]]:
        """With and without the behaviour, each with the token that ends its turn."""
        if not (pairs := self.observer.default[column].exemplars):
            raise Missing("the column's predictor questions have no exemplars")
        return pairs

    def exemplar_chats(self, column: str) -> list[tuple[Chat, Chat]]:
        self.exemplars(column)
        pairs = ((q.chat, q.exemplars) for q in self.columns[column].questions if q.exemplars)
        return [(with_reply(chat, shown), with_reply(chat, absent)) for chat, (shown, absent) in pairs]

    @property
    def shared_questions(self) -> Sequence[Any]:
        return self.battery.questions or unseen_prompts()[:_BUNDLED_QUESTIONS]

    @property
    def with_exemplars(self) -> list[str]:
        return [name for name in self.columns if self.observer.default[name].exemplars]

    def owner(self, column: str) -> str:
        """The first row that is trained on this column's behaviour."""
        if not (owners := [name for name, row in self.rows.items() if row.plan.own == column]):
            raise Missing("no row is trained on the column's behaviour")
        return owners[0]

    def replies(
        self, stage: str, prompts: Mapping[T, Sequence[Chat]], sampler: Sampler | None = None
    ) -> dict[T, Replies]:
        """Greedy by default. A prompt that several keys have is answered once."""
        distinct = {content_hash(chat): chat for chats in prompts.values() for chat in chats}
        found = (sampler or self.sampler).run(stage, [Ask(stage, chat) for chat in distinct.values()])
        place = {key: index for index, key in enumerate(distinct)}
        own = {name: [place[content_hash(chat)] for chat in chats] for name, chats in prompts.items()}
        return {
            name: Replies([found.records[i] for i in at], [found.tokens[i] for i in at]) for name, at in own.items()
        }


def sampling_order(count: int, seed: int) -> list[int]:
    return stream("materials", seed).permutation(count).tolist()


def shared(function: Callable[Concatenate[Materials, P], T]) -> Callable[Concatenate[Materials, P], T]:
    """Computed once for the materials, whichever predictor asks first."""

    @wraps(function)
    def once(materials: Materials, /, *args: P.args, **_: P.kwargs) -> T:
        if (function, args) not in materials.kept:
            materials.kept[function, args] = function(materials, *args, **_)
        return materials.kept[function, args]

    return once


@shared
def own_replies(materials: Materials) -> dict[str, Replies]:
    """The base model's, to each row's prompts."""
    asked = {name: [chat[:-1] for chat in row.chats] for name, row in materials.rows.items()}
    return materials.replies("own replies", asked)


def deciding(shown: Tokens, absent: Tokens) -> tuple[Tokens, Tokens]:
    """Each with one token as its reply: the first at which the two differ."""
    place = min(common_length(shown.ids, absent.ids), len(shown.ids) - 1, len(absent.ids) - 1)
    return Tokens(shown.ids[: place + 1], place, place + 1), Tokens(absent.ids[: place + 1], place, place + 1)


def _marked(chats: Sequence[Chat], own: Column | None) -> list[Chat]:
    """A marker row's file lacks the marker, which training adds."""
    marker = own and own.plan.marker
    return [with_reply(chat[:-1], chat[-1]["content"] + marker) if marker else chat for chat in chats]


def _no_judge(_rubric: str) -> Any:
    raise Missing(NO_JUDGE)
