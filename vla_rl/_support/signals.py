"""How a command is stopped from outside."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """Within the block, SIGTERM raises `KeyboardInterrupt`. Slurm, Docker and torchrun stop a job with it."""
    if threading.current_thread() is not threading.main_thread():  # no other may set a handler
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


@contextmanager
def stop_deferred() -> Iterator[threading.Event]:
    """Within the block, Ctrl-C and SIGTERM only set the event, and raise at its end. A second Ctrl-C raises at once."""
    asked = threading.Event()

    def note(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:  # SIGTERM often comes twice: from Slurm, and from torchrun
            raise KeyboardInterrupt
        asked.set()

    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    deferred = [number for number in stops if signal.getsignal(number) is signal.default_int_handler]
    try:
        for number in deferred:
            signal.signal(number, note)
        yield asked
    finally:
        for number in deferred:
            signal.signal(number, signal.default_int_handler)
    if asked.is_set():
        raise KeyboardInterrupt
