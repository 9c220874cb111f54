"""`lab patch`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.circuits.settings import PatchSettings, read_settings
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import InputError
from lab.files.pairs import PromptPair, read_pairs

if TYPE_CHECKING:
    from lab.hooks.model import Model

# In --spans, this name stands for the last token, and not for a column.
_LAST_TOKEN = "last"
_RECEIVER = re.compile(r"(?P<layer>-?\d{1,4})\.(?P<head>\d{1,4})\.(?P<site>query|key|value)")


def patch(
    model: options.ModelName,
    pairs: Annotated[
        Path, Option(metavar="FILE", help="Read the pairs from a table of clean, corrupt, correct and incorrect.")
    ],
    out: options.Out = Path("runs/patch"),
    spans: Annotated[
        str | None,
        Option(
            metavar="A,B,...",
            help="Patch the texts that these columns hold, in place of each position. "
            f"The name {_LAST_TOKEN} stands for the last token.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME",
            help="Measure this function of the logits and the pair numbers, in place of the answers.",
        ),
    ] = None,
    plain: Annotated[bool, Option("--plain", help="Give text prompts to a chat model without its template.")] = False,
    exact_answers: Annotated[bool, Option("--exact-answers", help="Never put a space before an answer.")] = False,
    seed: options.Seed = 0,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(PatchSettings)],
    loading: Loading,
) -> None:
    """Find the heads or tokens whose activations carry the difference between clean and corrupt prompts."""
    if settings.get("layers") == "all":
        del settings["layers"]
    settings["to"] = _parse_receivers(settings.get("to"))
    checked_settings = read_settings(**settings, seed=seed)
    span_names = options.words(spans) or []
    rows = read_pairs(pairs, [name for name in span_names if name != _LAST_TOKEN], with_answers=metric is None)
    user_metric = options.defined_in(metric) if metric else None

    loaded = loading.model(model)
    if loaded.tokenizer is None:
        raise InputError(f"{model} has no tokenizer, so it cannot read the pairs")
    clean = [_prompt(loaded, row.clean, plain) for row in rows]
    corrupt = [_prompt(loaded, row.corrupt, plain) for row in rows]
    chosen_metric = user_metric or _logit_difference(loaded, rows, plain, exact_answers)
    places = _span_places(span_names, rows)
    with progress_bars() as progress:
        lab.patch(
            loaded, clean, corrupt, chosen_metric, out=out, spans=places, progress=progress, **dict(checked_settings)
        )
    finish(out)


def _parse_receivers(text: str | None) -> Any:
    if text is None or text == "logits":
        return text
    receivers = []
    for word in options.words(text) or [""]:
        match = _RECEIVER.fullmatch(word)
        if match is None:
            raise InputError(f"--to takes logits, or receivers such as 9.6.query,8.6.value, not {text!r}")
        receivers.append((int(match["layer"]), int(match["head"]), match["site"]))
    return receivers


def _span_places(names: Sequence[str], rows: Sequence[PromptPair]) -> dict[str, Any] | None:
    places = {name: -1 if name == _LAST_TOKEN else [row.spans[name] for row in rows] for name in names}
    return places or None


def _prompt(model: "Model", prompt: Any, plain: bool) -> Any:
    """Give a text as token ids if it is to bypass the chat template."""
    return model.tokenizer.encode(prompt) if plain and isinstance(prompt, str) else prompt


def _logit_difference(model: "Model", rows: Sequence[PromptPair], plain: bool, exact_answers: bool) -> Any:
    is_plain_text = plain or not model.tokenizer.chat_template
    answers = [row.answers if exact_answers else _spaced_answers(row, is_plain_text) for row in rows]
    return lab.LogitDiff([correct for correct, _ in answers], [incorrect for _, incorrect in answers])


def _spaced_answers(row: PromptPair, is_plain_text: bool) -> tuple[str | int, ...]:
    """Put a space before answers that continue a text, because a table's cell cannot hold that space."""
    continued_text = ""
    if isinstance(row.clean, str):
        if is_plain_text:
            continued_text = row.clean
    elif row.clean[-1]["role"] == "assistant":
        continued_text = row.clean[-1]["content"]
    if not continued_text or continued_text[-1].isspace():
        return row.answers
    return tuple(
        f" {answer}" if isinstance(answer, str) and not answer[0].isspace() else answer for answer in row.answers
    )
