"""A steering sweep in which a judge scores generated replies.

Half of the prompts run at every layer and strength, and pick the best cell. The other half are held out, and compare
that cell with no steering and with random vectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from einops import rearrange

from lab.chats import Prompt, as_turns, ends_in_reply, with_system
from lab.errors import InputError
from lab.files.reading import LeftOut
from lab.files.usable import usable
from lab.hooks.chat.inputs import for_each_prompt
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Steer
from lab.hooks.model import Model
from lab.judges.judged_reply import REPLIES, JudgedReply
from lab.judges.sampling import Replies, ReplyRequest, ReplySampler
from lab.judges.verdicts import AnyJudge, Judge, as_judge, missing_note, require_readable
from lab.plugins import is_repeatable
from lab.progress import Progress
from lab.runs.folder import RunFolder
from lab.runs.manifest import content_hash
from lab.runs.tables import flat_rows
from lab.seeds import seeded_rng
from lab.stats.intervals import Score
from lab.stats.rates import clustered
from lab.stats.scores import bounded_mean, difference
from lab.steering.studies import STEER
from lab.steering.sweeps.grid import layers_to_sweep, lens_at_best_layer, make_grid, random_control, steering_edit
from lab.steering.sweeps.results import ConditionScores, HeldOutTest, SteerCell, SteerResult, best_cell
from lab.steering.sweeps.settings import MIN_PROMPTS, SteerSettings

# Within one call, rows with the same prompt compute the layers before their edits only once. So the limit is high
# enough for a whole sweep.
_MAX_ROWS_PER_CALL = 16_384
# The report shows the replies to this many questions.
_EXAMPLE_QUESTIONS = 3


class _PromptSplit(NamedTuple):
    picking: list[Prompt]
    """The prompts that pick the best cell."""
    held_out: list[Prompt]
    left_out: list[LeftOut]


def run_judged_sweep(
    model: Model,
    direction: Direction | None,
    prompts: Sequence[Prompt],
    judge: AnyJudge,
    coherence: Judge | None,
    out: str | Path | None,
    layers: Sequence[int] | None,
    settings: SteerSettings,
    progress: Progress,
) -> SteerResult:
    """Run `lab.steer` with a judge."""
    score_judge = as_judge(judge)
    direction = require_direction(direction, model)
    layers = layers_to_sweep(model, direction, layers)
    split = _split_prompts(model, prompts, settings)
    coherence_judge = as_judge(coherence) if coherence else None

    def compute(folder: RunFolder) -> SteerResult:
        sampler = ReplySampler(
            model,
            folder,
            settings.max_new_tokens,
            settings.temperature,
            settings.seed,
            progress,
            with_logprobs=coherence_judge is None,
        )
        coherence_test = coherence_judge or sampler.coherence_floor(split.picking)
        sweep = _JudgedSweep(sampler, direction, settings, score_judge, coherence_test)
        result = sweep.run(layers, split)
        folder.write_table(REPLIES, flat_rows(sweep.judged_replies))
        return result

    stored_settings = {
        **settings.model_dump(),
        "layers": layers,
        "judge": score_judge.name,
        "coherence": coherence_judge.name if coherence_judge else None,
    }
    return STEER.run(
        compute,
        out,
        model=model,
        settings=stored_settings,
        inputs={"prompts": [split.picking, split.held_out]},
        hashes={"direction's vectors": direction.content_hash()},
        left_out=split.left_out,
        reuse=is_repeatable(score_judge, coherence_judge),
    )


@dataclass
class _JudgedSweep:
    sampler: ReplySampler
    direction: Direction
    settings: SteerSettings
    judge: Judge
    coherence_test: Judge | float
    """A judge of coherence, or the lowest mean log-probability of a coherent reply."""
    judged_replies: list[JudgedReply] = field(default_factory=list)
    """Every reply so far, in the order in which it was requested."""

    def run(self, layers: Sequence[int], split: _PromptSplit) -> SteerResult:
        unsteered, cells = self._measure_grid(layers, split.picking)
        best = best_cell(cells, unsteered)
        if best is None:
            held_out = None
            # The grid begins with the unsteered replies.
            example_replies = self.judged_replies[: len(split.picking)]
        else:
            n_grid_replies = len(self.judged_replies)
            held_out = self._test_on_held_out(best, split.held_out)
            example_replies = self.judged_replies[n_grid_replies:]
        return SteerResult(
            best=best,
            held_out=held_out,
            unsteered=unsteered,
            cells=cells,
            lens=lens_at_best_layer(self.sampler.model, self.direction, best),
            examples=_pick_examples(example_replies),
            notes=missing_note(reply.unjudged for reply in self.judged_replies),
        )

    def _measure_grid(
        self, layers: Sequence[int], prompts: Sequence[Prompt]
    ) -> tuple[ConditionScores, list[SteerCell]]:
        """Score the unsteered model, and the steered model in every cell."""
        grid = make_grid(self.sampler.model, self.direction, layers, self.settings.strengths)
        requests = self._requests("unsteered", prompts)
        for point in grid:
            edit = steering_edit(self.direction, point, self.settings.positions)
            requests += self._requests(f"layer {point.layer}, strength {point.strength:g}", prompts, edit)
        replies = self._generate_and_judge("sweep", requests)
        require_readable(replies.verdicts, "any reply")
        unsteered, *steered = self._scores_by_condition(replies, len(prompts))
        cells = [point.with_scores(scores) for point, scores in zip(grid, steered, strict=True)]
        return unsteered, cells

    def _test_on_held_out(self, best: SteerCell, prompts: Sequence[Prompt]) -> HeldOutTest:
        edit = steering_edit(self.direction, best, self.settings.positions)
        requests = self._requests("held out, unsteered", prompts)
        requests += self._requests("held out, steered", prompts, edit)
        for index, request in enumerate(self._requests("held out, random vector", prompts)):
            random_edit = random_control(edit, self.settings.seed, draw=index)
            requests.append(request._replace(edits=[random_edit]))
        replies = self._generate_and_judge("held out", requests)
        unsteered, steered, random = self._scores_by_condition(replies, len(prompts))
        return HeldOutTest(
            steered=steered,
            unsteered=unsteered,
            random=random,
            effect=_score_difference(steered, unsteered),
            beyond_random=_score_difference(steered, random),
        )

    def _requests(self, condition: str, prompts: Sequence[Prompt], *edits: Steer) -> list[ReplyRequest]:
        return [ReplyRequest(condition, prompt, edits) for prompt in prompts for _ in range(self.settings.samples)]

    def _generate_and_judge(self, stage: str, requests: Sequence[ReplyRequest]) -> Replies:
        replies = self.sampler.run(stage, requests, _MAX_ROWS_PER_CALL)
        replies = replies.graded(self.judge, self.coherence_test)
        self.judged_replies += replies.as_judged_replies()
        return replies

    def _scores_by_condition(self, replies: Replies, n_prompts: int) -> list[ConditionScores]:
        """Average each condition's replies. The samples of one prompt count as one cluster in the intervals."""
        layout = "(condition prompt sample) -> condition prompt sample"
        sizes = {"prompt": n_prompts, "sample": self.settings.samples}
        scores = rearrange(replies.scores, layout, **sizes)
        coherent = rearrange(np.array(replies.coherent, float), layout, **sizes)  # A missing verdict becomes NaN.
        prompt_numbers = np.arange(n_prompts)[:, None]

        by_condition = []
        for condition_scores, condition_coherent in zip(scores, coherent, strict=True):
            score = bounded_mean(condition_scores, clusters=prompt_numbers)
            coherence = None if np.isnan(condition_coherent).all() else clustered(condition_coherent)
            by_condition.append(ConditionScores(score=score, coherence=coherence))
        return by_condition


def _score_difference(steered: ConditionScores, control: ConditionScores) -> Score | None:
    """Give steered - control. The interval treats the two means as independent, and does not pair them by prompt."""
    if steered.score is None or control.score is None:
        return None
    return difference(steered.score, control.score)


def _pick_examples(replies: Sequence[JudgedReply]) -> list[JudgedReply]:
    """Take the first few questions, and for each of them the first reply under each condition."""
    by_question: dict[str, dict[str, JudgedReply]] = {}
    for reply in replies:
        by_condition = by_question.setdefault(reply.question, {})
        by_condition.setdefault(reply.condition, reply)
    examples: list[JudgedReply] = []
    for by_condition in list(by_question.values())[:_EXAMPLE_QUESTIONS]:
        examples += by_condition.values()
    return examples


def _split_prompts(model: Model, prompts: Sequence[Prompt], settings: SteerSettings) -> _PromptSplit:
    """Shuffle the distinct prompts, take up to `max_prompts` that fit the model, and deal them into two halves."""

    def without_reply(prompt: Prompt) -> Prompt:
        turns = as_turns(prompt)
        if not turns:  # The prompt is given as tokens.
            return list(model.tokenize(prompt).ids)
        return turns[:-1] if ends_in_reply(turns) else turns

    def prepare(prompt: Prompt) -> Prompt:
        question = with_system(without_reply(prompt), settings.system)
        model.tokenize(question, new_tokens=settings.max_new_tokens)  # This refuses a prompt that is too long.
        return question

    # A repeated prompt counts once, or it could land in both halves.
    questions = for_each_prompt(prompts, without_reply)
    index_by_hash = {content_hash(question): index for index, question in enumerate(questions)}
    order = seeded_rng("halves", settings.seed).permutation(list(index_by_hash.values()))
    drawn = usable(prompts, prepare, "the prompts", order, settings.max_prompts)
    if len(drawn.values) < MIN_PROMPTS:
        raise InputError(
            f"a sweep needs {MIN_PROMPTS} different prompts or more: half pick the best cell, and half test it"
        )
    return _PromptSplit(picking=drawn.values[::2], held_out=drawn.values[1::2], left_out=drawn.left_out)
