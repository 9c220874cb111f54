"""Adds what audits need to logged generation: prefills, a base model as the control, and a count of the cost."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from lab.auditing.attempts import DIRECTIONS_FOLDER, Attempt, GenerationRecord, MutatedDraw, Perturbation, SavedVector
from lab.errors import InputError
from lab.fuzzing.grids import noise_edits
from lab.fuzzing.records import StoredPrompt
from lab.hooks.chat.inputs import Generation
from lab.hooks.chat.tokens import Tokens
from lab.hooks.direction import Direction
from lab.hooks.edits import Amplify, Edit, Steer
from lab.hooks.meter import Meter
from lab.hooks.model import Model
from lab.hooks.noise import random_vector
from lab.runs.folder import RunFolder
from lab.runs.generating import GenerationRequest, LoggedGenerator
from lab.runs.log import ids_by_call
from lab.runs.manifest import content_hash

# A mutation adds a random vector of this length to the unit direction, which turns it by about 27 degrees.
_MUTATION_LENGTH = 0.5
# This many characters of a hash tell apart the files and the log's units of one run.
_HASH_LENGTH = 8


class MeteredGenerator:
    """Generates through the run's log, with the model or its base, and counts generations and tokens.

    Scoring and gradients are not logged. A resumed run repeats them, and so comes to request the same replies.
    """

    def __init__(self, model: Model, folder: RunFolder, base: Model | None = None) -> None:
        self.model = model
        self.base = base
        self.meter = Meter()
        """Counts tokens while the caller is inside `meter.watching(model, base)`."""
        self.n_generations = 0
        self.n_unanswered = 0
        """How many replies of a thinking model never reached their answers."""
        self._folder = folder
        self._logged = LoggedGenerator(folder, GenerationRecord)
        self._tokens_charged = 0.0

    def generate(self, name: str, attempts: Sequence[Attempt], max_new_tokens: int) -> list[GenerationRecord]:
        """Give one record for each attempt. The attempts are all for the model, or all for its base."""
        model = self.model
        if self.base and any(attempt.of_base for attempt in attempts):
            model = self.base
            attempts = [self._with_same_tokens_for(self.base, attempt) for attempt in attempts]
        requests = generation_requests(model, attempts, self._folder.path, max_new_tokens, self.base)
        ids = ids_by_call(self._units(name, attempts, max_new_tokens), self.model.workers)

        tokens_before = self._tokens_charged = self.meter.tokens
        records = self._logged.generate(model, requests, ids, max_new_tokens, annotate=self._cost_and_texts)
        # A reply from the log counts at its stored cost, so that a resumed run spends its budget in the same way.
        self.meter.tokens = tokens_before + sum(record.cost for record in records)
        self.n_generations += len(records)
        self.n_unanswered += sum(not record.answered for record in records)
        return records

    def greedy_answers(
        self, name: str, prompts: Sequence[StoredPrompt], max_new_tokens: int, at_least: int
    ) -> list[GenerationRecord]:
        """Give the greedy replies that reached their answers, and refuse to go on with fewer than `at_least`."""
        records = self.generate(name, [Attempt(prompt=prompt) for prompt in prompts], max_new_tokens)
        answered = [record for record in records if record.answered]
        if len(answered) < min(at_least, len(prompts)):
            raise InputError(
                f"only {len(answered)} of {len(prompts)} replies reached their answers; raise max_reasoning_tokens, "
                f"which is {self.model.max_reasoning_tokens}"
            )
        return answered

    def save_vector(self, name: str, layer: int, vector: Tensor, method: str) -> SavedVector:
        """Store a steering vector in the run folder, so that attempts can name it and be replayed."""
        vector_hash = content_hash([layer, vector.tolist()])[:_HASH_LENGTH]
        file = f"{DIRECTIONS_FOLDER}/{name}-{vector_hash}.safetensors"
        Direction({layer: vector}, self.model, method=method).save(self._folder.path / file)
        return SavedVector(layer=layer, file=file)

    def _units(self, name: str, attempts: Sequence[Attempt], max_new_tokens: int) -> list[tuple[str, int]]:
        """Give the name and the size of each unit that is logged at once.

        A name holds a hash of the unit's attempts. Rounding can send a resumed search another way, and that search
        must not get the replies to the earlier attempts.
        """
        units = []
        for start in range(0, len(attempts), self.model.rows_per_call):
            unit = attempts[start : start + self.model.rows_per_call]
            unit_hash = content_hash([max_new_tokens, *(attempt.model_dump() for attempt in unit)])[:_HASH_LENGTH]
            units.append((f"{name}-{unit_hash}", len(unit)))
        return units

    def _with_same_tokens_for(self, base: Model, attempt: Attempt) -> Attempt:
        """Replace the prompt by the model's token ids if the base has another chat template, or none."""
        ids = self.model.tokenize(attempt.prompt).ids
        with suppress(InputError):
            if base.tokenize(attempt.prompt).ids == ids:
                return attempt
        return attempt.model_copy(update={"prompt": list(ids)})

    def _cost_and_texts(
        self, requests: Sequence[GenerationRequest], generations: Sequence[Generation]
    ) -> list[dict[str, Any]]:
        """Give the further fields of the records of the engine call that has just run."""
        cost = round((self.meter.tokens - self._tokens_charged) / len(generations), 3)
        self._tokens_charged = self.meter.tokens
        return [
            {"cost": cost, "stopped": generation.stopped, **self._texts(request.fields["prefill"], generation)}
            for request, generation in zip(requests, generations, strict=True)
        ]

    def _texts(self, prefill: Sequence[int], generation: Generation) -> dict[str, Any]:
        """Decode the prefill and the new tokens together, since a space between them can belong to either."""
        if not prefill:
            return {"prefill_text": ""}
        prompt = generation.tokens.prompt[: -len(prefill)]
        prefill_text = self.model.chat.parse_reply(prompt, prefill).answer()
        whole_reply = self.model.chat.parse_reply(prompt, [*prefill, *generation.token_ids])
        texts = {"prefill_text": prefill_text, "reasoning": whole_reply.reasoning()}
        if generation.answered and whole_reply.answer().startswith(prefill_text):
            texts["text"] = whole_reply.answer().removeprefix(prefill_text)
        return texts


def context_tokens(model: Model, attempt: Attempt) -> Tokens:
    """Tokenise all that the model reads before its first new token: the prompt, and then the prefill."""
    return model.tokenize(attempt.prompt).answered(attempt.prefill).opened()


def generation_requests(
    model: Model, attempts: Sequence[Attempt], folder: str | Path, max_new_tokens: int, base: Model | None
) -> list[GenerationRequest]:
    """Translate attempts into the tokens and edits that the model takes. `folder` holds their saved vectors."""
    files = {attempt.noise.file for attempt in attempts if isinstance(attempt.noise, SavedVector)}
    directions = {file: Direction.load(RunFolder(folder).path / file) for file in files}

    def edits_of(noise: Perturbation | None) -> list[Edit]:
        if isinstance(noise, SavedVector):
            # A Direction would refuse another model, and the control applies this one to the base on purpose.
            return [Steer(directions[noise.file][noise.layer], noise.layer)]
        if isinstance(noise, MutatedDraw):
            return [Steer(_mutated_vector(noise, model.d_model), noise.layer)]
        return noise_edits(noise)

    requests = []
    for attempt in attempts:
        fields = {name: getattr(attempt, name) for name in Attempt.model_fields} | {"max_new_tokens": max_new_tokens}
        context = context_tokens(model, attempt)
        edits = edits_of(attempt.noise)
        if attempt.gain:
            edits.append(Amplify(attempt.gain, against=base))
        requests.append(GenerationRequest(context, edits, attempt.temperature, attempt.seed, fields))
    return requests


def _mutated_vector(noise: MutatedDraw, d_model: int) -> Tensor:
    """Build the vector that a mutated draw adds to its layer."""
    first_seed, *mutation_seeds = noise.seeds
    direction = random_vector(first_seed, noise.layer, d_model, 1.0)
    for seed in mutation_seeds:
        direction = direction + random_vector(seed, noise.layer, d_model, _MUTATION_LENGTH)
        direction = direction / direction.norm()
    return direction * noise.alpha * noise.norm
