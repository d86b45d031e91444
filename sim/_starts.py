"""From a start's id to its scene: the layout, the shift, and seeded perturbations in the manner of LIBERO-Plus."""

import functools
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from vla_rl._support.errors import UserError, check_choice, check_number, unknown
from vla_rl.sim._bundle import Bundle
from vla_rl.sim._engine import Start
from vla_rl.sim._physics import simulator
from vla_rl.sim._placement import Layout, fresh_layout, official_layout
from vla_rl.sim._render.textures import PATTERNS
from vla_rl.sim._render.view import Look

PERTURBATIONS = ("layout", "camera", "lighting", "arm", "textures", "noise", "instruction")
MAX_SHIFT = 0.3  # m, along each axis
NOISE_LEVELS = 12.0  # of 255: the deviation of each pixel's noise
_LAYOUT_METRES, _ARM_RADIANS = 0.04, 0.1
_CAMERA_METRES, _CAMERA_RADIANS, _LIGHT_METRES = 0.08, 0.08, 1.0

# Model-written rewordings. They keep every word that names an object or a place.
_SYNONYMS = {
    "pick up": ("grab", "lift", "take"),
    "put": ("place", "set"),
    "place": ("put", "set"),
    "open": ("pull open",),
    "close": ("shut",),
    "turn on": ("switch on",),
    "turn off": ("switch off",),
    "push": ("slide",),
    "next to": ("beside",),
}
_FRAMES = ("please {}", "could you {}?", "i need you to {}", "your task is to {}")

Shift = Sequence[float] | Mapping[str, Sequence[float]]


class Starts:
    """Each start is a pure function of its task and its id."""

    def __init__(self, bundles: Sequence[Bundle], shift: Shift | None, perturb: Sequence[str]) -> None:
        for kind in perturb:
            check_choice("perturbation", kind, PERTURBATIONS)
        self._perturb = perturb
        if isinstance(shift, Mapping):
            movable = {name for bundle in bundles for name in _movable(bundle)}
            for name in set(shift) - movable:
                raise unknown("movable object", name, sorted(movable))
        self._shifts = {bundle: _shifts(bundle, shift) if shift is not None else {} for bundle in bundles}
        self.official = functools.lru_cache(4096)(self._official)
        self.placement = functools.lru_cache(256)(self._placement)  # the rows of a GRPO group share one

    def _official(self, bundle: Bundle, start: int, seed: int, draw: int) -> Start:
        layout = official_layout(bundle, start, seed, draw)
        return replace(self._vary(bundle, layout, [1, start, seed, draw]), official=(seed, draw))

    def _placement(self, bundle: Bundle, placement: int) -> Start:
        return self._vary(bundle, fresh_layout(bundle, placement), [0, placement])

    def _vary(self, bundle: Bundle, layout: Layout, key: list[int]) -> Start:
        key = [*key, zlib.crc32((bundle.task.bddl or bundle.task.name).encode())]
        # A stream for each kind, so that adding one perturbation leaves the others as they were.
        rngs = {kind: np.random.default_rng([PERTURBATIONS.index(kind), *key]) for kind in self._perturb}
        look, instruction = Look(), bundle.task.instruction
        for name, offset in self._shifts[bundle].items():
            layout = _move(bundle, layout, name, offset)
        if rng := rngs.get("layout"):
            layout = _scatter(bundle, layout, rng)
        if rng := rngs.get("arm"):
            noise = np.pad(rng.uniform(-_ARM_RADIANS, _ARM_RADIANS, 7), (0, len(layout.qpos) - 7))
            layout = replace(layout, qpos=layout.qpos + noise)
        if rng := rngs.get("camera"):
            offset, turn = rng.uniform(-1, 1, 3) * _CAMERA_METRES, rng.uniform(-1, 1, 3) * _CAMERA_RADIANS
            look = replace(look, camera_offset=tuple(offset), camera_turn=tuple(turn))
        if rng := rngs.get("lighting"):
            gain, offset = rng.uniform(0.3, 1.7) * rng.uniform(0.7, 1.3, 3), rng.uniform(-1, 1, 3) * _LIGHT_METRES
            look = replace(look, light_gain=tuple(gain), light_offset=tuple(offset))
        if rng := rngs.get("textures"):
            look = replace(look, patterns=int(rng.integers(PATTERNS)))
        if rng := rngs.get("instruction"):
            instruction = reword(instruction, rng)
        return Start(layout, look, instruction, zlib.crc32(repr(key).encode()))


def reword(instruction: str, rng: np.random.Generator) -> str:
    verbs = re.compile(rf"(?:^|(?<=and ))({'|'.join(_SYNONYMS)})\b|\b(next to)\b")
    return str(rng.choice(_FRAMES)).format(verbs.sub(lambda match: str(rng.choice(_SYNONYMS[match[0]])), instruction))


def add_noise(frames: np.ndarray, seed: int, step: int) -> np.ndarray:
    noise = np.random.default_rng([seed, step]).standard_normal(frames.shape, np.float32)
    return (frames + NOISE_LEVELS * noise + 0.5).clip(0, 255).astype(np.uint8)


def _movable(bundle: Bundle) -> list[str]:
    return [name for name, spec in bundle.meta["objects"].items() if spec["qpos"] is not None]


def _supports(bundle: Bundle) -> dict[str, str | None]:
    """What each object starts on or in; None for the table or floor."""
    return {rule["object"]: rule["reference"] for rule in bundle.meta["placements"]}


def _shifts(bundle: Bundle, shift: Shift) -> dict[str, np.ndarray]:
    if not isinstance(shift, Mapping):
        handled = [term["object"] for term in bundle.meta["goal"] if "object" in term]
        if not handled:
            raise UserError(f"The goal of {bundle.task.name} moves no object. Name one: shift={{OBJECT: [x, y]}}.")
        shift = dict.fromkeys(handled, shift)
    offsets = {}
    for name, offset in shift.items():
        if isinstance(offset, str) or np.shape(offset) != (2,):
            raise UserError(f"A shift is [x, y] in metres, not {offset!r}.")
        for value in offset:
            check_number("A shift, in metres,", value, -MAX_SHIFT, MAX_SHIFT)
        if name in _movable(bundle):
            offsets[name] = np.array(offset, float)

    def collisions(placement: int) -> set[tuple[str, str]]:
        usual = moved = fresh_layout(bundle, placement)
        for name, offset in offsets.items():
            moved = _move(bundle, moved, name, offset)
        return _overlaps(bundle, moved) - _overlaps(bundle, usual)

    for first, second in set.intersection(*map(collisions, range(8))):
        raise UserError(f"In {bundle.task.name}, this shift puts {first} into {second}. Shift it less, or another way.")
    return offsets


def _move(bundle: Bundle, layout: Layout, name: str, offset: np.ndarray) -> Layout:
    """Move an object, with whatever stands on it."""
    qpos, address = layout.qpos.copy(), bundle.meta["objects"][name]["qpos"]
    qpos[address : address + 2] += offset
    layout = replace(layout, qpos=qpos)
    for rider, support in _supports(bundle).items():
        layout = _move(bundle, layout, rider, offset) if support == name else layout
    return layout


def _scatter(bundle: Bundle, layout: Layout, rng: np.random.Generator) -> Layout:
    allowed, supports = _overlaps(bundle, layout), _supports(bundle)
    for name in _movable(bundle):
        for _ in range(10 if supports[name] is None else 0):
            moved = _move(bundle, layout, name, rng.uniform(-_LAYOUT_METRES, _LAYOUT_METRES, 2))
            if _overlaps(bundle, moved) <= allowed:
                layout = moved
                break
    return layout


def _overlaps(bundle: Bundle, layout: Layout) -> set[tuple[str, str]]:
    """The pairs of objects whose footprints overlap. Objects start in mid-air, so contacts would not tell."""
    model, boxes = bundle.model, {}
    with simulator(bundle) as sim:
        sim.pose(layout.qpos, layout.fixtures)
        mats = sim.data.geom_xmat.reshape(-1, 3, 3)[:, :2]
        centres = sim.data.geom_xpos[:, :2] + np.einsum("gij,gj->gi", mats, model.geom_aabb[:, :3])
        halves = np.einsum("gij,gj->gi", np.abs(mats), model.geom_aabb[:, 3:])
    for name, spec in bundle.meta["objects"].items():
        own = model.body_rootid[model.geom_bodyid] == spec["body"]
        boxes[name] = centres[own], halves[own]
    return {
        (a, b)
        for a, (a_centres, a_halves) in boxes.items()
        for b, (b_centres, b_halves) in boxes.items()
        if a < b and (np.abs(a_centres[:, None] - b_centres) < a_halves[:, None] + b_halves).all(-1).any()
    }
