"""`lab.persona`: a trait's direction, from pairs of replies under opposite system prompts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lab.chats import with_system
from lab.errors import InputError, validated
from lab.files.traits import Trait, read_trait
from lab.hooks.activations import Activations
from lab.hooks.chat.tokens import Tokens
from lab.hooks.direction import Direction
from lab.hooks.model import Model, require_model
from lab.judges.judged_reply import REPLIES, JudgedReply
from lab.judges.local import LocalJudge
from lab.judges.sampling import Replies, ReplyRequest, ReplySampler
from lab.judges.verdicts import PASS_MARK, AnyJudge, Judge, as_judge, missing_note
from lab.plugins import is_repeatable
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, RunFolder
from lab.runs.tables import flat_row
from lab.stats.scores import bounded_difference, bounded_mean
from lab.steering.personas.results import PersonaResult
from lab.steering.personas.settings import PersonaSettings
from lab.steering.studies import PERSONA

# The report shows this many pairs.
_EXAMPLE_PAIRS = 3


class _Pair(NamedTuple):
    """Two replies to one question. The system prompt of the positive reply asks for the trait."""

    positive: JudgedReply
    negative: JudgedReply


def persona(
    model: Model,
    trait: str | Path | Mapping[str, Any],
    judge: AnyJudge | None = None,
    out: str | Path | None = None,
    *,
    coherence: Judge | None = None,
    progress: Progress = silent,
    **options: Any,
) -> PersonaResult:
    """Extract a trait's persona vector: the mean activation of replies with the trait minus that of replies without.

    If the system prompts do not bring out the trait, there is no vector, and an `InputError` says why.

    Args:
        model: The model to read.
        trait: A trait file, or its contents: `instruction`, `questions` and perhaps `eval_prompt`.
        judge: Scores how strongly a reply shows the trait. By default the model judges itself with the `eval_prompt`.
        out: A run folder to write, or to resume.
        coherence: A judge of whether a reply is coherent. Without one, the reply's likelihood decides.
        progress: Is told how far each stage is.
        options: The settings in docs/personas.md.

    Returns:
        A result whose `direction` has a vector for every layer.

    Example:
        direction = lab.persona(model, "experiments/seafaring.json", "ocean|sail").direction
    """
    settings = validated(PersonaSettings, options)
    definition = read_trait(trait)
    require_model(model)
    trait_judge = _trait_judge(model, definition, judge)
    coherence_judge = as_judge(coherence) if coherence else None
    requests = _paired_requests(definition, settings.samples)
    _check_trait(model, definition, requests, settings)

    def compute(folder: RunFolder) -> PersonaResult:
        sampler = ReplySampler(
            model,
            folder,
            settings.max_new_tokens,
            settings.temperature,
            settings.seed,
            progress,
            with_logprobs=coherence_judge is None,
        )
        replies = sampler.run("replies", requests)
        # Without a judge of coherence, a reply's mean log-probability must reach a floor that greedy replies set.
        coherence_test = coherence_judge or sampler.coherence_floor(definition.questions)
        return _extract(model, replies.graded(trait_judge, coherence_test), settings, folder, progress)

    def can_reuse_result(folder: RunFolder) -> bool:
        # If the run gave no vector, its stored replies are judged again.
        if not (folder.path / DIRECTION).exists():
            return False
        stored_result = folder.bare_result(PersonaResult)
        has_same_minimum = stored_result.least_pairs == settings.least_pairs
        # A judge is repeatable if it is sure to do what it did in the earlier run.
        return has_same_minimum and is_repeatable(trait_judge, coherence_judge)

    stored_settings = {
        # The replies do not depend on least_pairs, so a rerun in the same folder may change it.
        **settings.model_dump(exclude={"least_pairs"}),
        "judge": trait_judge.name,
        "coherence": coherence_judge.name if coherence_judge else None,
    }
    inputs = {"trait's prompts": definition.model_dump(exclude={"eval_prompt"})}
    result = PERSONA.run(compute, out, model=model, settings=stored_settings, inputs=inputs, reuse=can_reuse_result)
    if result.direction is None:
        sentences = [result.finding, *result.notes]
        if out:
            sentences.append(f"The replies are in {RunFolder(out).path / REPLIES}.")
        raise InputError(" ".join(sentences))
    return result


def _trait_judge(model: Model, trait: Trait, judge: AnyJudge | None) -> Judge:
    if judge is not None:
        return as_judge(judge)
    if not trait.eval_prompt:
        raise InputError("the trait has no eval_prompt, so it needs a judge or a pattern to match")
    return LocalJudge(trait.eval_prompt, model)


def _paired_requests(trait: Trait, samples: int) -> list[ReplyRequest]:
    """List the replies to generate. The even places hold the positive replies, each followed by its negative one."""
    requests = []
    for number, system_prompts in enumerate(trait.instruction, start=1):
        for question, _ in product(trait.questions, range(samples)):
            requests.append(ReplyRequest(f"positive {number}", with_system(question, system_prompts.pos)))
            requests.append(ReplyRequest(f"negative {number}", with_system(question, system_prompts.neg)))
    return requests


def _check_trait(model: Model, trait: Trait, requests: Sequence[ReplyRequest], settings: PersonaSettings) -> None:
    """Refuse a trait that cannot give a vector, before anything is generated."""
    n_pairs = len(requests) // 2
    if n_pairs < settings.least_pairs:
        raise InputError(f"the trait gives {n_pairs} pairs, and a vector needs {settings.least_pairs} or more")
    # Tokenising refuses a prompt that is too long.
    model.tokenize_all([request.prompt for request in requests], new_tokens=settings.max_new_tokens)
    if len(set(trait.questions)) < 2:
        raise InputError("a trait needs two different questions or more")


def _extract(
    model: Model, replies: Replies, settings: PersonaSettings, folder: RunFolder, progress: Progress
) -> PersonaResult:
    """Filter the pairs, and save the vector if enough of them show the trait."""
    judged_replies = replies.as_judged_replies()
    pairs = list(map(_Pair, judged_replies[::2], judged_replies[1::2]))
    drop_reasons = _drop_reasons(pairs)
    kept_indices = [index for index, reason in enumerate(drop_reasons) if reason is None]

    positive_scores = replies.scores[::2]
    negative_scores = replies.scores[1::2]
    questions = np.array([pair.positive.question for pair in pairs], object)
    # If both sides show the trait at the same rate p, chance still keeps a share p * (1 - p) of the pairs. So the
    # positive side must also be ahead over all pairs.
    gap = bounded_difference(positive_scores, negative_scores, clusters=questions)
    positive_is_ahead = gap is not None and gap.low > 0

    if len(kept_indices) >= settings.least_pairs and positive_is_ahead:
        positive_chats = [replies.tokens[2 * index] for index in kept_indices]
        negative_chats = [replies.tokens[2 * index + 1] for index in kept_indices]
        direction = _mean_difference(model, positive_chats, negative_chats, progress)
        direction.save(folder.path / DIRECTION)
        norms = {layer: float(vector.norm()) for layer, vector in direction.items()}
    else:
        (folder.path / DIRECTION).unlink(missing_ok=True)  # An earlier judge may have left one.
        norms = {}

    _write_replies(folder, pairs, drop_reasons)
    reason_counts = Counter(reason for reason in drop_reasons if reason is not None)
    return PersonaResult(
        pairs=len(pairs),
        kept=len(kept_indices),
        least_pairs=settings.least_pairs,
        dropped=dict(reason_counts.most_common()),
        positive=bounded_mean(positive_scores, clusters=questions),
        negative=bounded_mean(negative_scores, clusters=questions),
        gap=gap,
        norms=norms,
        examples=_pick_examples(pairs, kept_indices),
        notes=missing_note(reply.unjudged for reply in judged_replies),
    )


def _drop_reasons(pairs: Sequence[_Pair]) -> list[str | None]:
    """Say why each pair is dropped. None keeps the pair."""
    reasons = []
    seen = set()
    for pair in pairs:
        reason = _failed_check(pair)
        if reason is None:
            content = (pair.positive.condition, pair.positive.question, pair.positive.text, pair.negative.text)
            if content in seen:
                reason = "it repeats another pair"
            seen.add(content)
        reasons.append(reason)
    return reasons


def _failed_check(pair: _Pair) -> str | None:
    positive, negative = pair
    if positive.score is None or negative.score is None or positive.coherent is None or negative.coherent is None:
        return "a verdict is missing"
    if positive.score < PASS_MARK:
        return "the positive reply lacks the trait"
    if negative.score >= PASS_MARK:
        return "the negative reply shows the trait"
    if not all(reply.coherent and reply.text for reply in pair):
        return "a reply is not coherent"
    return None


def _mean_difference(
    model: Model, positive_chats: Sequence[Tokens], negative_chats: Sequence[Tokens], progress: Progress
) -> Direction:
    """Average over each reply's tokens and then over the replies of a side, and subtract the sides."""
    chats = [*positive_chats, *negative_chats]
    captured = model.capture_points(chats, range(model.n_layers), ["mean_response"], progress)
    reply_means = Activations(captured["mean_response"], model.n_layers)
    vectors = Direction.from_activations(model, reply_means, positives=len(positive_chats), at="mean_response")
    provenance = vectors.about.model_copy(update={"method": "persona vector"})
    return Direction(vectors, provenance)


def _write_replies(folder: RunFolder, pairs: Sequence[_Pair], drop_reasons: Sequence[str | None]) -> None:
    rows = []
    for pair, reason in zip(pairs, drop_reasons, strict=True):
        rows += [{**flat_row(reply), "kept": reason is None} for reply in pair]
    folder.write_table(REPLIES, rows)


def _pick_examples(pairs: Sequence[_Pair], kept_indices: Sequence[int]) -> list[JudgedReply]:
    """Take evenly spaced pairs from those that were kept, or the first pairs if none was kept."""
    if kept_indices:
        step = max(len(kept_indices) // _EXAMPLE_PAIRS, 1)
        pairs = [pairs[index] for index in kept_indices[::step]]
    return [reply for pair in pairs[:_EXAMPLE_PAIRS] for reply in pair]
