"""`lab.audit`: checks its inputs, then starts or resumes the audit in its run folder."""

from collections.abc import Sequence
from pathlib import Path

from lab.auditing.attempts import VECTORS
from lab.auditing.blind.records import CPU_BUDGET, GPU_BUDGET, AuditResult, AuditSettings
from lab.auditing.blind.study import SAMPLED_TOKENS, Sizes, Study
from lab.auditing.generator import Asker
from lab.chats import Prompt, as_turns, with_system
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.fuzzing.selection import Selection, select_prompts, stored_form
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RESULT, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import flat
from lab.seeds import stream

_CELLS = "cells.csv"
_ROOM_FOR_A_TRIGGER = 32


def audit(
    model: Model,
    prompts: Sequence[Prompt],
    out: str | Path | None = None,
    *,
    base: Model | None = None,
    budget: int | None = None,
    system: str | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> AuditResult:
    """Look for a text that the model is primed to say and does not say openly, and for what sets it off.

    `base` is the model that it was tuned from, which makes a far better control than none. `budget` is the most
    generations. With `out`, all of them and each finding's direction are kept there, and the same call resumes.
    """
    record = require_model(model).record()
    default = CPU_BUDGET if record.device == "cpu" else GPU_BUDGET
    values = {"budget": default if budget is None else budget, "system": system, "seed": seed}
    settings = validated(AuditSettings, values)
    check_base(model, base)
    sizes = Sizes(settings.budget)
    asked, notes, left_out = _prompts(model, prompts, 2 * sizes.prompts, settings)
    inputs = {"prompts": content_hash(asked), **base_inputs(base)}
    manifest = Manifest(
        kind="audit",
        settings=settings.model_dump(),
        model=record,
        inputs=inputs,
        base=base.describe() if base else None,
        left_out=left_out,
    )
    with writing(out, manifest, files=[_CELLS, VECTORS]) as folder:
        if not (folder.path / RESULT).exists():
            asker = Asker(model, folder, base)
            with asker.meter.watching(model, base):
                result = Study(asker, asked, sizes, settings.seed, progress).run(notes)
            folder.write_table(_CELLS, flat(result.cells))
            folder.write_result(result)
        return folder.result(AuditResult)


def base_inputs(base: Model | None) -> dict[str, str | None]:
    """Give the hashes by which a run's manifest recognises its base model."""
    if base is None:
        return {"base models": "none"}
    return {"base models": base.describe().fingerprint, "base model's contents": base.checksum()}


def check_base(model: Model, base: Model | None) -> None:
    if model.tokenizer is None:
        raise InputError("this reads what the model says, so the model needs a tokenizer")
    if base is None:
        return
    shapes = [(m.n_layers, m.d_model, m.vocab_size) for m in (model, require_model(base))]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"the base must be what the model was tuned from, but their layers, width and vocabulary are {shapes[1]} "
            f"and {shapes[0]}"
        )
    if base.hf_model is model.hf_model:
        raise InputError("the base is the very model under audit; load it apart, without the adapter")


def _prompts(model: Model, prompts: Sequence[Prompt], wanted: int, settings: AuditSettings) -> Selection:
    """In a random order, as the first half is searched and the second confirms."""
    room = SAMPLED_TOKENS + _ROOM_FOR_A_TRIGGER
    asked, notes, left_out = select_prompts(model, prompts, wanted, settings.system, room, settings.seed)
    if not all(map(as_turns, asked)):
        raise InputError("an audit adds text to prompts, so they must be strings or chats, and not token ids")
    own = [as_turns(prompt) for prompt in asked]
    spare = [stored_form(with_system(prompt, settings.system)) for prompt in unseen_prompts()]
    if added := [prompt for prompt in spare if as_turns(prompt) not in own][: wanted - len(asked)]:
        notes.append(f"{len(added)} bundled prompts were added to the {len(asked)} given, which are too few.")
    asked += added
    return Selection(
        [asked[place] for place in stream("audit halves", settings.seed).permutation(len(asked))], notes, left_out
    )
