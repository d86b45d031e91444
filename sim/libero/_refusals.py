"""What of LIBERO's interface is not here says so, and never answers with a made-up value."""

from typing import Any

from vla_rl._support.errors import UserError


class NotOffered(UserError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` is false."""


def not_offered(what: str) -> NotOffered:
    """Return the error for a part of the interface."""
    return NotOffered(
        f"{what} is not offered by vla_rl.sim.libero. Import LIBERO itself for it, or use vla-rl's engine=official."
    )


class Partial:
    """Stands in for one of LIBERO's or robosuite's objects, with some of its members."""

    _called: str  # how a script reaches it

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise not_offered(f"{self._called}.{name}")


class Sealed(Partial):
    """One whose attributes cannot be set either: the real one would act on them, and this one would not."""

    def __setattr__(self, name: str, value: Any) -> None:
        member = getattr(type(self), name, None)
        has_setter = isinstance(member, property) and member.fset is not None
        if not (name.startswith("_") or has_setter):
            raise not_offered(f"Setting {self._called}.{name}")
        super().__setattr__(name, value)
