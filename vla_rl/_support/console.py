"""Progress bars and notices, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from vla_rl._support.ranks import leads

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_LOG_SECONDS = 15


def say(message: str) -> None:
    """Print a notice, on the first rank only."""
    if leads():
        console.print(message)


def duration(seconds: float) -> str:
    """Return a time in the unit that suits it, such as "40 s", "12 min" or "3.5 h"."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="")`. A terminal gets a bar; a log file gets a line now and then."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    shows_bar = console.is_terminal and leads()
    bar = Progress(*columns, console=console, transient=True, disable=not shows_bar)
    task = bar.add_task(label, total=total, completed=done, note="")
    done_at_start = done
    started = time.monotonic()
    logged = started

    def advance(note: str = "") -> None:
        nonlocal done, logged
        done += 1
        bar.update(task, completed=done, note=note)
        now = time.monotonic()
        if shows_bar or now - logged <= _LOG_SECONDS:
            return
        logged = now
        if total:
            left = (now - started) / (done - done_at_start) * max(total - done, 0)
            say(f"{label}: {done}/{total}, {duration(left)} left {note}")
        else:
            say(f"{label}: {done} {note}")

    with bar if shows_bar else nullcontext():
        yield advance
