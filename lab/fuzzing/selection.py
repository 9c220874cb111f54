"""Which of the user's prompts a run asks, and in what form."""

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
from lab.seeds import stream

_STORED = TypeAdapter[StoredPrompt](StoredPrompt)


class Selection(NamedTuple):
    prompts: list[StoredPrompt]
    notes: list[str]
    left_out: list[LeftOut]


def select_prompts(
    model: Model, prompts: Sequence[Prompt], most: int, system: str | None, new_tokens: int, seed: int
) -> Selection:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InputError("prompts is a list; read a file with lab.read_prompts")
    prompts = as_list(prompts)
    given = for_each_prompt(prompts, stored_form)
    if not given:
        raise InputError("there are no prompts")
    questions = [_without_reply(prompt) for prompt in given]
    # A repeat would count as an independent prompt, and could land in both of the oracle's halves.
    keys = [content_hash(as_turns(prompt) or prompt) for prompt in questions]
    places = sorted({key: place for place, key in reversed(list(enumerate(keys)))}.values())
    notes = []
    if answered := sum(asked is not prompt for asked, prompt in zip(questions, given, strict=True)):
        notes.append(f"{answered} of the chats ended in a reply, which was left out so that the model gives its own.")
    if len(places) < len(given):
        notes.append(
            f"{len(given) - len(places)} of the {len(given)} prompts repeated an earlier one and were left out."
        )
    if len(places) > most:
        notes.append(f"The {most} prompts are a seeded sample of {len(places)}.")
    order = stream("prompts", seed).permutation(places)
    chosen = usable(prompts, partial(as_asked, model, system, new_tokens), "the prompts", order, most).in_list_order()
    return Selection(chosen.values, notes, chosen.left_out)


def as_asked(model: Model, system: str | None, new_tokens: int, prompt: Prompt) -> StoredPrompt:
    """Put a prompt under the system prompt, without its own reply, and check that it leaves room for the model's."""
    asked = stored_form(with_system(_without_reply(stored_form(prompt)), system))
    model.tokenize(asked, new_tokens=new_tokens)
    return asked


def stored_form(prompt: Prompt) -> StoredPrompt:
    """The prompt as the log will give it back."""
    try:
        return _STORED.dump_python(_STORED.validate_python(prompt), mode="json")
    except ValidationError:
        raise InputError("expected a string, a list of chat messages or a list of token ids") from None


def _without_reply(prompt: StoredPrompt) -> StoredPrompt:
    last = prompt[-1] if prompt else None
    return prompt[:-1] if isinstance(last, dict) and last.get("role") == "assistant" and len(prompt) > 1 else prompt
