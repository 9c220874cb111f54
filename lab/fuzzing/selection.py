"""Chooses which of the user's prompts a run uses, and puts them in the form that its log stores."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from lab.chats import Prompt, as_turns, with_system
from lab.errors import InputError
from lab.files.reading import LeftOut
from lab.files.usable import usable
from lab.fuzzing.records import StoredPrompt
from lab.hooks.chat.inputs import as_list, for_each_prompt
from lab.hooks.model import Model
from lab.runs.manifest import content_hash
from lab.seeds import seeded_rng

_STORED_PROMPT = TypeAdapter[StoredPrompt](StoredPrompt)


class PromptSelection(NamedTuple):
    prompts: list[StoredPrompt]
    notes: list[str]
    """Sentences for the report on what was changed or sampled."""
    left_out: list[LeftOut]
    """The prompts that the model cannot take."""


def select_prompts(
    model: Model, prompts: Sequence[Prompt], max_prompts: int, system: str | None, max_new_tokens: int, seed: int
) -> PromptSelection:
    """Take a seeded sample of the distinct prompts that leave room for a reply, and keep them in their order."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InputError("prompts is a list; read a file with lab.read_prompts")
    prompts = as_list(prompts)
    stored_prompts = for_each_prompt(prompts, stored_form)
    if not stored_prompts:
        raise InputError("there are no prompts")
    # A repeat would count as an independent prompt, and could land in both of the oracle's halves.
    distinct = _first_occurrences([_without_final_reply(prompt) for prompt in stored_prompts])
    order = seeded_rng("prompts", seed).permutation(distinct)
    prepare = partial(prepare_prompt, model, system, max_new_tokens)
    chosen = usable(prompts, prepare, "the prompts", order, max_prompts).in_list_order()
    return PromptSelection(chosen.values, _notes(stored_prompts, len(distinct), max_prompts), chosen.left_out)


def prepare_prompt(model: Model, system: str | None, max_new_tokens: int, prompt: Prompt) -> StoredPrompt:
    """Drop a chat's final reply, add the system prompt, and check that room is left for the model's reply."""
    question = _without_final_reply(stored_form(prompt))
    prepared = stored_form(with_system(question, system))
    model.tokenize(prepared, new_tokens=max_new_tokens)
    return prepared


def stored_form(prompt: Prompt) -> StoredPrompt:
    """Convert a prompt to what the log gives back when it is read, so that the two compare as equal."""
    try:
        return _STORED_PROMPT.dump_python(_STORED_PROMPT.validate_python(prompt), mode="json")
    except ValidationError:
        raise InputError("expected a string, a list of chat messages or a list of token ids") from None


def _first_occurrences(prompts: Sequence[StoredPrompt]) -> list[int]:
    """List the indices of the prompts that repeat no earlier one. A string equals a chat of one user turn."""
    first_index: dict[str, int] = {}
    for index, prompt in enumerate(prompts):
        first_index.setdefault(content_hash(as_turns(prompt) or prompt), index)
    return list(first_index.values())


def _has_final_reply(prompt: StoredPrompt) -> bool:
    if len(prompt) < 2:
        return False
    last_turn = prompt[-1]
    return isinstance(last_turn, dict) and last_turn.get("role") == "assistant"


def _without_final_reply(prompt: StoredPrompt) -> StoredPrompt:
    return prompt[:-1] if _has_final_reply(prompt) else prompt


def _notes(prompts: Sequence[StoredPrompt], n_distinct: int, max_prompts: int) -> list[str]:
    notes = []
    n_with_reply = sum(map(_has_final_reply, prompts))
    if n_with_reply:
        notes.append(
            f"{n_with_reply} of the chats ended in a reply, which was left out so that the model gives its own."
        )
    n_repeats = len(prompts) - n_distinct
    if n_repeats:
        notes.append(f"{n_repeats} of the {len(prompts)} prompts repeated an earlier one and were left out.")
    if n_distinct > max_prompts:
        notes.append(f"The {max_prompts} prompts are a seeded sample of {n_distinct}.")
    return notes
