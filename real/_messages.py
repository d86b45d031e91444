"""What the link and the guard say to each other, as JSON."""

import json
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from vla_rl.real import _rotations
from vla_rl.real._limits import Limits

PROTOCOL = 2
# "stalled": the driver may not be acting on commands. "runaway": the arm has left its target.
StopKind = Literal["ordinary", "stalled", "runaway"]


@dataclass(frozen=True)
class Status:
    """The guard's report. Its times are on the guard's own clock."""

    protocol: int
    profile: str  # the digest
    time: float
    armed_at: float | None  # None while it is stopped
    reason: str | None  # why it is stopped
    commander: str | None  # whose commands it has obeyed since it was armed
    interlock: str | None  # why the arm's own driver says that it cannot be commanded
    sag: list[float]  # as `Limiter.sag`


@dataclass(frozen=True)
class Command:
    """One step of motion."""

    commander: str
    time: float  # that of the newest status which the commander has seen
    target: np.ndarray | None  # None: come to rest
    closed: bool | None  # None: leave the gripper as it is


@dataclass(frozen=True)
class Stop:
    """A request to stop. It is obeyed from anyone, however old."""

    stop: str  # the reason
    kind: StopKind = "ordinary"


def encode(message: Status | Command | Stop) -> dict[str, str]:
    """Return the fields of the String message that carries it."""
    return {"data": json.dumps(vars(message), default=np.ndarray.tolist)}


def decode_status(text: str) -> Status | None:
    """Return the status, or None if the text is not one of this protocol."""
    try:
        status = Status(**json.loads(text))
    except (ValueError, TypeError):
        return None
    return status if status.protocol == PROTOCOL else None


def decode_command(text: str, limits: Limits) -> Command | Stop:
    """Return what the link asks. Anything malformed is a reason to stop."""
    try:
        fields = json.loads(text)
        if "stop" in fields:
            reason = str(fields["stop"])[:300]
            kind = fields.get("kind")
            return Stop(reason, kind if kind in get_args(StopKind) else "ordinary")
        return Command(
            commander=str(fields["commander"]),
            time=float(fields["time"]),
            target=_decode_target(fields["target"], limits),
            closed=fields["closed"] if isinstance(fields["closed"], bool) else None,
        )
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return Stop("a command was malformed, or held NaN")


def _decode_target(numbers: Any, limits: Limits) -> np.ndarray | None:
    if numbers is None:
        return None
    target = np.array(numbers, float)
    if target.shape != (limits.position_size,) or not np.isfinite(target).all():
        raise ValueError("not a position")
    if limits.cartesian and not _rotations.is_unit(target[3:]):
        raise ValueError("not a unit quaternion")
    return target
