"""`lab persona`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.files.prompts import read_training_chats
from lab.files.traits import read_trait
from lab.reports.console import say
from lab.steering.settings import PersonaSettings

if TYPE_CHECKING:
    from lab.hooks.model import Model

_USE = "Using the vector"


def persona(
    model: options.ModelName,
    out: options.Out,
    trait: Annotated[Path | None, Option(metavar="FILE", help="A trait file, to extract a vector from.")] = None,
    draft: Annotated[
        str | None, Option(metavar="TEXT", help="Have --judge claude write the trait file from this description.")
    ] = None,
    direction: Annotated[
        Path | None,
        Option(metavar="FILE", help="In place of --trait: a saved direction, its run folder or a .pt file."),
    ] = None,
    export: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save it as .pt or .safetensors, or its --layer as .gguf.", rich_help_panel=_USE),
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="Training chats, for their projection difference.", rich_help_panel=_USE),
    ] = None,
    cheap: Annotated[
        bool, Option("--cheap", help="Compare --data with the last prompt token.", rich_help_panel=_USE)
    ] = False,
    tuned: Annotated[
        str | None, Option(help="A fine-tuned model, or an adapter's folder, for its shift.", rich_help_panel=_USE)
    ] = None,
    general: Annotated[
        Path | None,
        Option(metavar="FILE", help="Prompts for the shift, in place of the bundled.", rich_help_panel=_USE),
    ] = None,
    layer: options.Layer = None,
    column: options.Column = None,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    seed: options.Seed = 0,
    samples: Annotated[int | None, setting(PersonaSettings, "samples")] = None,
    temperature: Annotated[float | None, setting(PersonaSettings, "temperature")] = None,
    max_new_tokens: Annotated[int | None, setting(PersonaSettings, "max_new_tokens")] = None,
    least_pairs: Annotated[int | None, setting(PersonaSettings, "least_pairs")] = None,
    *,
    loading: Loading,
) -> None:
    """Extract a trait's vector, and measure how far a data set or a fine-tune moves along it.

    By default the model judges itself with the trait's eval_prompt. When the command does several of the three,
    the data set's run goes into DIR/data and the fine-tune's into DIR/shift.
    """
    if (trait is None) == (direction is None) or not (trait or export or data or tuned):
        raise InputError("give --trait FILE, or --direction FILE with --data, --tuned or --export")
    if (cheap and not data) or (general and not tuned) or (draft and not trait):
        raise InputError("--cheap goes with --data, --general with --tuned, and --draft with --trait")
    settings: dict[str, Any] = {
        "samples": samples,
        "temperature": temperature,
        "max_new_tokens": max_new_tokens,
        "least_pairs": least_pairs,
        "seed": seed,
    }
    new_tokens = validated(PersonaSettings, settings).max_new_tokens
    if export and (export.suffix.lower() not in (".pt", ".safetensors", ".gguf") or export.expanduser().is_dir()):
        raise InputError(f"--export takes a file whose name ends in .pt or .safetensors or .gguf, not {export}")
    is_control_vector = export is not None and export.suffix.lower() == ".gguf"
    if is_control_vector and not layer:
        raise InputError("llama.cpp adds every vector in a .gguf file at once, so choose a --layer from 1 on")
    chats = read_training_chats(data, column) if data else None
    prompts = lab.read_prompts(general, None if data else column) if general else unseen_prompts()
    choice = judging.Choice(judge or (None if match else "local"), judge_batch, loading)
    if trait:
        judge_of = choice.prepare(match, _rubric(trait, draft, choice) if rubric is None else rubric)
    vectors: Any = direction and lab.Direction.load(direction)
    loaded = loading.model(model)
    if layer is not None:
        loaded.layer_number(layer)
    other = tuned and _tuned(tuned, loaded, loading)
    several = sum(map(bool, (trait, data, tuned))) > 1
    if trait:
        with progress_bars() as progress:
            settings |= {"coherence": choice.coherence(), "progress": progress}
            vectors = lab.persona(loaded, trait, judge_of(loaded), out, **settings).direction
        finish(out)
    else:
        vectors.check(loaded)
    if export:
        exported = vectors.only([layer]) if is_control_vector else vectors
        say(f"Saved: {exported.save(export)}")
    if chats:
        folder = out / "data" if several else out
        with progress_bars() as progress:
            lab.projection_difference(
                loaded, vectors, chats, folder, layer=layer, cheap=cheap, max_new_tokens=new_tokens, progress=progress
            )
        finish(folder)
    if other:
        folder = out / "shift" if several else out
        with progress_bars() as progress:
            lab.finetuning_shift(loaded, other, vectors, prompts, folder, layer=layer, progress=progress)
        finish(folder)


def _rubric(trait: Path, draft: str | None, choice: judging.Choice) -> str | None:
    """A trait file that is there already is kept, so that the same command resumes."""
    if draft and not choice.is_paid:
        raise InputError("--draft needs --judge claude")
    if draft and not trait.expanduser().exists():
        say(f"Drafted: {lab.draft_trait(draft, trait, choice.claude(draft))}", stderr=True)
    rubric = read_trait(trait).eval_prompt
    if choice.takes_rubric and not rubric:
        raise InputError(f"{trait} has no eval_prompt; give --rubric or --match")
    return rubric if choice.takes_rubric else None


def _tuned(name: str, base: "Model", loading: Loading) -> Any:
    """An adapter is loaded as PEFT loads it, since a row's own adapter must be a plain LoRA."""
    record = base.describe()
    is_adapter = (Path(name).expanduser() / "adapter_config.json").is_file()
    if is_adapter and record.adapter:
        return lab.Adapter(name)
    source, adapter, revision = (record.name, name, record.revision) if is_adapter else (name, None, None)
    return loading.load(source, adapter, revision=revision)
