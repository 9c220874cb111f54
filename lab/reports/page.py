"""`report.html`: one self-contained page for a finished run."""

from pathlib import Path

from lab.errors import InputError
from lab.reports.building import build_report
from lab.reports.html import render
from lab.reports.markdown import as_markdown
from lab.runs.folder import REPORT, RunFolder, make_folder


def report(folder: str | Path, out: str | Path | None = None) -> Path:
    """Draw a finished run as a page, without a model. A diff also gets its Markdown report.

    Args:
        folder: The run folder.
        out: Another folder for `report.html`. The default is the run folder.

    Returns:
        The path of the page.

    Example:
        webbrowser.open(lab.report("runs/fuzz").resolve().as_uri())
    """
    run = RunFolder(folder)
    target = RunFolder(folder if out is None else out)
    manifest = run.manifest()
    if (target.path / REPORT).is_file() and not target.path.samefile(run.path) and not _is_spare_copy(target):
        raise InputError(f"{out} holds another {REPORT}, which would be overwritten")
    content = build_report(run)
    page = render("page.html", report=content, run=manifest)
    make_folder(target.path)
    if content.markdown_file:
        target.write(Path(content.markdown_file).name, as_markdown(content))
    return target.write(REPORT, page)


def _is_spare_copy(folder: RunFolder) -> bool:
    """Say whether the folder's page is one that we drew from a run elsewhere, and can draw again."""
    return not folder.is_finished and b'content="whitebox-lab"' in (folder.path / REPORT).read_bytes()
