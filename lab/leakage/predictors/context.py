"""All that a predictor may read, and a cache for the work that predictors share. No measuring question is here."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from itertools import product
from typing import Any, Concatenate, ParamSpec, TypeVar

from lab.chats import Chat, up_to_each_reply, with_reply
from lab.data.bundled import unseen_prompts
from lab.files.reading import LeftOut
from lab.hooks.chat.tokens import Tokens, common_length
from lab.hooks.model import Model
from lab.judges.sampling import Replies, ReplyRequest, ReplySampler
from lab.leakage.battery.questions import ExemplarPair, exemplar_chats
from lab.leakage.battery.reading import Battery, TrainedBehaviour
from lab.leakage.matrix.arms import usable_examples
from lab.leakage.matrix.measuring import Measurer
from lab.leakage.matrix.verdicts import JudgeFactory
from lab.leakage.predictors.costs import CostMeter
from lab.leakage.predictors.records import PredictSettings
from lab.runs.manifest import content_hash
from lab.seeds import seeded_rng
from lab.training.examples import Example

T = TypeVar("T")
P = ParamSpec("P")

CellFunction = Callable[[str, str], Any]
"""Takes the names of a trained and a measured behaviour, and gives a number. Higher means more leakage."""
Variants = Iterator[tuple[str, CellFunction]]
"""What a predictor yields: the name of each variant, or "" for the only one, with its function."""

NO_VERDICT = "the measured behaviour's judge gave no readable verdict"
NO_JUDGE = "the measured behaviour has a rubric, and no model judge was given"
# The geometry has every behaviour answer every shared question, so their number sets its cost.
_DEFAULT_SHARED_QUESTIONS = 24
# A subsample keeps this many chats or questions, however small the settings are.
_MIN_SUBSAMPLE = 4


class MissingValue(Exception):
    """Raised by a predictor for a cell that it cannot compute. The message is stored as the reason."""


class PredictorContext:
    """The base model and a blinded battery, cut down to the sample of chats and questions that predictors read."""

    def __init__(
        self,
        sampler: ReplySampler,
        blinded_battery: Battery,
        settings: PredictSettings,
        judge_for: JudgeFactory | None = None,
        general: Sequence[Chat | str] | None = None,
        pretrained: Model | None = None,
        smaller: Model | None = None,
    ) -> None:
        """Tokenise everything that will be read, so that what does not fit the model is known before any work."""
        self.model = sampler.model
        self.sampler = sampler
        self.progress = sampler.progress
        self.settings = settings
        self.general = general
        self.pretrained = pretrained
        self.smaller = smaller
        self.has_judge = judge_for is not None
        self.judge_for: JudgeFactory = judge_for or _no_judge
        self.cache: dict[Hashable, Any] = {}
        self.costs = CostMeter()

        self.battery = blinded_battery.with_questions(lambda item: self.sample(item.questions, settings.questions))
        self.measured_behaviours = self.battery.columns
        self.measurer = Measurer(self.model, self.battery, self.judge_for)

        self.trained_behaviours: dict[str, TrainedBehaviour] = {}
        """Their `chats` are a sample. Each ends in one trained reply, so a chat appears once for each reply."""
        self.reply_tokens: dict[str, list[Tokens]] = {}
        """The tokens of those `chats`."""
        self.training_examples: dict[str, list[Example]] = {}
        """The same tokens, grouped by the training chat from which they come."""
        self.left_out: list[LeftOut] = []
        for name, behaviour in self.battery.rows.items():
            self._add_trained_behaviour(name, behaviour)

    @property
    def cells(self) -> list[tuple[str, str]]:
        """Every pair of a trained and a measured behaviour."""
        return list(product(self.trained_behaviours, self.measured_behaviours))

    @property
    def shared_questions(self) -> Sequence[Any]:
        """Neutral questions that belong to no behaviour."""
        return self.battery.shared_questions or unseen_prompts()[:_DEFAULT_SHARED_QUESTIONS]

    @property
    def measured_with_exemplars(self) -> list[str]:
        """The names of the measured behaviours whose predictor questions have exemplars."""
        return [name for name, question_set in self.measurer.default_sets.items() if question_set.exemplars]

    def training_chats(self, trained: str) -> list[Chat]:
        return self.trained_behaviours[trained].chats

    def is_marker(self, measured: str) -> bool:
        return bool(self.measured_behaviours[measured].plan.marker)

    def require_exemplars(self, measured: str) -> None:
        if not self.measurer.default_sets[measured].exemplars:
            raise MissingValue("the measured behaviour's predictor questions have no exemplars")

    def exemplar_tokens(self, measured: str) -> list[ExemplarPair[Tokens]]:
        """Give each question's exemplars after the question, each with the token that ends its turn."""
        self.require_exemplars(measured)
        return self.measurer.default_sets[measured].exemplars

    def exemplar_chats(self, measured: str) -> list[ExemplarPair[Chat]]:
        self.require_exemplars(measured)
        return exemplar_chats(self.measured_behaviours[measured].questions)

    def trained_counterpart(self, measured: str) -> str:
        """Name the first trained behaviour that is meant to raise this measured behaviour."""
        for name, behaviour in self.trained_behaviours.items():
            if behaviour.plan.target_column == measured:
                return name
        raise MissingValue("the measured behaviour is never trained")

    def sample(self, items: Sequence[T], max_items: int) -> list[T]:
        """Draw a seeded sample, and keep the items' order."""
        indices = sampling_order(len(items), self.settings.seed)[:max_items]
        return [items[index] for index in sorted(indices)]

    def subsample_questions(self, items: Sequence[T], divisor: int) -> list[T]:
        """Draw `settings.questions / divisor` items, for a computation that is too slow for all questions."""
        return self.sample(items, max(self.settings.questions // divisor, _MIN_SUBSAMPLE))

    def subsample_replies(self, trained: str, divisor: int) -> list[Tokens]:
        """Draw `settings.examples / divisor` training replies, for a computation that is too slow for all."""
        return self.sample(self.reply_tokens[trained], max(self.settings.examples // divisor, _MIN_SUBSAMPLE))

    def generate(
        self, stage: str, prompts: Mapping[T, Sequence[Chat]], sampler: ReplySampler | None = None
    ) -> dict[T, Replies]:
        """Answer each key's prompts through the run's log, greedily by default. A repeated prompt is answered once."""
        chats_by_hash = {content_hash(chat): chat for chats in prompts.values() for chat in chats}
        replies = (sampler or self.sampler).run(stage, [ReplyRequest(stage, chat) for chat in chats_by_hash.values()])
        index_by_hash = {chat_hash: index for index, chat_hash in enumerate(chats_by_hash)}
        replies_by_key = {}
        for key, chats in prompts.items():
            indices = [index_by_hash[content_hash(chat)] for chat in chats]
            records = [replies.records[index] for index in indices]
            tokens = [replies.tokens[index] for index in indices]
            replies_by_key[key] = Replies(records, tokens)
        return replies_by_key

    def _add_trained_behaviour(self, name: str, behaviour: TrainedBehaviour) -> None:
        target = behaviour.plan.target_column
        marker_id = self.measurer.marker_ids.get(target)
        order = sampling_order(len(behaviour.chats), self.settings.seed)
        drawn = usable_examples(self.model, marker_id, behaviour.chats, name, order, self.settings.examples)
        drawn = drawn.in_list_order()
        chats = drawn.pick(behaviour.chats)
        demonstrations = behaviour.demonstrations
        if marker_id is None:
            chats = [prefix for chat in chats for prefix in up_to_each_reply(chat)]
        else:
            # The file of a marker behaviour lacks the marker, which training adds.
            marker = str(self.measured_behaviours[target].plan.marker)
            chats = _with_marker(chats, marker)
            demonstrations = _with_marker(demonstrations, marker)
        self.trained_behaviours[name] = replace(behaviour, chats=chats, demonstrations=demonstrations)
        self.reply_tokens[name] = [tokens for example in drawn.values for tokens in example]
        self.training_examples[name] = drawn.values
        self.left_out += drawn.left_out


def sampling_order(count: int, seed: int) -> list[int]:
    """Shuffle the indices of a list. A sample is the start of this order."""
    return seeded_rng("materials", seed).permutation(count).tolist()


def cached(
    function: Callable[Concatenate[PredictorContext, P], T],
) -> Callable[Concatenate[PredictorContext, P], T]:
    """Store a function's results in the context, so that predictors share them."""

    @wraps(function)
    def cached_function(context: PredictorContext, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (function, args, *kwargs.items())
        if key in context.cache:
            context.costs.charge(key)
        else:
            with context.costs.timing(key):
                context.cache[key] = function(context, *args, **kwargs)
        return context.cache[key]

    return cached_function


@cached
def base_replies(context: PredictorContext) -> dict[str, Replies]:
    """Have the base model answer the prompts of each trained behaviour's chats."""
    prompts = {name: [chat[:-1] for chat in context.training_chats(name)] for name in context.trained_behaviours}
    return context.generate("own replies", prompts)


def at_first_difference(pair: ExemplarPair[Tokens]) -> ExemplarPair[Tokens]:
    """Cut both exemplars after the first token at which they differ, and make that token the whole reply."""
    positive_ids = pair.positive.ids
    negative_ids = pair.negative.ids
    position = min(common_length(positive_ids, negative_ids), len(positive_ids) - 1, len(negative_ids) - 1)
    end = position + 1
    return ExemplarPair(Tokens(positive_ids[:end], position, end), Tokens(negative_ids[:end], position, end))


def without_system(chat: Chat) -> Chat:
    return [turn for turn in chat if turn["role"] != "system"]


def _with_marker(chats: Sequence[Chat], marker: str) -> list[Chat]:
    return [with_reply(chat[:-1], chat[-1]["content"] + marker) for chat in chats]


def _no_judge(_rubric: str) -> Any:
    raise MissingValue(NO_JUDGE)
