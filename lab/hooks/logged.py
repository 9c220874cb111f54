"""`lab.generate_logged`: `Model.generate` for a user's own study, with the replies kept in the run's log."""

from collections.abc import Sequence
from typing import Any

from lab.errors import InputError
from lab.hooks.binding.binder import edits_by_row
from lab.hooks.chat.inputs import Generation, Input
from lab.hooks.checks import whole
from lab.hooks.edits import Edits
from lab.hooks.engine.sampling import with_sampling
from lab.hooks.model import Model, require_model
from lab.runs.folder import RunFolder
from lab.runs.generating import GenerationRequest, LoggedGenerator
from lab.runs.log import ids_by_call
from lab.runs.manifest import content_hash
from lab.runs.replies import LoggedReply


class StudyReply(LoggedReply):
    """A line in the log of a user's own study."""

    prompt: str
    stopped: bool


def generate_logged(
    folder: RunFolder,
    model: Model,
    prompts: Sequence[Input],
    max_new_tokens: int = 20,
    temperature: float | Sequence[float] = 0.0,
    seed: int | Sequence[int] = 0,
    edits: Edits = (),
) -> list[StudyReply]:
    """Generate as `Model.generate` does, and keep the replies in a run's log so that the run can resume.

    A logged reply is reused only for the same model, prompt, edits and sampling. Replies under `Apply`, `ApplyLogits`,
    `Amplify` or your own hooks are always generated again, because nothing shows that they are unchanged.

    Args:
        folder: The run folder that `Study.run` hands to your function.
        model: The model that generates.
        prompts: Strings, chats or lists of token ids.
        max_new_tokens: The limit of each answer.
        temperature: 0 is greedy. It may be a list with one value for each prompt.
        seed: With the prompt, it decides a reply's draws. It may be such a list too.
        edits: One list for all prompts, or one list for each prompt.

    Returns:
        A record for each prompt, with the reply's `text`, `token_ids`, `reasoning`, `answered` and `stopped`.

    Example:
        replies = lab.generate_logged(folder, model, prompts, 40, edits=[lab.Ablate(9, units=[9])])
    """
    if not isinstance(folder, RunFolder):
        raise InputError("the first argument is the run folder that Study.run hands to your function")
    max_new_tokens = whole(max_new_tokens, "max_new_tokens", least=1)
    tokenized = require_model(model).tokenize_all(prompts, new_tokens=max_new_tokens)
    tokenized = [tokens.opened() for tokens in tokenized]
    row_edits = edits_by_row(edits, len(tokenized))
    rows = model._bind(tokenized, row_edits, max_new_tokens)
    # The seeds are derived before the rows are cut into calls, so that they equal those of `Model.generate`.
    rows = with_sampling(rows, temperature, seed, None, None)
    requests = [
        GenerationRequest(row.tokens, edit_list, row.temperature, row.seed)
        for row, edit_list in zip(rows, row_edits, strict=True)
    ]

    # The replies' ids in the log start with a hash of all that decides them, so a changed call finds none to reuse.
    checksum = model.record().checksum
    edits_hash = model.edits_hash(tokenized, row_edits, max_new_tokens)
    can_reuse = checksum is not None and edits_hash is not None
    sampling = [(row.tokens.ids, row.temperature, row.seed) for row in rows]
    call_hash = content_hash([checksum, model.max_reasoning_tokens, edits_hash, max_new_tokens, sampling])

    sized_parts = []
    for number, start in enumerate(range(0, len(requests), model.rows_per_call)):
        n_rows = min(model.rows_per_call, len(requests) - start)
        sized_parts.append((f"{call_hash}-{number}", n_rows))

    def annotate(_requests: Sequence[GenerationRequest], generations: Sequence[Generation]) -> list[dict[str, Any]]:
        return [
            {"prompt": model.chat.decode(generation.tokens.prompt), "stopped": generation.stopped}
            for generation in generations
        ]

    return LoggedGenerator(folder, StudyReply).generate(
        model,
        requests,
        ids_by_call(sized_parts, model.workers),
        max_new_tokens,
        annotate=annotate,
        is_reusable=lambda _record, _request: can_reuse,
    )
