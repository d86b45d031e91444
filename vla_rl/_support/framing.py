"""How a camera's frame becomes a policy's input. `pixels.py` carries it out; checking it needs no NumPy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from vla_rl._support.errors import UserError, check_choice, check_count, check_number

FITS = ("stretch", "pad", "crop")
FILTERS = ("bilinear", "bicubic", "area")
TURNS = (0, 90, 180, 270)
WHOLE_FRAME = (0, 0, 1, 1)
MAX_SIZE = 4096
_BY_CAMERA = {"crop": "[0.1,0,0.9,1]", "turn": "180"}  # each with an example, for messages


@dataclass(frozen=True)
class Framing:
    """A camera's frame is cut to its `crop`, made a square of `size` pixels as `fit` says, and then turned."""

    size: int
    fit: str = "stretch"  # or pad it with black, or crop its longer side about the centre
    crop: dict[str, list[float]] = field(default_factory=dict)  # by camera: left, top, right, bottom, from 0 to 1
    turn: dict[str, int] = field(default_factory=dict)  # by camera: degrees clockwise
    filter: str = "bilinear"

    @classmethod
    def from_json(cls, values: Any) -> "Framing":
        """Return the framing that a user typed, or that a file stored."""
        check_framing(values)
        if "size" not in values:
            raise UserError("A framing needs a size in pixels. Give the policy an image_size.")
        values = _nested(values)
        crop = {camera: list(box) for camera, box in values["crop"].items() if tuple(box) != WHOLE_FRAME}
        turn = {camera: degrees for camera, degrees in values["turn"].items() if degrees}
        return cls(**{**values, "crop": crop, "turn": turn})

    def to_json(self) -> dict[str, Any]:
        """Return what `from_json` reads."""
        return asdict(self)

    @property
    def only_stretches(self) -> bool:
        """Whether the result is the whole frame, the same way up, with no border."""
        return self.fit == "stretch" and not self.crop and not self.turn

    def shows_the_same(self, other: "Framing", cameras: Iterable[str]) -> bool:
        """Return whether two framings of these cameras differ in size and filter at most."""
        return self.fit == other.fit and all(
            self.crop.get(camera) == other.crop.get(camera) and self.turn.get(camera) == other.turn.get(camera)
            for camera in cameras
        )

    def renamed(self, cameras: Mapping[str, str]) -> "Framing":
        """Return it for these cameras alone. `cameras` has the present name for each new one."""
        crop = {new: self.crop[old] for new, old in cameras.items() if old in self.crop}
        turn = {new: self.turn[old] for new, old in cameras.items() if old in self.turn}
        return replace(self, crop=crop, turn=turn)

    def check_cameras(self, cameras: Sequence[str]) -> None:
        """Refuse a crop or a turn for a camera that is not one of these."""
        for camera in (*self.crop, *self.turn):
            check_choice("camera in framing", camera, cameras)

    def describe(self) -> str:
        """Return it in words."""
        verb = {"stretch": "stretched", "pad": "padded", "crop": "cropped about the centre"}[self.fit]
        steps = [f"{camera} cut to {box}" for camera, box in self.crop.items()]
        steps.append(f"{verb} to {self.size} px ({self.filter})")
        steps += [f"{camera} turned by {degrees} degrees" for camera, degrees in self.turn.items()]
        return "; ".join(steps)


def overridden(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a framing's fields with these changes. A camera that they do not name keeps its crop and its turn."""
    values = _nested(values)
    changes = _nested(changes)
    return values | changes | {key: values[key] | changes[key] for key in _BY_CAMERA}


def check_framing(values: Any) -> None:
    """Refuse what is not a mapping with some of the fields of a `Framing`."""
    if not isinstance(values, Mapping):
        raise UserError(f"framing is a mapping, as in framing.fit=pad, not {values!r}.")
    values = _nested(values)
    for key in values:
        check_choice("key", f"framing.{key}", [f"framing.{known.name}" for known in fields(Framing)])
    check_count("framing.size", values.get("size", 1), 1, MAX_SIZE)
    check_choice("framing.fit", values.get("fit", Framing.fit), FITS)
    check_choice("framing.filter", values.get("filter", Framing.filter), FILTERS)
    for camera, box in values["crop"].items():
        _check_box(f"framing.crop.{camera}", box)
    for camera, degrees in values["turn"].items():
        if type(degrees) is not int or degrees not in TURNS:
            raise UserError(f"framing.turn.{camera} must be 0, 90, 180 or 270 degrees, not {degrees!r}.")


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields with a mapping for `crop` and for `turn`. The command line gives keys such as `turn.wrist`."""
    nested = dict(values)
    for key, example in _BY_CAMERA.items():
        given = values.get(key, {})
        if not isinstance(given, Mapping):
            raise UserError(f"framing.{key} names its camera, as in framing.{key}.wrist={example}.")
        dotted = [name for name in values if str(name).startswith(f"{key}.")]
        nested[key] = {**given, **{name.partition(".")[2]: nested.pop(name) for name in dotted}}
    return nested


def _check_box(key: str, box: Any) -> None:
    if not isinstance(box, list | tuple) or len(box) != 4:
        raise UserError(f"{key} must be [left, top, right, bottom], as shares of the frame, not {box!r}.")
    for edge in box:
        check_number(f"Each edge in {key}", edge, 0, 1)
    left, top, right, bottom = box
    if left >= right or top >= bottom:
        raise UserError(f"{key}={list(box)} is empty. Give [left, top, right, bottom], as shares of the frame.")
