"""Lets a worker thread learn that nobody waits for its result any more. Ctrl-C reaches only the main thread."""

import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

POLL_SECONDS = 0.05  # how soon a waiting thread notices that its work was given up
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def cancel_on(event: threading.Event) -> None:
    """Make `check_cancelled` raise in this thread, once `event` is set."""
    _cancelled.set(event)


def check_cancelled() -> None:
    """Raise `CancelledError` if this thread's work has been given up. Call it while waiting for something slow."""
    event = _cancelled.get()
    if event is not None and event.is_set():
        raise CancelledError


def await_results(futures: Sequence[Future[Result]]) -> list[Result]:
    """Return the futures' results. Raise as soon as one fails, or this thread's work is given up."""
    pending = set(futures)
    while pending:
        check_cancelled()
        done, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
    return [future.result() for future in futures]
