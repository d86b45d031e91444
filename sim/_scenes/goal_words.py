"""The words that a task's goal may use, in lower case."""

from collections.abc import Callable
from typing import Any

CONNECTIVES = ("and", "or", "not", "sequence")
LIBERO_PREDICATES = {"in": 2, "on": 2, "open": 1, "close": 1, "turnon": 1, "turnoff": 1}  # and their numbers of names

_UPRIGHT_COSINE = 0.8  # of an object's own z axis with the world's; LIBERO-X's bounds
_SIDEWAYS_COSINE = 0.3
_UP_METRES = 1.0


def _upright(scene: Any, name: str) -> bool:
    return scene.rotation(name)[2, 2] >= _UPRIGHT_COSINE


def _sideways(scene: Any, name: str) -> bool:
    return abs(scene.rotation(name)[2, 2]) <= _SIDEWAYS_COSINE


def _up(scene: Any, name: str) -> bool:
    return scene.position(name)[2] >= _UP_METRES


def _in_contact(scene: Any, first: str, second: str) -> bool:
    return scene.touching(first, second)


OTHER_PREDICATES: dict[str, Callable[..., bool]] = {
    "upright": _upright,
    "sideways": _sideways,
    "up": _up,
    "incontact": _in_contact,
}
# Each takes two names, and stands for a goal of the other words.
SHORTHANDS: dict[str, Callable[[str, str], list]] = {
    "uprighton": lambda name, support: ["and", ["on", name, support], ["upright", name]],
    "sideon": lambda name, support: ["and", ["on", name, support], ["sideways", name]],
    "noton": lambda name, support: ["not", ["on", name, support]],
}
RESERVED = (*CONNECTIVES, *LIBERO_PREDICATES, *OTHER_PREDICATES, *SHORTHANDS)
OWN_PREDICATES: dict[str, Callable[..., bool]] = {}  # a user's
