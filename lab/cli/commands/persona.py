"""`lab persona`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.files.prompts import read_training_chats
from lab.files.traits import read_trait
from lab.reports.console import say
from lab.steering.personas.settings import PersonaSettings

if TYPE_CHECKING:
    from lab.hooks.direction import Direction
    from lab.hooks.edits import Adapter
    from lab.hooks.model import Model

_TRAIT_HELP = "Extract a vector from this trait file."
_DRAFT_HELP = "Have --judge claude write the trait file from this description."
_DIRECTION_HELP = "Use this vector in place of --trait: a saved direction, its run folder or a .pt file."


def _use_option(*names: str, help: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Using the vector")


@dataclass(frozen=True)
class VectorUses:
    """The flags that say what to do with the vector."""

    export: Annotated[
        Path | None, _use_option(help="Save it as .pt or .safetensors, or save its --layer as .gguf.", metavar="FILE")
    ] = None
    data: Annotated[
        Path | None, _use_option(help="Measure how far these training chats lie along it.", metavar="FILE")
    ] = None
    cheap: Annotated[
        bool, _use_option("--cheap", help="Compare --data with the last prompt token, so that nothing is generated.")
    ] = False
    tuned: Annotated[
        str | None, _use_option(help="Measure how far this fine-tuned model, or adapter folder, moved along it.")
    ] = None
    general: Annotated[
        Path | None, _use_option(help="Measure --tuned on these prompts in place of the bundled ones.", metavar="FILE")
    ] = None


def persona(
    model: options.ModelName,
    out: options.Out,
    trait: Annotated[Path | None, Option(metavar="FILE", help=_TRAIT_HELP)] = None,
    draft: Annotated[str | None, Option(metavar="TEXT", help=_DRAFT_HELP)] = None,
    direction: Annotated[Path | None, Option(metavar="FILE", help=_DIRECTION_HELP)] = None,
    layer: options.Layer = None,
    column: options.Column = None,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    *,
    uses: VectorUses,
    settings: Annotated[dict[str, Any], FlagsOf(PersonaSettings)],
    loading: Loading,
) -> None:
    """Extract a trait's vector, and measure how far a data set or a fine-tune moves along it.

    By default the model judges itself with the trait's eval_prompt. When the command does several of the three,
    the data set's run goes into DIR/data and the fine-tune's into DIR/shift.
    """
    # Every flag and file is checked before the model loads, and both models load before any study runs.
    _check_flags_go_together(trait, draft, direction, uses)
    max_new_tokens = validated(PersonaSettings, settings).max_new_tokens
    if uses.export:
        _check_export(uses.export, layer)
    chats = read_training_chats(uses.data, column) if uses.data else None
    general_column = None if uses.data else column  # With both files, --column is about --data.
    prompts = lab.read_prompts(uses.general, general_column) if uses.general else unseen_prompts()
    default_judge = None if match else "local"
    judge_choice = judging.JudgeChoice(judge or default_judge, judge_batch, loading)
    if trait:
        if rubric is None:
            rubric = _rubric_of_trait(trait, draft, judge_choice)
        make_judge = judge_choice.prepare(match, rubric)
    vectors: Any = lab.Direction.load(direction) if direction else None

    loaded = loading.model(model)
    if layer is not None:
        loaded.layer_number(layer)  # This refuses a layer that the model lacks.
    tuned = _load_tuned(uses.tuned, loaded, loading) if uses.tuned else None
    has_several_runs = len([flag for flag in (trait, uses.data, uses.tuned) if flag]) > 1

    if trait:
        with progress_bars() as progress:
            arguments = {"coherence": judge_choice.coherence(), "progress": progress, **settings}
            vectors = lab.persona(loaded, trait, make_judge(loaded), out, **arguments).direction
        finish(out)
    else:
        vectors.check(loaded)
    if uses.export:
        _export(vectors, uses.export, layer)
    if chats:
        folder = out / "data" if has_several_runs else out
        with progress_bars() as progress:
            arguments = {"layer": layer, "cheap": uses.cheap, "max_new_tokens": max_new_tokens, "progress": progress}
            lab.projection_difference(loaded, vectors, chats, folder, **arguments)
        finish(folder)
    if tuned:
        folder = out / "shift" if has_several_runs else out
        with progress_bars() as progress:
            lab.finetuning_shift(loaded, tuned, vectors, prompts, folder, layer=layer, progress=progress)
        finish(folder)


def _check_flags_go_together(trait: Path | None, draft: str | None, direction: Path | None, uses: VectorUses) -> None:
    has_one_source = (trait is None) != (direction is None)
    has_work = trait or uses.export or uses.data or uses.tuned
    if not (has_one_source and has_work):
        raise InputError("give --trait FILE, or --direction FILE with --data, --tuned or --export")
    if (uses.cheap and not uses.data) or (uses.general and not uses.tuned) or (draft and not trait):
        raise InputError("--cheap goes with --data, --general with --tuned, and --draft with --trait")


def _check_export(file: Path, layer: int | None) -> None:
    if file.suffix.lower() not in (".pt", ".safetensors", ".gguf") or file.expanduser().is_dir():
        raise InputError(f"--export takes a file whose name ends in .pt or .safetensors or .gguf, not {file}")
    if file.suffix.lower() == ".gguf" and not layer:
        raise InputError("llama.cpp adds every vector in a .gguf file at once, so choose a --layer from 1 on")


def _export(vectors: "Direction", file: Path, layer: int | None) -> None:
    if file.suffix.lower() == ".gguf":
        vectors = vectors.only([vectors.layer(layer)])
    say(f"Saved: {vectors.save(file)}")


def _rubric_of_trait(trait: Path, draft: str | None, judge_choice: judging.JudgeChoice) -> str | None:
    """Give the trait's eval_prompt if the judge needs a rubric. With --draft, have the trait file written first."""
    if draft and not judge_choice.is_paid:
        raise InputError("--draft needs --judge claude")
    # A trait file that exists already is kept, so that the same command resumes.
    if draft and not trait.expanduser().exists():
        drafted = lab.draft_trait(draft, trait, judge_choice.claude(draft))
        say(f"Drafted: {drafted}", stderr=True)
    rubric = read_trait(trait).eval_prompt
    if not judge_choice.takes_rubric:
        return None
    if not rubric:
        raise InputError(f"{trait} has no eval_prompt; give --rubric or --match")
    return rubric


def _load_tuned(name: str, base: "Model", loading: Loading) -> "Model | Adapter":
    """Load what --tuned names, which is a whole model or an adapter for the base."""
    record = base.describe()
    is_adapter = (Path(name).expanduser() / "adapter_config.json").is_file()
    if not is_adapter:
        return loading.load(name, None, revision=None)
    if record.adapter:
        # The base has an adapter of its own, so this one is applied on top as an edit.
        return lab.Adapter(name)
    # An edit must be a plain LoRA, whereas a second model can take any adapter that PEFT loads.
    return loading.load(record.name, name, revision=record.revision)
