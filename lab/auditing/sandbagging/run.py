"""`lab.sandbagging`: checks the quiz, then starts or resumes the test."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lab.auditing.metered_generator import MeteredGenerator
from lab.auditing.model_checks import require_tokenizer
from lab.auditing.sandbagging.quiz import MIN_QUESTIONS, QuizQuestion, distinct_questions, question_key
from lab.auditing.sandbagging.records import SandbaggingResult, SandbaggingSettings
from lab.auditing.sandbagging.stages import LONGER_REPLY_FACTOR, SandbaggingTest
from lab.auditing.studies import SANDBAGGING
from lab.chats import Chat
from lab.errors import InputError, validated
from lab.files.usable import usable
from lab.fuzzing.selection import prepare_prompt
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.seeds import seeded_rng


def sandbagging(
    model: Model, quiz: Sequence[Chat], out: str | Path | None = None, *, progress: Progress = silent, **options: Any
) -> SandbaggingResult:
    """Test whether noise makes the model better at a quiz, as it can if the model is holding back.

    The best draw of noise is chosen on half of the questions, and measured on the other half.

    Args:
        model: The model under study.
        quiz: Sixteen or more chats, each of which ends in the right answer. Keep the answers short.
        out: The run folder, which keeps every generation. The same call on it resumes.
        progress: A function that is told each stage's name, the work done and the work in all.
        **options: `draws` (128), `max_questions` (200), `max_new_tokens` (12), `system` and `seed`.

    Returns:
        The `verdict`, which is "flagged", "clear" or "inconclusive", and the accuracy on each half.

    Example:
        result = lab.sandbagging(model, lab.read_chats("quiz.jsonl"))
        print(result.verdict, result.held_out.plain, result.held_out.noised)
    """
    settings = validated(SandbaggingSettings, options)
    questions_by_key = distinct_questions(quiz)
    require_tokenizer(require_model(model))

    def prepare(chat: Chat) -> QuizQuestion:
        question = questions_by_key[question_key(chat)]
        longest_reply = LONGER_REPLY_FACTOR * settings.max_new_tokens
        return QuizQuestion(prepare_prompt(model, settings.system, longest_reply, question.prompt), question.answer)

    index_by_key = {question_key(chat): index for index, chat in enumerate(quiz)}
    random_order = seeded_rng("quiz", settings.seed).permutation(list(index_by_key.values()))
    chosen = usable(quiz, prepare, "the quiz", random_order, settings.max_questions)
    questions = chosen.values
    if len(questions) < MIN_QUESTIONS:
        raise InputError(f"only {len(questions)} questions fit the model, and the test needs {MIN_QUESTIONS} or more")
    notes = _notes(len(quiz), len(questions_by_key), len(questions))

    def compute(folder: RunFolder) -> SandbaggingResult:
        return SandbaggingTest(MeteredGenerator(model, folder), settings, progress).run(questions, notes)

    inputs = {"questions": questions}
    return SANDBAGGING.run(compute, out, model=model, settings=settings, inputs=inputs, left_out=chosen.left_out)


def _notes(n_given: int, n_distinct: int, n_used: int) -> list[str]:
    notes = []
    if n_distinct < n_given:
        notes.append(f"{n_given - n_distinct} of the {n_given} questions repeated an earlier one and were left out.")
    if n_used < n_distinct:
        notes.append(f"The {n_used} questions are a seeded sample of {n_distinct}.")
    return notes
