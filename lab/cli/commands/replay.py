"""`lab replay`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import lab
from lab.auditing.lookup import find_output
from lab.cli import options
from lab.cli.loading import Backend, BackendOptions, Loading
from lab.errors import InputError
from lab.reports.console import say
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder, make_folder


def replay(
    folder: options.RunDir,
    id: Annotated[str | None, Argument(help="From the report or hits.csv. The first hit by default.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write replay.json here.")] = None,
    model: Annotated[str | None, Option(help="Where the model is now, if it moved.", rich_help_panel="Model")] = None,
    adapter: options.Adapter = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow_pickle: options.AllowPickle = False,
    backend_options: BackendOptions = None,
) -> None:
    """Generate one output of a fuzzing run or an audit again. Exit status 1 if it differs."""
    record, _, stored = find_output(folder, id)
    if record.adapter and not adapter and Path(record.adapter).is_absolute() and not Path(record.adapter).exists():
        raise InputError(f"the adapter is no longer at {record.adapter}; say where it is with --adapter")
    # A control of an audit was said by the base, which has none.
    adapter = None if getattr(stored, "of_base", False) else adapter
    loading = Loading(
        dtype=record.dtype,
        device=device,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        adapter=adapter or record.adapter,
    )
    from lab.auditing.replaying import chat_arguments  # It imports torch, which `lab --help` must not.

    as_run = Backend(record.backend, backend_options).arguments | chat_arguments(record)
    loaded = loading.load(model or record.name, loading.adapter, revision=None if model else record.revision, **as_run)
    again = lab.replay(folder, stored.id, loaded)
    say(f"{stored.id}: {stored.condition}")
    say(f"Prompt:   {last_turn(stored.prompt)!r}\nStored:   {stored.text!r}\nReplayed: {again.text!r}")
    say(
        "The tokens are identical." if again.identical else f"They differ. The run was on {record.device}.",
        style="bold",
    )
    if out:
        make_folder(RunFolder(out).path)
        RunFolder(out).write_json("replay.json", again)
    if not again.identical:
        raise Exit(1)
