"""Progress bars and notices, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from vla_rl._support.ranks import leads

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
_LOG_SECONDS = 15


def say(message: str) -> None:
    if leads():
        console.print(message)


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
    bar = Progress(*columns, console=console, transient=True, disable=not (console.is_terminal and leads()))
    task = bar.add_task(label, total=total, completed=done, note="")
    logged = time.monotonic()

    def advance(note: str = "") -> None:
        nonlocal done, logged
        done += 1
        bar.update(task, completed=done, note=note)
        if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            say(f"{label}: {done}{f'/{total}' if total else ''} {note}")

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
