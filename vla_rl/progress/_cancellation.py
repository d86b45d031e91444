"""Lets a worker thread learn that nobody waits for its result any more. Ctrl-C reaches only the main thread."""

import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def cancel_on(event: threading.Event) -> None:
    """Make `check_cancelled` raise in this thread, once `event` is set."""
    _cancelled.set(event)


def check_cancelled() -> None:
    """Raise `CancelledError` if this thread's work has been given up. Call it while waiting for something slow."""
    event = _cancelled.get()
    if event is not None and event.is_set():
        raise CancelledError
