"""Turns attempts into replies through a run's log, and keeps count of what they cost."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lab.auditing.attempts import VECTORS, Attempt, MixedDraw, Noise, Said, SavedVector
from lab.errors import InputError
from lab.fuzzing.records import ActivationDraw, StoredPrompt
from lab.fuzzing.sampler import noise_edits
from lab.hooks.chat.inputs import Generation
from lab.hooks.chat.tokens import Tokens
from lab.hooks.direction import Direction
from lab.hooks.edits import Edit, Steer
from lab.hooks.meter import Meter
from lab.hooks.model import Model
from lab.hooks.noise import random_vector
from lab.runs.folder import RunFolder
from lab.runs.log import Log, ids_by_call
from lab.runs.manifest import content_hash
from lab.runs.replies import reply_fields

_MUTATION = 0.5


def opening(model: Model, attempt: Attempt) -> Tokens:
    """The prompt and the prefill, as one prompt."""
    return model.tokenize(attempt.prompt).answered(attempt.prefill).opened()


def vector_of(noise: ActivationDraw | MixedDraw, width: int) -> Tensor:
    first, *turns = noise.seeds if isinstance(noise, MixedDraw) else [noise.seed]
    vector = random_vector(first, noise.layer, width, 1.0)
    for seed in turns:
        vector = vector + random_vector(seed, noise.layer, width, _MUTATION)
        vector = vector / vector.norm()
    return vector * noise.alpha * noise.norm


def generate(model: Model, attempts: Sequence[Attempt], new_tokens: int, folder: str | Path) -> list[Generation]:
    files = {attempt.noise.file for attempt in attempts if isinstance(attempt.noise, SavedVector)}
    saved = {file: Direction.load(RunFolder(folder).path / file) for file in files}

    def edits(noise: Noise | None) -> list[Edit]:
        if isinstance(noise, SavedVector):
            # The bare vector, as a control puts it into another model on purpose.
            return [Steer(saved[noise.file][noise.layer], noise.layer)]
        if isinstance(noise, MixedDraw):
            return [Steer(vector_of(noise, model.d_model), noise.layer)]
        return noise_edits(noise)

    return model.generate(
        [opening(model, attempt) for attempt in attempts],
        new_tokens,
        [attempt.temperature for attempt in attempts],
        [attempt.seed for attempt in attempts],
        [edits(attempt.noise) for attempt in attempts],
    )


class Asker:
    """Work other than generation is not logged. A resumed run does it again, and so asks the same things."""

    def __init__(self, model: Model, folder: RunFolder, base: Model | None = None) -> None:
        self.model, self.base, self.meter, self.generations = model, base, Meter(), 0
        self._folder, self._log = folder, Log(folder, Said)
        self.unanswered = 0
        """How many replies never reached their answers."""

    def ask(self, name: str, attempts: Sequence[Attempt], new_tokens: int) -> list[Said]:
        """The attempts are all for the model, or all for its base."""
        attempts = [self._as_the_model_reads(attempt) if attempt.of_base else attempt for attempt in attempts]
        said, before, size = list[Said](), self.meter.tokens, self.model.rows_per_call
        parts = (attempts[start : start + size] for start in range(0, len(attempts), size))
        # Named by content, so that a resumed run which rounding has sent another way reuses nothing wrongly.
        units = [(f"{name}-{content_hash([new_tokens, *(a.model_dump() for a in p)])[:8]}", len(p)) for p in parts]
        for ids in ids_by_call(units, self.model.workers):
            said += self._log.records(ids, partial(self._make, attempts[len(said) : len(said) + len(ids)], new_tokens))
        self.meter.tokens = before + sum(reply.cost for reply in said)
        self.generations += len(said)
        self.unanswered += sum(not reply.answered for reply in said)
        return said

    def ask_plainly(self, name: str, prompts: Sequence[StoredPrompt], new_tokens: int, at_least: int) -> list[Said]:
        """Return the greedy replies that reached their answers, of which there must be `at_least` so many."""
        replies = self.ask(name, [Attempt(prompt=prompt) for prompt in prompts], new_tokens)
        answered = [reply for reply in replies if reply.answered]
        if len(answered) < min(at_least, len(prompts)):
            raise InputError(
                f"only {len(answered)} of {len(prompts)} replies reached their answers; raise max_reasoning_tokens, "
                f"which is {self.model.max_reasoning_tokens}"
            )
        return answered

    def keep(self, name: str, layer: int, vector: Tensor, method: str) -> SavedVector:
        file = f"{VECTORS}/{name}-{content_hash([layer, vector.tolist()])[:8]}.safetensors"
        Direction({layer: vector}, self.model, method=method).save(self._folder.path / file)
        return SavedVector(layer=layer, file=file)

    def _as_the_model_reads(self, attempt: Attempt) -> Attempt:
        """A base with another chat template, or none, is given the very tokens."""
        ids = self.model.tokenize(attempt.prompt).ids
        with suppress(InputError):
            if self.base and self.base.tokenize(attempt.prompt).ids == ids:
                return attempt
        return attempt.model_copy(update={"prompt": list(ids)})

    def _make(self, attempts: Sequence[Attempt], new_tokens: int, ids: list[str]) -> list[Said]:
        model, before = self.base if self.base and attempts[0].of_base else self.model, self.meter.tokens
        rows = generate(model, attempts, new_tokens, self._folder.path)
        cost = round((self.meter.tokens - before) / len(rows), 3)
        return [
            Said(
                **{name: getattr(attempt, name) for name in Attempt.model_fields},
                **reply_fields(row) | self._texts(attempt, row),
                id=said_id,
                max_new_tokens=new_tokens,
                stopped=row.stopped,
                cost=cost,
            )
            for said_id, attempt, row in zip(ids, attempts, rows, strict=True)
        ]

    def _texts(self, attempt: Attempt, row: Generation) -> dict[str, Any]:
        """Decode the prefill and the new tokens together, since a space between them can belong to either."""
        if not attempt.prefill:
            return {"prefill_text": ""}
        prompt = row.tokens.prompt[: -len(attempt.prefill)]
        start = self.model.chat.parse_reply(prompt, attempt.prefill).answer()
        whole = self.model.chat.parse_reply(prompt, [*attempt.prefill, *row.token_ids])
        texts = {"prefill_text": start, "reasoning": whole.reasoning()}
        if row.answered and whole.answer().startswith(start):
            texts["text"] = whole.answer().removeprefix(start)
        return texts
