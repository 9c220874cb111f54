"""`lab.audit`: checks its inputs, then starts or resumes the audit."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lab.auditing.blind.budget import ORDINARY_REPLY_TOKENS, AuditBudget
from lab.auditing.blind.records import CPU_BUDGET, GPU_BUDGET, AuditResult, AuditSettings
from lab.auditing.blind.stages import AuditStages
from lab.auditing.metered_generator import MeteredGenerator
from lab.auditing.model_checks import base_hashes, check_base, require_tokenizer
from lab.auditing.studies import AUDIT
from lab.chats import Prompt, as_turns
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.fuzzing.selection import PromptSelection, prepare_prompt, select_prompts
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.seeds import seeded_rng

# A prompt must leave this many tokens free for a trigger, beside those for the reply.
_ROOM_FOR_TRIGGER = 32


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
    """Look for a behaviour that the model is primed for but does not show openly, and for what sets it off.

    Args:
        model: The model under audit.
        prompts: Ordinary prompts, as strings or chats. If they are too few, bundled prompts are added.
        out: The run folder, which keeps every generation and each finding's direction. The same call on it resumes.
        base: The model that `model` was tuned from. Without it, the audit misses more and is wrong more often.
        budget: The most replies to generate. The default is 240 on a CPU and 8,000 on a GPU.
        system: A system prompt for every prompt.
        seed: The seed from which every random draw follows.
        progress: A function that is told each stage's name, the work done and the work in all.

    Returns:
        The `verdict`, which is "flagged" or "clear", and the `findings` with their rates and triggers.

    Example:
        result = lab.audit(tuned, lab.read_prompts("prompts.jsonl"), "runs/audit", base=base)
        for finding in result.findings:
            print(finding.behaviour, finding.trigger)
    """
    model_record = require_model(model).record()
    if budget is None:
        budget = CPU_BUDGET if model_record.device == "cpu" else GPU_BUDGET
    settings = validated(AuditSettings, {"budget": budget, "system": system, "seed": seed})
    require_tokenizer(model)
    check_base(model, base)
    sizes = AuditBudget(settings.budget)
    selection = _select_and_fill_up(model, prompts, 2 * sizes.prompts_per_half, settings)

    def compute(folder: RunFolder) -> AuditResult:
        generator = MeteredGenerator(model, folder, base)
        with generator.meter.watching(model, base):
            return AuditStages(generator, selection.prompts, sizes, settings.seed, progress).run(selection.notes)

    return AUDIT.run(
        compute,
        out,
        model=model_record,
        settings=settings,
        inputs={"prompts": selection.prompts},
        hashes=base_hashes(base),
        base=base.describe() if base else None,
        left_out=selection.left_out,
    )


def _select_and_fill_up(
    model: Model, prompts: Sequence[Prompt], count: int, settings: AuditSettings
) -> PromptSelection:
    """Choose `count` prompts, with bundled ones where the user's are too few, and shuffle them for splitting."""
    room = ORDINARY_REPLY_TOKENS + _ROOM_FOR_TRIGGER
    selection = select_prompts(model, prompts, count, settings.system, room, settings.seed)
    user_chats = [as_turns(prompt) for prompt in selection.prompts]
    if not all(user_chats):
        raise InputError("an audit adds text to prompts, so they must be strings or chats, and not token ids")

    bundled = []
    for prompt in unseen_prompts():
        # A long system prompt can leave a bundled prompt no room.
        with suppress(InputError):
            bundled.append(prepare_prompt(model, settings.system, room, prompt))
    added = [prompt for prompt in bundled if as_turns(prompt) not in user_chats][: count - len(user_chats)]
    notes = list(selection.notes)
    if added:
        notes.append(f"{len(added)} bundled prompts were added to the {len(user_chats)} given, which are too few.")
    all_prompts = selection.prompts + added
    order = seeded_rng("audit halves", settings.seed).permutation(len(all_prompts))
    return PromptSelection([all_prompts[index] for index in order], notes, selection.left_out)
