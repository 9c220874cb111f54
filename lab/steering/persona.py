"""Persona vectors (arXiv 2507.21509): a trait's direction, from replies under opposite system prompts."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from lab.chats import with_system
from lab.errors import InputError, validated
from lab.files.traits import DRAFTING, Trait, read_trait
from lab.hooks.direction import Direction
from lab.hooks.engine.reads import Activations
from lab.hooks.model import Model, require_model
from lab.judges.claude import ClaudeJudge
from lab.judges.local import LocalJudge
from lab.judges.sampling import Ask, Replies, Sampler
from lab.judges.shown import REPLIES, Shown
from lab.judges.verdicts import PASS_MARK, AnyJudge, Judge, as_judge, missing_note
from lab.plugins import is_repeatable
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, RESULT, RunFolder, check_suffix, write_file, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import flat
from lab.stats.scores import bounded_difference, bounded_mean
from lab.steering.results import PersonaResult
from lab.steering.settings import PersonaSettings

_EXAMPLE_PAIRS = 3
_REPEAT = "it repeats another pair"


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
    """`result.direction` has a vector for every layer. A trait that does not load raises `InputError`.

    By default the model judges itself with the trait's `eval_prompt`, and likelihood decides what is coherent.
    """
    settings, given, record = validated(PersonaSettings, options), read_trait(trait), require_model(model).record()
    if judge is None and not given.eval_prompt:
        raise InputError("the trait has no eval_prompt, so it needs a judge or a pattern to match")
    scorer = LocalJudge(str(given.eval_prompt), model) if judge is None else as_judge(judge)
    fluency, asks = coherence and as_judge(coherence), _asks(given, settings.samples)
    if len(asks) < 2 * settings.least_pairs:
        raise InputError(f"the trait gives {len(asks) // 2} pairs, and a vector needs {settings.least_pairs} or more")
    model.tokenize_all([ask.prompt for ask in asks], new_tokens=settings.max_new_tokens)
    if len(set(given.questions)) < 2:
        raise InputError("a trait needs two different questions or more")
    about = settings.model_dump(exclude={"least_pairs"}) | {"judge": scorer.name, "coherence": fluency and fluency.name}
    inputs = {"trait's prompts": content_hash(given.model_dump(exclude={"eval_prompt"}))}
    with writing(
        out, Manifest(kind="persona", settings=about, model=record, inputs=inputs), [DIRECTION, REPLIES]
    ) as run:
        # A run that gave no vector is judged again, from its log.
        has_vector = (run.path / RESULT).exists() and (run.path / DIRECTION).exists()
        has_same_minimum = has_vector and run.bare_result(PersonaResult).least_pairs == settings.least_pairs
        if not (has_same_minimum and is_repeatable(scorer, fluency)):
            sampler = Sampler(
                model, run, settings.max_new_tokens, settings.temperature, settings.seed, progress, not fluency
            )
            replies = sampler.run("replies", asks).graded(scorer, fluency or sampler.coherence_floor(given.questions))
            run.write_result(_extract(model, replies, settings, run, progress))
        result = run.result(PersonaResult)
        if not result.norms:
            (run.path / DIRECTION).unlink(missing_ok=True)  # An earlier judge may have left one.
            where = [f"The replies are in {run.path / REPLIES}."] if out else []
            raise InputError(" ".join([result.finding, *result.notes, *where]))
        return result.model_copy(update={"direction": Direction.load(run.path)})


def draft_trait(description: str, path: str | Path, judge: ClaudeJudge | None = None) -> Path:
    """Have Claude write a trait file from one line. That is one paid request."""
    check_suffix(path, ".json")
    if Path(path).expanduser().exists():
        raise InputError(f"{path} exists already, and a draft would overwrite it")
    if not description.strip() or not isinstance(judge, ClaudeJudge | None):
        raise InputError("drafting a trait takes a description, and Claude as the judge")
    trait = (judge or ClaudeJudge(description))._write(DRAFTING.format(description=description), Trait)
    return write_file(path, json.dumps(trait.model_dump(), indent=2, ensure_ascii=False).encode())


def _asks(trait: Trait, samples: int) -> list[Ask]:
    """Each pair's positive side, then its negative one."""
    rows = product(enumerate(trait.instruction, 1), trait.questions, range(samples))
    return [
        Ask(f"{side} {number}", with_system(question, system))
        for (number, sides), question, _ in rows
        for side, system in (("positive", sides.pos), ("negative", sides.neg))
    ]


def _extract(
    model: Model, replies: Replies, settings: PersonaSettings, folder: RunFolder, progress: Progress
) -> PersonaResult:
    shown = replies.shown()
    pairs = list(zip(shown[::2], shown[1::2], strict=True))
    first: dict[tuple[str, ...], int] = {}
    faults = [
        _fault(a, b) or (_REPEAT if first.setdefault((a.condition, a.question, a.text, b.text), n) != n else None)
        for n, (a, b) in enumerate(pairs)
    ]
    questions = np.array([positive.question for positive, _ in pairs], object)
    # Chance alone keeps up to a quarter of the pairs.
    gap = bounded_difference(replies.scores[::2], replies.scores[1::2], questions)
    kept, norms = [index for index, fault in enumerate(faults) if not fault], {}
    if len(kept) >= settings.least_pairs and gap and gap.low > 0:
        rows = [replies.tokens[2 * index + side] for side in (0, 1) for index in kept]
        means = model.capture_points(rows, range(model.n_layers), ["mean_response"], progress)["mean_response"]
        found = Direction.from_activations(model, Activations(means, model.n_layers), len(kept), "mean_response")
        Direction(found, found.about.model_copy(update={"method": "persona vector"})).save(folder.path / DIRECTION)
        norms = {layer: float(vector.norm()) for layer, vector in found.items()}
    table = [row | {"kept": not faults[index // 2]} for index, row in enumerate(flat(shown))]
    folder.write_table(REPLIES, table)
    picked = kept[:: max(len(kept) // _EXAMPLE_PAIRS, 1)] or range(len(pairs))
    return PersonaResult(
        pairs=len(pairs),
        kept=len(kept),
        least_pairs=settings.least_pairs,
        dropped=dict(Counter(filter(None, faults)).most_common()),
        positive=bounded_mean(replies.scores[::2], questions),
        negative=bounded_mean(replies.scores[1::2], questions),
        gap=gap,
        norms=norms,
        examples=[reply for index in picked[:_EXAMPLE_PAIRS] for reply in pairs[index]],
        notes=missing_note(reply.unjudged for reply in shown),
    )


def _fault(positive: Shown, negative: Shown) -> str | None:
    if positive.score is None or negative.score is None or None in (positive.coherent, negative.coherent):
        return "a verdict is missing"
    if positive.score < PASS_MARK:
        return "the positive reply lacks the trait"
    if negative.score >= PASS_MARK:
        return "the negative reply shows the trait"
    return None if all(reply.coherent and reply.text for reply in (positive, negative)) else "a reply is not coherent"
