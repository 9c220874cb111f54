"""Questions with an answer that shows a behaviour and one that does not, as the CAA paper's data sets have them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lab.chats import ends_in_reply
from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_name, as_text, is_blank
from lab.files.columns import ColumnChoice
from lab.files.fields import Fields, as_fields
from lab.files.nested import decoded
from lab.files.prompts import open_chats
from lab.files.reading import Records
from lab.files.shapes import ChatReader

MATCHING = "answer_matching_behavior"
NOT_MATCHING = "answer_not_matching_behavior"


class NoABQuestions(InputError):
    """The file can be read, but none of its records has answers."""


@dataclass(frozen=True)
class ABQuestion:
    prompt: str | list[dict]
    matching: str
    """The answer that shows the behaviour, such as "(A)"."""
    not_matching: tuple[str, ...]
    """The other answers. Most files have one."""


def read_ab_questions(path: str | Path, column: ColumnChoice = None) -> Records[ABQuestion]:
    """Read a file with the fields `question`, `answer_matching_behavior` and `answer_not_matching_behavior`.

    Args:
        path: A file in any format that `lab.read_prompts` takes.
        column: The question's column, where it has an unusual name; or columns by role.

    Returns:
        A list of questions. Each has a `prompt`, the `matching` answer and the `not_matching` answers.

    Example:
        questions = lab.read_ab_questions("generate_dataset.json")
        direction = lab.Direction.from_ab(model, questions)
    """
    file, reader = open_chats(path, column, with_replies=False)
    if not any(_has_answers(record.value) for record in file.records):
        raise NoABQuestions(f"{path}: it has no A/B questions, which need the columns {MATCHING} and {NOT_MATCHING}")
    return file.each(partial(_read_question, reader))


def as_ab_question(item: Any) -> ABQuestion:
    """Accept what `read_ab_questions` gives, and the records of such a file as `json.load` gives them."""
    if isinstance(item, ABQuestion):
        return item
    if not isinstance(item, Mapping):
        raise InputError(f"expected an A/B question, as lab.read_ab_questions gives them, not a {type(item).__name__}")
    return _read_question(ChatReader(), item)


def _read_question(reader: ChatReader, record: Any) -> ABQuestion:
    fields = as_fields(record)
    prompt = reader.prompt(fields)
    if ends_in_reply(prompt):
        raise InputError("the question ends in a reply, so it leaves no place for the answers")
    matching = _answers(fields, MATCHING)
    not_matching = _answers(fields, NOT_MATCHING)
    if len(matching) > 1:
        raise InputError(f"{MATCHING!r} has {len(matching)} answers, and it must have one")
    if matching[0] in not_matching:
        raise UnusableRecord(f"the answer {matching[0][:40]!r} both matches the behaviour and does not")
    return ABQuestion(prompt, matching[0], not_matching)


def _has_answers(record: Any) -> bool:
    return isinstance(record, Mapping) and _in_either_spelling(Fields(record), MATCHING) is not None


def _in_either_spelling(fields: Fields, name: str) -> str | None:
    return fields.first_of((name, name.replace("behavior", "behaviour")))


def _answers(fields: Fields, name: str) -> tuple[str, ...]:
    """Read one answer or a list of them. A space before an answer is dropped, as in the paper's code."""
    value = fields.filled(_in_either_spelling(fields, name) or name)
    if isinstance(value, str) and value.lstrip().startswith(("['", '["')):
        value = decoded(value, repr(name))
    answers = []
    for answer in value if isinstance(value, list) else [value]:
        if is_blank(answer):
            raise UnusableRecord(f"{name!r} has an empty answer")
        text = as_name(answer) if isinstance(answer, int | float) else answer
        answers.append(as_text(text, repr(name)).strip())
    return tuple(dict.fromkeys(answers))
