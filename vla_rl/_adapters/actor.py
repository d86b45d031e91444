"""Any actor's optional members, and the check of what it returns."""

import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl._adapters.members import class_name, require_members
from vla_rl._support.errors import UserError
from vla_rl._support.framing import Framing, check_framing
from vla_rl.protocols import Actor
from vla_rl.types import ActionSpec, Observation, Sample

_REQUIRED = {
    "action_spec": "an ActionSpec that says what its actions mean",
    "cameras": "a tuple with the names of the cameras that it reads",
    "sample(obs, greedy)": "which returns a Sample",
}
_SAMPLED_WEIGHTS = 256  # of each tensor


@dataclass(frozen=True)
class ActorTraits:
    """The optional members of `protocols.Actor`, and those that only built-in actors have."""

    image_size: int | None
    framing: Framing | None
    horizon: int | None
    takes_tensors: bool
    instructions: tuple[str, ...]
    trained_on: dict[str, Any]
    needs_simulator: bool
    check_tasks: Callable[[list[str]], None]
    candidates: Callable[[Observation, int], np.ndarray] | None
    has_temperature: bool
    temperature: float
    can_learn: bool
    decoding: str | None  # how it picks a chunk, if that is neither greedy nor one sample
    released_as: str | None  # the name of the published checkpoint that it still equals
    resolved_settings: dict[str, Any] | None  # a published checkpoint's settings, with defaults filled in


def actor_traits(actor: Actor) -> ActorTraits:
    """Check that `actor` is one, and return what else it offers."""
    require_members(actor, "Actor", _REQUIRED)
    if not isinstance(actor.action_spec, ActionSpec):
        raise UserError(f"{class_name(actor)}.action_spec must be an ActionSpec, such as vla_rl.types.LIBERO_ACTIONS.")
    if isinstance(actor.cameras, str):
        raise UserError(f"{class_name(actor)}.cameras must be a tuple of names, as in ({actor.cameras!r},).")
    framing = framing_of(actor)
    return ActorTraits(
        image_size=framing.size if framing else getattr(actor, "image_size", None),
        framing=framing,
        horizon=getattr(actor, "horizon", None),
        takes_tensors=getattr(actor, "takes_tensors", False),
        instructions=tuple(getattr(actor, "instructions", ())),
        trained_on=getattr(actor, "trained_on", {}),
        needs_simulator=getattr(actor, "needs_simulator", False),
        check_tasks=getattr(actor, "check_tasks", lambda names: None),
        candidates=getattr(actor, "candidates", None),
        has_temperature=hasattr(actor, "temperature"),
        temperature=getattr(actor, "temperature", 1.0),
        can_learn=hasattr(actor, "score"),
        decoding=getattr(actor, "decoding", None),
        released_as=getattr(actor, "released_as", None),
        resolved_settings=getattr(actor, "resolved_settings", None),
    )


def framing_of(model: object) -> Framing | None:
    """Return how an actor or a critic wants its frames, if it says. Its `image_size` overrides the size in that."""
    values = getattr(model, "framing", None)
    if values is None:
        return None
    check_framing(values)
    size = getattr(model, "image_size", None)
    return Framing.from_json({**values, "size": size} if size else values)


def fingerprint(actor: Actor) -> str:
    """Return the actor's class and, for a torch module, a checksum of some of its weights.

    They are rounded to bfloat16, so that a policy has the same fingerprint on a GPU as on the host.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(actor, torch.nn.Module):
        return class_name(actor)
    checksum = 0
    for weight in actor.parameters():
        some = weight.detach().flatten()[:_SAMPLED_WEIGHTS].bfloat16().float()
        checksum = zlib.crc32(some.cpu().numpy().tobytes(), checksum)
    return f"{class_name(actor)} (weights {checksum:08x})"


def check_sample(actor: Actor, sample: Sample, rows: int, must_be_finite: bool = True) -> None:
    """Refuse what `actor.sample` returned for `rows` rows, unless it has the protocol's types and shapes."""
    method = f"{class_name(actor)}.sample"
    if not isinstance(sample, Sample):
        raise UserError(f"{method} must return a vla_rl.types.Sample, not a {type(sample).__name__}.")
    if not isinstance(sample.actions, np.ndarray):
        raise UserError(f"{method} must return `actions` as a NumPy array, not a {type(sample.actions).__name__}.")
    shape = sample.actions.shape
    size = actor.action_spec.size
    if len(shape) not in (2, 3) or shape[0] != rows or shape[-1] != size or 0 in shape:
        raise UserError(f"{method} returned `actions` of shape {list(shape)}, not [B, H, A] = [{rows}, H, {size}].")
    if must_be_finite and not np.isfinite(sample.actions).all():
        raise UserError(f"{method} returned `actions` that hold NaN or infinity. They must be finite.")
