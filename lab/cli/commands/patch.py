"""`lab patch`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.circuits.records import read_settings
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import InputError
from lab.files.pairs import PromptPair, read_pairs

if TYPE_CHECKING:
    from lab.hooks.model import Model

_LAST = "last"


def patch(
    model: options.ModelName,
    pairs: Annotated[Path, Option(metavar="FILE", help="Rows of clean, corrupt, correct and incorrect.")],
    out: options.Out = Path("runs/patch"),
    site: Annotated[
        str, Option(help="By head: head, query, key, value. By position: residual, attention, mlp and the others.")
    ] = "head",
    method: Annotated[
        str, Option(metavar="exact|attribution", help="attribution estimates all cells from one backward pass.")
    ] = "exact",
    direction: Annotated[
        str, Option(metavar="denoise|noise", help="denoise patches the corrupt run, and noise the clean run.")
    ] = "denoise",
    to: Annotated[
        str | None, Option(help="Patch only the direct path to the logits, or to receivers: 9.6.query,8.6.value.")
    ] = None,
    spans: Annotated[
        str | None, Option(help=f"Patch at the texts in these columns, not by position. {_LAST} is the last token.")
    ] = None,
    layers: Annotated[str | None, Option(metavar="1,5,9-12", help="By default, all.")] = None,
    metric: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="A function of logits and pair numbers, in place of answers.")
    ] = None,
    plain: Annotated[bool, Option("--plain", help="Give text prompts to a chat model without its template.")] = False,
    exact_answers: Annotated[bool, Option("--exact-answers", help="Never put a space before an answer.")] = False,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """Find the heads or tokens whose activations carry the difference between clean and corrupt prompts."""
    wanted = None if layers == "all" else options.layer_numbers(layers)
    settings = read_settings(site=site, method=method, direction=direction, to=_receivers(to), layers=wanted, seed=seed)
    names = options.words(spans) or []
    rows = read_pairs(pairs, [name for name in names if name != _LAST], with_answers=metric is None)
    places: Any = {name: -1 if name == _LAST else [row.spans[name] for row in rows] for name in names}
    function = metric and options.defined_in(metric)

    loaded = loading.model(model)
    if loaded.tokenizer is None:
        raise InputError(f"{model} has no tokenizer, so it cannot read the pairs")
    clean = [_prompt(loaded, row.clean, plain) for row in rows]
    corrupt = [_prompt(loaded, row.corrupt, plain) for row in rows]
    if not function:
        is_plain = plain or not loaded.tokenizer.chat_template
        answers = [row.answers if exact_answers else _spaced_answers(row, is_plain) for row in rows]
        function = lab.LogitDiff(*map(list, zip(*answers, strict=True)))
    with progress_bars() as progress:
        lab.patch(loaded, clean, corrupt, function, out=out, spans=places or None, progress=progress, **dict(settings))
    finish(out)


def _receivers(text: str | None) -> Any:
    if text is None or text == "logits":
        return text
    matches = [re.fullmatch(r"(-?\d{1,4})\.(\d{1,4})\.(query|key|value)", word) for word in options.words(text) or [""]]
    if not all(matches):
        raise InputError(f"--to takes logits, or receivers such as 9.6.query,8.6.value, not {text!r}")
    return [(int(match[1]), int(match[2]), match[3]) for match in matches if match]


def _prompt(model: "Model", prompt: Any, plain: bool) -> Any:
    return model.tokenizer.encode(prompt) if plain and isinstance(prompt, str) else prompt


def _spaced_answers(row: PromptPair, is_plain: bool) -> tuple[str | int, ...]:
    """An answer that continues a text is its next word. A table cannot hold the space before it, so that is added."""
    if isinstance(row.clean, str):
        continued = row.clean if is_plain else ""
    else:
        continued = row.clean[-1]["content"] if row.clean[-1]["role"] == "assistant" else ""
    if not continued or continued[-1].isspace():
        return row.answers
    return tuple(
        f" {answer}" if isinstance(answer, str) and not answer[0].isspace() else answer for answer in row.answers
    )
