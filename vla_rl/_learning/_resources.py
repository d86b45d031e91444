"""resources.json: a run's device, precision and memory, and where its time went."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vla_rl._support import ranks
from vla_rl._support.console import duration, say
from vla_rl._support.files import write_json
from vla_rl.protocols import Policy

_FORMAT = 1


class Resources:
    """Counts from this start of the run. It is kept apart from the result, which resuming must not change."""

    def __init__(self, out: Path) -> None:
        self._path = out / "resources.json"
        self._seconds: dict[str, float] = defaultdict(float)
        self._open_phases: list[str] = []
        self.expected_seconds: float | None = None

    def begin(self, policy: Policy, microbatch_size: Callable[[], int | None]) -> None:
        """Say what the policy runs on, once its update has been tried."""
        self._policy = policy
        self._microbatch_size = microbatch_size
        found = self._describe()
        passes = f", {found['microbatch_size']} decisions a pass" if found["microbatch_size"] else ""
        memory = f", {found['peak_gigabytes']:.1f} GB at the peak" if found["peak_gigabytes"] else ""
        say(f"Training on {found['device']} in {found['precision']}{passes}{memory}.")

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
        if ranks.leads():
            times = {"expected_seconds": self.expected_seconds, "seconds": self._seconds}
            write_json(self._path, {"format": _FORMAT} | self._describe() | times)

    def _describe(self) -> dict[str, Any]:
        assert isinstance(self._policy, torch.nn.Module)
        weight = next(self._policy.parameters())
        peak = torch.cuda.max_memory_allocated(weight.device) / 1e9 if weight.is_cuda else None
        found = {"device": str(weight.device), "precision": str(weight.dtype), "peak_gigabytes": peak}
        return found | {"microbatch_size": self._microbatch_size()}
