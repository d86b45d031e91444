"""Which checks there are, and what one returns. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vla_rl._support.errors import unknown

LEROBOT_MODELS = ("smolvla", "pi0", "pi05")
MODELS = ("mini", "oft", "openvla_chunk", "openvla", "vlm", *LEROBOT_MODELS)
# A model's checks share one policy, so those that need it untrained come first.
MODEL_CHECKS = ("agrees_with_cpu", "ratios_start_at_1", "updates", "save_and_load", "speed", "out_of_memory")
CHECKS = (
    "device",
    *(f"{model}.{check}" for model in MODELS for check in MODEL_CHECKS),
    "ranks",
    "warp",
)


@dataclass(frozen=True)
class Outcome:
    """What a check found. `passed` is None if it could not run, and `detail` then gives the reason."""

    passed: bool | None
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


class Unavailable(Exception):
    """A check cannot run on this machine, for the reason in the message."""


def select(words: Sequence[str]) -> list[str]:
    """Return the checks that `words` name, in order. A word is a check's whole name, or either part of it."""
    names_of = {check: {check, *check.split(".")} for check in CHECKS}
    known = sorted(set().union(*names_of.values()))
    for word in words:
        if word not in known:
            raise unknown("check", word, known)
    return [check for check in CHECKS if not words or not names_of[check].isdisjoint(words)]
