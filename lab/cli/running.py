"""What surrounds every command's work: loading, progress bars, and the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

import lab
from lab.files.reading import describe_left_out, left_out_so_far
from lab.progress import Progress
from lab.reports.console import say
from lab.reports.terminal import show
from lab.runs.folder import RunFolder

if TYPE_CHECKING:
    from lab.fuzzing.planning import FuzzPlan


def announce(plan: "FuzzPlan", paid: bool) -> None:
    """Tell the user how long a fuzzing run will take, and what it will cost."""
    minutes = max(round(plan.seconds / 60), 1)
    time = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
    resumed = f", of which {plan.done} are done" if plan.done else ""
    say(f"Fuzzing takes up to {plan.generations} generations{resumed}. Expect about {time}.", stderr=True)
    if paid:
        say(f"Judging them takes up to {plan.generations - plan.done} paid requests. Ctrl-C stops now.", stderr=True)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Show one bar for each stage. Where no terminal can redraw it, as in a job's log, print a line at each tenth."""
    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    tasks: dict[str, bars.Task] = {}
    # An engine call can take longer than the half minute over which rich would estimate a speed.
    display = bars.Progress(*columns, console=console, speed_estimate_period=3600, disable=not console.is_terminal)

    def update(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            display.add_task(stage, total=total, completed=done)
            tasks[stage] = display.tasks[-1]
        task = tasks[stage]
        passed_a_tenth = 10 * done // total > 10 * task.completed // total
        display.update(task.id, completed=done)
        if passed_a_tenth and not console.is_terminal:
            left = f", about {task.time_remaining:.0f} s left" if task.time_remaining else ""
            say(f"{stage}: {done}/{total}{left}", stderr=True)

    try:
        with display:
            yield update
    except KeyboardInterrupt:
        say("Stopped. The same command resumes.", stderr=True)
        raise


def finish(folder: Path, out: Path | None = None) -> None:
    """Write a finished run's page, and print its summary."""
    run = RunFolder(folder)
    run.record_left_out([*left_out_so_far(), *run.manifest().left_out])
    page = lab.report(folder, out)
    show(folder)
    for sentence in describe_left_out(run.manifest().left_out):
        say(sentence)
    say(f"Report: {page}")
