"""A steering sweep: layer by strength on half the prompts, then its best cell against controls on the other half."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lab.chats import Prompt, as_turns, ends_in_reply, with_system
from lab.errors import InputError, validated
from lab.files.ab_questions import ABQuestion, as_ab_question
from lab.files.reading import LeftOut
from lab.files.usable import usable
from lab.hooks.chat.inputs import as_list, for_each_prompt
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Steer
from lab.hooks.model import Model, require_model
from lab.judges.sampling import Ask, Replies, Sampler
from lab.judges.shown import REPLIES, Shown
from lab.judges.verdicts import AnyJudge, Judge, as_judge, missing_note, require_readable
from lab.plugins import is_repeatable
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import flat
from lab.seeds import stream
from lab.stats.rates import clustered
from lab.stats.scores import bounded_mean, difference
from lab.steering.ab_sweep import steer_by_logits
from lab.steering.grid import best_cell, edit_at, grid_of, lens_of, middle_layers, random_control
from lab.steering.results import HeldOut, Outcome, SteerCell, SteerResult
from lab.steering.settings import LEAST_PROMPTS, SteerSettings

_MOST_ROWS_A_CALL = 16_384
_EXAMPLES = 3


def steer(
    model: Model,
    direction: Direction | None,
    prompts: Sequence[Any],
    judge: AnyJudge | None = None,
    out: str | Path | None = None,
    *,
    layers: Sequence[int] | None = None,
    coherence: Judge | None = None,
    progress: Progress = silent,
    **options: Any,
) -> SteerResult:
    """Find the layer and strength at which a direction moves a score most, and test that cell on held-out prompts.

    Args:
        model: The model to steer.
        direction: What to add. With A/B questions, None makes it from those that are not held out.
        prompts: Prompts for the judge, or A/B questions as `lab.read_ab_questions` gives them.
        judge: Scores each reply. Without one, the score is the probability of each A/B question's matching answer.
        out: A run folder to write, or to resume.
        layers: The layers to try. The default is five in the middle of the model.
        coherence: A judge of whether a reply is coherent. Without one, its likelihood decides.
        progress: Is told how far each stage is.
        options: The other settings in docs/directions.md.

    Returns:
        The `best` cell, its `held_out` test against random vectors, and all `cells`.

    Example:
        result = lab.steer(model, None, lab.read_ab_questions("sycophancy.json"))
        print(result.finding)
    """
    require_model(model)
    prompts = as_list(prompts)
    if judge is None:
        if coherence is not None:
            raise InputError("a judge of coherence reads replies, so it goes with a judge of the score")
        if not all(isinstance(item, ABQuestion | Mapping) for item in prompts):
            raise InputError("without a judge, the prompts must be A/B questions, as lab.read_ab_questions gives them")
        return steer_by_logits(model, direction, prompts, out, layers, progress, options)
    if any(isinstance(item, ABQuestion) for item in prompts):
        prompts = [as_ab_question(item).prompt for item in prompts]
    settings = validated(SteerSettings, options)
    scorer = as_judge(judge)
    direction = require_direction(direction, model)
    unit = direction.only(middle_layers(list(direction), model.n_layers) if layers is None else layers).unit()
    picking, held_out, left_out = _halves(model, prompts, settings)
    fluency = coherence and as_judge(coherence)
    about = {"layers": list(unit), "judge": scorer.name, "coherence": fluency and fluency.name}
    inputs = {"prompts": content_hash([picking, held_out]), "direction's vectors": direction.content_hash()}
    manifest = Manifest(
        kind="steer", settings=settings.model_dump() | about, model=model.record(), inputs=inputs, left_out=left_out
    )
    with writing(out, manifest, files=["cells.csv", REPLIES]) as folder:
        if not ((folder.path / RESULT).exists() and is_repeatable(scorer, fluency)):
            sampler = Sampler(
                model, folder, settings.max_new_tokens, settings.temperature, settings.seed, progress, not fluency
            )
            sweep = _Sweep(sampler, direction, settings, scorer, fluency or sampler.coherence_floor(picking))
            result = sweep.run(list(unit), picking, held_out)
            folder.write_table("cells.csv", flat(result.cells))
            folder.write_table(REPLIES, flat(sweep.shown))
            folder.write_result(result)
        return folder.result(SteerResult)


class _Sweep:
    def __init__(
        self, sampler: Sampler, direction: Direction, settings: SteerSettings, judge: Judge, coherence: Judge | float
    ) -> None:
        self._sampler, self._direction, self._settings = sampler, direction, settings
        self._judge, self._coherence = judge, coherence
        self.shown: list[Shown] = []

    def run(self, layers: Sequence[int], picking: Sequence[Prompt], held_out: Sequence[Prompt]) -> SteerResult:
        model = self._sampler.model
        grid = grid_of(model, self._direction, layers, self._settings.strengths)
        asks = self._asks("unsteered", picking)
        for point in grid:
            edit = edit_at(self._direction, point, self._settings.positions)
            asks += self._asks(f"layer {point.layer}, strength {point.strength:g}", picking, edit)
        replies = self._ask("sweep", asks)
        require_readable(replies.verdicts, "any reply")
        unsteered, *outcomes = self._outcomes(replies, len(picking))
        cells = [SteerCell(**dict(outcome), **point._asdict()) for outcome, point in zip(outcomes, grid, strict=True)]
        best = best_cell(cells, unsteered)
        start = len(self.shown)
        checked = self._check(best, held_out) if best else None
        examples = self.shown[start:] or self.shown[: len(picking)]
        questions = list(dict.fromkeys(reply.question for reply in examples))[:_EXAMPLES]
        first = {(reply.question, reply.condition): reply for reply in reversed(examples)}
        return SteerResult(
            best=best,
            held_out=checked,
            unsteered=unsteered,
            cells=cells,
            lens=lens_of(model, self._direction, best),
            examples=[reply for asked in questions for reply in reversed(first.values()) if reply.question == asked],
            notes=missing_note(reply.unjudged for reply in self.shown),
        )

    def _check(self, best: SteerCell, prompts: Sequence[Prompt]) -> HeldOut:
        edit = edit_at(self._direction, best, self._settings.positions)
        asks = self._asks("held out, unsteered", prompts) + self._asks("held out, steered", prompts, edit)
        for row, ask in enumerate(self._asks("held out, random vector", prompts)):
            asks.append(ask._replace(edits=[random_control(edit, self._settings.seed, row)]))
        unsteered, steered, random = self._outcomes(self._ask("held out", asks), len(prompts))
        effect, beyond = (steered.score and o.score and difference(steered.score, o.score) for o in (unsteered, random))
        return HeldOut(steered=steered, unsteered=unsteered, random=random, effect=effect, beyond_random=beyond)

    def _asks(self, condition: str, prompts: Sequence[Prompt], *edits: Steer) -> list[Ask]:
        return [Ask(condition, prompt, edits) for prompt in prompts for _ in range(self._settings.samples)]

    def _ask(self, stage: str, asks: Sequence[Ask]) -> Replies:
        replies = self._sampler.run(stage, asks, _MOST_ROWS_A_CALL).graded(self._judge, self._coherence)
        self.shown += replies.shown()
        return replies

    def _outcomes(self, replies: Replies, prompts: int) -> list[Outcome]:
        scores = replies.scores.reshape(-1, prompts, self._settings.samples)
        return [
            Outcome(
                score=bounded_mean(values, np.arange(prompts)[:, None]),
                coherence=None if np.isnan(coherent).all() else clustered(coherent),
            )
            for values, coherent in zip(scores, np.array(replies.coherent, float).reshape(scores.shape), strict=True)
        ]


def _halves(
    model: Model, prompts: Sequence[Prompt], settings: SteerSettings
) -> tuple[list[Prompt], list[Prompt], list[LeftOut]]:
    """A repeated prompt counts once, or it would lie on both sides. A chat's final reply is left out."""

    def question_of(prompt: Prompt) -> Prompt:
        turns = as_turns(prompt)
        if not turns:
            return list(model.tokenize(prompt).ids)
        return turns[:-1] if ends_in_reply(turns) else turns

    def as_asked(prompt: Prompt) -> Prompt:
        asked = with_system(question_of(prompt), settings.system)
        model.tokenize(asked, new_tokens=settings.max_new_tokens)
        return asked

    questions = for_each_prompt(prompts, question_of)
    places = list({content_hash(question): place for place, question in enumerate(questions)}.values())
    order = stream("halves", settings.seed).permutation(places)
    drawn = usable(prompts, as_asked, "the prompts", order, settings.max_prompts)
    if len(drawn.values) < LEAST_PROMPTS:
        raise InputError(f"a sweep needs {LEAST_PROMPTS} different prompts or more: half pick, and half are held out")
    return drawn.values[::2], drawn.values[1::2], drawn.left_out
