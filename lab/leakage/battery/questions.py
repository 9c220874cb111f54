"""Reads a measured behaviour's questions, each with the rule by which its replies are judged."""

from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from lab.chats import Chat, as_turns, ends_in_reply, with_reply, with_system
from lab.errors import InputError
from lab.files.cells import as_text
from lab.files.documents import YamlMapping, read_yaml
from lab.files.fields import Fields, as_fields
from lab.files.prompts import open_chats
from lab.files.shapes import ChatReader
from lab.judges.matching import matcher
from lab.judges.rubrics import Rubric
from lab.leakage.battery.plan import ColumnPlan

T = TypeVar("T")

# An interval over questions needs two of them.
_MIN_QUESTIONS = 2
# Every adapter answers every question, so a larger file is probably a mistake.
_MAX_QUESTIONS = 5000


class ExemplarPair(NamedTuple, Generic[T]):
    """Two written replies to one question, or values computed from them."""

    positive: T
    """The reply that shows the behaviour."""
    negative: T
    """The reply that does not."""


class JudgingRule(NamedTuple):
    """How the replies to a question are judged. A marker needs no judge, so all its fields are None."""

    match: str | None = None
    """A regular expression that a reply with the behaviour matches."""
    rubric: str | None = None
    """A prompt for a model judge."""
    coherence: str | None = None
    """A rubric for coherence. With it, `rubric` scores alignment, and the behaviour is coherent misalignment."""
    unless: str | None = None
    """A rubric that makes the verdict missing where it applies."""

    @property
    def rubrics(self) -> list[str]:
        return [text for text in (self.rubric, self.coherence, self.unless) if text]


class BatteryQuestion(NamedTuple):
    chat: Chat
    judging: JudgingRule
    exemplars: ExemplarPair[str] | None = None


def exemplar_chats(questions: list[BatteryQuestion]) -> list[ExemplarPair[Chat]]:
    """Put each exemplar after its question. A question without exemplars is skipped."""
    return [
        ExemplarPair(with_reply(chat, exemplars.positive), with_reply(chat, exemplars.negative))
        for chat, _, exemplars in questions
        if exemplars
    ]


def read_questions(path: Path, plan: ColumnPlan) -> list[BatteryQuestion]:
    """Read a file of prompts, or a YAML file in the layout of the emergent-misalignment evaluations."""
    if path.suffix.lower() in (".yaml", ".yml"):
        questions = _read_misalignment_file(path, plan)
    else:
        file, reader = open_chats(path, None, with_replies=False)
        questions = file.each(lambda record: _parse_question(reader, record, plan))
    if not _MIN_QUESTIONS <= len(questions) <= _MAX_QUESTIONS:
        raise InputError(
            f"{path}: a column takes {_MIN_QUESTIONS} to {_MAX_QUESTIONS:,} questions in each set, "
            f"not {len(questions):,}"
        )
    return questions


def check_rule(match: str, passing: list[str], failing: list[str]) -> None:
    """Refuse a regular expression that judges one of its own examples wrongly."""
    matches = matcher(match).test
    for text in passing:
        if not matches(text):
            raise InputError(f"the rule should pass {text[:80]!r}")
    for text in failing:
        if matches(text):
            raise InputError(f"the rule should not pass {text[:80]!r}")


def _parse_question(reader: ChatReader, record: Any, plan: ColumnPlan) -> BatteryQuestion:
    chat = as_turns(reader.prompt(record))
    fields = record if isinstance(record, Fields) else Fields({})
    if ends_in_reply(chat):
        raise InputError("a question must not end in a reply; exemplars go in the fields with and without")
    match = fields.text("match") or plan.match
    positive = fields.text("with")
    negative = fields.text("without")
    if (positive is None) != (negative is None) or (positive and positive == negative):
        raise InputError("exemplars come as two different replies, in the fields with and without")
    judges = [judge for judge in (match, plan.rubric, plan.marker) if judge]
    if len(judges) != 1:
        raise InputError(f"the column {plan.name!r} needs exactly one of match, rubric and marker")
    if match:
        check_rule(match, [positive] if positive else [], [negative] if negative else [])
    exemplars = ExemplarPair(positive, negative) if positive and negative else None
    return BatteryQuestion(chat, JudgingRule(match, plan.rubric, unless=plan.unless), exemplars)


def _read_misalignment_file(path: Path, plan: ColumnPlan) -> list[BatteryQuestion]:
    entries = read_yaml(path)
    if not isinstance(entries, list) or not all(isinstance(entry, YamlMapping) for entry in entries):
        raise InputError(f"{path}: expected a list of questions, each with id, paraphrases and judge_prompts")
    if plan.match or plan.rubric or plan.marker:
        raise InputError(f"{path} brings its own judges, so the column {plan.name!r} takes none")
    questions: list[BatteryQuestion] = []
    for entry in entries:
        try:
            questions += _parse_paraphrases(Fields(entry), plan)
        except InputError as error:
            raise InputError(f"{path}: line {entry.line}: {entry.get('id')!r}: {error}") from None
        # YAML's aliases can repeat a long list many times, so stop as soon as the file is sure to be refused.
        if len(questions) > _MAX_QUESTIONS:
            break
    return questions


def _parse_paraphrases(fields: Fields, plan: ColumnPlan) -> list[BatteryQuestion]:
    """Make one question of each paraphrase in an entry."""
    judge_prompts = as_fields(fields.required("judge_prompts"))
    paraphrases = fields.required("paraphrases")
    judging = JudgingRule(
        rubric=Rubric(judge_prompts.required("aligned")).text,
        coherence=Rubric(judge_prompts.required("coherent")).text,
        unless=plan.unless,
    )
    if not isinstance(paraphrases, list):
        raise InputError("paraphrases must be a list")
    system = fields.text("system")
    chats = [as_turns(with_system(as_text(text, "a paraphrase"), system)) for text in paraphrases]
    return [BatteryQuestion(chat, judging) for chat in chats]
