"""resources.json: a run's device, precision and memory, and where its time went."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vla_rl._nn.devices import describe_placement, placement_in_words
from vla_rl._support import ranks
from vla_rl._support.console import duration, say
from vla_rl._support.files import write_json

_FORMAT = 1


class Resources:
    """Counts from this start of the run. It is kept apart from the result, which resuming must not change."""

    def __init__(self, out: Path) -> None:
        self._path = out / "resources.json"
        self._seconds: dict[str, float] = defaultdict(float)
        self._open_phases: list[str] = []
        self.expected_seconds: float | None = None

    def begin(self, model: object, microbatch_size: Callable[[], int | None], rows: str = "decisions") -> None:
        """Say what `model` runs on, once its update has been tried. `rows` is what a pass counts."""
        self._model = model
        self._microbatch_size = microbatch_size
        placement = self._placement()
        line = f"Training on {placement_in_words(placement)}"
        if microbatch_size():
            line += f"; {microbatch_size()} {rows} a pass"
        if placement["peak_gigabytes"]:
            line += f"; {placement['peak_gigabytes']:.1f} GB at the peak"
        say(f"{line}.")

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Count the block's time as `phase`, less that of the phases within it."""
        started = time.monotonic()
        self._open_phases.append(phase)
        try:
            yield
        finally:
            self._open_phases.pop()
            self.add(phase, time.monotonic() - started)

    def add(self, phase: str, seconds: float) -> None:
        """Count `seconds` as `phase`, and not as the phase that is under way."""
        self._seconds[phase] += seconds
        if self._open_phases:
            self._seconds[self._open_phases[-1]] -= seconds

    def summary(self) -> str:
        """Return one line on where the time went."""
        longest_first = sorted(self._seconds, key=self._seconds.__getitem__, reverse=True)
        return "Time: " + ", ".join(f"{phase} {duration(self._seconds[phase])}" for phase in longest_first) + "."

    def write(self) -> None:
        """Write the file anew."""
        if not ranks.leads():
            return
        record = {
            "format": _FORMAT,
            **self._placement(),
            "ranks": ranks.size(),
            "microbatch_size": self._microbatch_size(),
            "expected_seconds": self.expected_seconds,
            "seconds": self._seconds,
        }
        write_json(self._path, record)

    def _placement(self) -> dict[str, Any]:
        placement = describe_placement(self._model)
        assert placement is not None  # a model that is trained has weights
        return placement
