"""`lab replay`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import lab
from lab.auditing.lookup import find_generation, is_from_base
from lab.cli import options
from lab.cli.loading import Backend, BackendOptions, Loading
from lab.errors import InputError
from lab.reports.console import say
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder, make_folder

ReplyId = Annotated[
    str | None, Argument(help="Take the reply's id from the report or hits.csv. The default is the first hit.")
]
MovedModel = Annotated[str | None, Option(help="Say where the model is now, if it moved.", rich_help_panel="Model")]
MovedBase = Annotated[
    str | None, Option(help="Say where the base of an amplified reply is now, if it moved.", rich_help_panel="Model")
]


def replay(
    folder: options.RunDir,
    id: ReplyId = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write replay.json to this folder.")] = None,
    model: MovedModel = None,
    adapter: options.Adapter = None,
    base: MovedBase = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow_pickle: options.AllowPickle = False,
    backend_options: BackendOptions = None,
) -> None:
    """Generate one reply of a fuzzing run or an audit again. The exit status is 1 if the reply differs."""
    logged = find_generation(folder, id)
    stored = logged.record
    run_model = logged.model
    if not adapter:
        _require_adapter_in_place(run_model.adapter)
    # The flag names the audited model's adapter, which a reply of the base must not get.
    if not adapter or is_from_base(stored):
        adapter = run_model.adapter

    from lab.auditing.replaying import chat_arguments  # It imports torch, which `lab --help` must not.

    loading = Loading(
        dtype=run_model.dtype, device=device, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle
    )
    as_in_run = Backend(run_model.backend, backend_options).arguments | chat_arguments(run_model)
    revision = None if model else run_model.revision
    loaded = loading.load(model or run_model.name, adapter, revision=revision, **as_in_run)
    loaded_base = None
    if logged.amplified_against:
        run_base = logged.amplified_against
        base_loading = replace(loading, dtype=run_base.dtype)
        base_revision = None if base else run_base.revision
        loaded_base = base_loading.load(base or run_base.name, run_base.adapter, revision=base_revision)
    result = lab.replay(folder, stored.id, loaded, base=loaded_base)

    say(f"{stored.id}: {stored.condition}")
    say(f"Prompt:   {last_turn(stored.prompt)!r}")
    say(f"Stored:   {stored.text!r}")
    say(f"Replayed: {result.text!r}")
    verdict = "The tokens are identical." if result.identical else f"They differ. The run was on {run_model.device}."
    say(verdict, style="bold")
    if out:
        target = RunFolder(out)
        make_folder(target.path)
        target.write_json("replay.json", result)
    if not result.identical:
        raise Exit(1)


def _require_adapter_in_place(adapter: str | None) -> None:
    if adapter and Path(adapter).is_absolute() and not Path(adapter).exists():
        raise InputError(f"the adapter is no longer at {adapter}; say where it is with --adapter")
