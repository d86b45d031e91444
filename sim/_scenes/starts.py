"""From a start's id to its scene: the layout, the shift, and seeded perturbations in the manner of LIBERO-Plus."""

import functools
import itertools
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vla_rl._settings.envs import PERTURBATIONS, Shift
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, unknown
from vla_rl.sim._render.textures import PATTERNS
from vla_rl.sim._render.view import Appearance
from vla_rl.sim._scenes import plus_poses
from vla_rl.sim._scenes.bundle import Bundle
from vla_rl.sim._scenes.physics import simulator
from vla_rl.sim._scenes.placement import Layout, contacts, fresh_layout, official_fixtures, official_layout
from vla_rl.sim.tasks import Task

NOISE_LEVELS = 12.0  # of 255: the standard deviation of each pixel's noise
# The most that a perturbation moves things, along or about each axis.
_LAYOUT_METRES = 0.04
_ARM_RADIANS = 0.1
_CAMERA_METRES = 0.08
_CAMERA_RADIANS = 0.08
_LIGHT_METRES = 1.0
_SCATTER_TRIES = 10  # for each object, after which it stays where it is
_SHIFT_TRIALS = 8  # a shift is refused if it causes the same overlap in so many placements
_SHIFT_ATTEMPTS = 10  # at a layout that a shift does not spoil, after which the first stands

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
_REWORDED = re.compile(rf"(?:^|(?<=and ))({'|'.join(_SYNONYMS)})\b|\b(next to)\b")  # a verb must begin its clause
_TEMPLATES = ("please {}", "could you {}?", "i need you to {}", "your task is to {}")


class OfficialDraw(NamedTuple):
    """LIBERO takes the fixtures' poses from reset number `draw`, counted from 0, after `seed(seed)`."""

    seed: int
    draw: int


@dataclass(frozen=True)
class Start:
    """An episode's scene before it has settled."""

    bundle: Bundle
    layout: Layout
    appearance: Appearance
    instruction: str
    noise_seed: int  # of the frames' noise
    id: tuple[int, ...]  # (0, placement), or (1, start, seed, draw)
    official: OfficialDraw | None = None
    sim_state: np.ndarray | None = None  # if given, the scene begins in this state, and does not settle

    @property
    def task(self) -> Task:
        """The task that it starts."""
        return self.bundle.task


class Starts:
    """Makes starts. Each is a pure function of its task and its id, and recent ones are remembered."""

    def __init__(self, bundles: Sequence[Bundle], shift: Shift | None, perturb: Sequence[str]) -> None:
        if isinstance(shift, Mapping):
            movable = {name for bundle in bundles for name in _movable(bundle)}
            for name in shift:
                if name not in movable:
                    raise unknown("movable object", name, sorted(movable))
        self._perturb = perturb
        self._has_warned = False
        self._offsets = {bundle: _shift_offsets(bundle, shift) for bundle in bundles}
        self.official = functools.lru_cache(4096)(self._official)
        self.placement = functools.lru_cache(256)(self._placement)  # the rows of a GRPO group share one

    def by_id(self, bundle: Bundle, start_id: Sequence[int]) -> Start:
        """Return the start that has this `id`."""
        is_official, *numbers = start_id
        return self.official(bundle, *numbers) if is_official else self.placement(bundle, *numbers)

    def in_state(self, bundle: Bundle, sim_state: np.ndarray, seed: int, draw: int) -> Start:
        """Return what LIBERO makes of `sim_state` after reset number `draw` from `seed`, which places the fixtures."""
        layout = Layout(sim_state[1 : 1 + bundle.model.nq], official_fixtures(bundle, seed, draw))
        varied = self.placement(bundle, seed)  # for the perturbations of its looks and its wording
        return replace(varied, layout=layout, official=OfficialDraw(seed, draw), sim_state=sim_state)

    def _official(self, bundle: Bundle, start: int, seed: int, draw: int) -> Start:
        layout = official_layout(bundle, start, seed, draw)
        if not self._has_warned and self._shift_collides(bundle, layout):
            self._has_warned = True
            say(
                f"Warning: in start {start} of {bundle.task.name}, and perhaps others, the shift puts one object into "
                "another, which may throw it away. Shift it less, or another way."
            )
        varied = self._vary(bundle, layout, [1, start, seed, draw])
        return replace(varied, official=OfficialDraw(seed, draw))

    def _placement(self, bundle: Bundle, placement: int) -> Start:
        """A layout in which the shift puts one object into another, which would throw it away, is drawn again."""
        layouts = (fresh_layout(bundle, placement, attempt) for attempt in range(_SHIFT_ATTEMPTS))
        sound = (layout for layout in layouts if not self._shift_collides(bundle, layout))
        return self._vary(bundle, next(sound, None) or fresh_layout(bundle, placement), [0, placement])

    def _shift_collides(self, bundle: Bundle, layout: Layout) -> bool:
        if not self._offsets[bundle]:
            return False
        return bool(_touching(bundle, _shifted(bundle, layout, self._offsets[bundle])) - _touching(bundle, layout))

    def _vary(self, bundle: Bundle, layout: Layout, start_id: list[int]) -> Start:
        """Return the start with the shift, and with the perturbations that its id and its task seed."""
        key = [*start_id, zlib.crc32((bundle.task.bddl or bundle.task.name).encode())]
        # A stream for each kind, so that adding one perturbation leaves the others as they were.
        rngs = {kind: np.random.default_rng([PERTURBATIONS.index(kind), *key]) for kind in self._perturb}
        layout = _shifted(bundle, layout, self._offsets[bundle])
        if "layout" in rngs:
            layout = _scatter(bundle, layout, rngs["layout"])
        if "arm" in rngs:
            noise = rngs["arm"].uniform(-_ARM_RADIANS, _ARM_RADIANS, 7)
            layout = replace(layout, qpos=layout.qpos + np.pad(noise, (0, len(layout.qpos) - 7)))
        instruction = bundle.task.instruction
        if "instruction" in rngs:
            instruction = reword(instruction, rngs["instruction"])
        appearance = _appearance(rngs)
        if bundle.task.variant:
            camera = bundle.model.camera("agentview")
            offset, turn = plus_poses.moved_camera(camera.pos, camera.quat, bundle.task.variant.view)
            offset += appearance.camera_offset
            appearance = replace(
                appearance, camera_offset=tuple(offset), camera_turn=tuple(turn + appearance.camera_turn)
            )
        return Start(bundle, layout, appearance, instruction, zlib.crc32(repr(key).encode()), tuple(start_id))


def reword(instruction: str, rng: np.random.Generator) -> str:
    """Return the instruction with other verbs, inside a polite phrase."""
    template = str(rng.choice(_TEMPLATES))
    reworded = _REWORDED.sub(lambda match: str(rng.choice(_SYNONYMS[match[0]])), instruction)
    return template.format(reworded)


def add_noise(frames: np.ndarray, seed: int, step: int) -> np.ndarray:
    """Return the frames with Gaussian noise, which depends only on `seed` and `step`."""
    noise = np.random.default_rng([seed, step]).standard_normal(frames.shape, np.float32)
    return (frames + NOISE_LEVELS * noise + 0.5).clip(0, 255).astype(np.uint8)


def _appearance(rngs: dict[str, np.random.Generator]) -> Appearance:
    appearance = Appearance()
    if "camera" in rngs:
        offset = rngs["camera"].uniform(-1, 1, 3) * _CAMERA_METRES
        turn = rngs["camera"].uniform(-1, 1, 3) * _CAMERA_RADIANS
        appearance = replace(appearance, camera_offset=tuple(offset), camera_turn=tuple(turn))
    if "lighting" in rngs:
        brightness = rngs["lighting"].uniform(0.3, 1.7)
        tint = rngs["lighting"].uniform(0.7, 1.3, 3)
        offset = rngs["lighting"].uniform(-1, 1, 3) * _LIGHT_METRES
        appearance = replace(appearance, light_gain=tuple(brightness * tint), light_offset=tuple(offset))
    if "textures" in rngs:
        appearance = replace(appearance, patterns=int(rngs["textures"].integers(PATTERNS)))
    return appearance


def _movable(bundle: Bundle) -> list[str]:
    return [name for name, spec in bundle.meta["objects"].items() if spec["qpos"] is not None]


def _supports(bundle: Bundle) -> dict[str, str | None]:
    """Return what each object starts on or in; None for the table or floor."""
    return {rule["object"]: rule["reference"] for rule in bundle.meta["placements"]}


def _shift_offsets(bundle: Bundle, shift: Shift | None) -> dict[str, np.ndarray]:
    """Return the offset [2] of each object that `shift` moves in this task, or refuse it."""
    if shift is None:
        return {}
    if not isinstance(shift, Mapping):
        handled = [term["object"] for term in bundle.meta["goal"] if "object" in term]
        if not handled:
            raise UserError(f"The goal of {bundle.task.name} moves no object. Name one: shift={{OBJECT: [x, y]}}.")
        shift = dict.fromkeys(handled, shift)
    offsets = {name: np.array(offset, float) for name, offset in shift.items() if name in _movable(bundle)}

    def new_overlaps(placement: int) -> set[tuple[str, str]]:
        usual = fresh_layout(bundle, placement)
        return _overlaps(bundle, _shifted(bundle, usual, offsets)) - _overlaps(bundle, usual)

    always = set.intersection(*(new_overlaps(placement) for placement in range(_SHIFT_TRIALS)))
    if always:
        first, second = min(always)
        raise UserError(f"In {bundle.task.name}, this shift puts {first} into {second}. Shift it less, or another way.")
    return offsets


def _shifted(bundle: Bundle, layout: Layout, offsets: dict[str, np.ndarray]) -> Layout:
    for name, offset in offsets.items():
        layout = _move(bundle, layout, name, offset)
    return layout


def _touching(bundle: Bundle, layout: Layout) -> set[frozenset[int]]:
    roots, _ = contacts(bundle, layout)
    return set(map(frozenset, roots.tolist()))


def _move(bundle: Bundle, layout: Layout, name: str, offset: np.ndarray) -> Layout:
    """Return the layout with an object moved, and with it whatever stands on it."""
    address = bundle.meta["objects"][name]["qpos"]
    qpos = layout.qpos.copy()
    qpos[address : address + 2] += offset
    layout = replace(layout, qpos=qpos)
    for other, support in _supports(bundle).items():
        if support == name:
            layout = _move(bundle, layout, other, offset)
    return layout


def _scatter(bundle: Bundle, layout: Layout, rng: np.random.Generator) -> Layout:
    """Return the layout with each object on the table or floor moved a little, and into no other."""
    allowed = _overlaps(bundle, layout)
    supports = _supports(bundle)
    for name in _movable(bundle):
        if supports[name] is not None:
            continue
        for _ in range(_SCATTER_TRIES):
            moved = _move(bundle, layout, name, rng.uniform(-_LAYOUT_METRES, _LAYOUT_METRES, 2))
            if _overlaps(bundle, moved) <= allowed:
                layout = moved
                break
    return layout


def _overlaps(bundle: Bundle, layout: Layout) -> set[tuple[str, str]]:
    """Return the pairs of objects whose footprints overlap. Objects start in mid-air, so contacts would not tell."""
    model = bundle.model
    with simulator(bundle) as sim:
        sim.pose(layout.qpos, layout.fixtures)
        # Each geom's bounding rectangle, seen from above.
        mats = sim.data.geom_xmat.reshape(-1, 3, 3)[:, :2]
        centres = sim.data.geom_xpos[:, :2] + np.einsum("gij,gj->gi", mats, model.geom_aabb[:, :3])
        halves = np.einsum("gij,gj->gi", np.abs(mats), model.geom_aabb[:, 3:])
    roots = model.body_rootid[model.geom_bodyid]
    geoms = {name: np.flatnonzero(roots == spec["body"]) for name, spec in bundle.meta["objects"].items()}
    pairs = set()
    for a, b in itertools.combinations(sorted(geoms), 2):
        distances = np.abs(centres[geoms[a], None] - centres[geoms[b]])
        reaches = halves[geoms[a], None] + halves[geoms[b]]
        if (distances < reaches).all(-1).any():
            pairs.add((a, b))
    return pairs
