"""How a policy will see a data set: what the data record, and what the user must declare where they do not."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vla_rl._settings.fields import checked
from vla_rl._settings.sft import LayoutSettings
from vla_rl._support.errors import Unusable, UserError, unknown
from vla_rl._support.framing import Framing, overridden
from vla_rl.data._described import check_orientation
from vla_rl.data._recording import Recording
from vla_rl.types import ActionSpec

# How the frames look as they are read, and the axes of [n, h, w, 3] to flip to put that right.
FLIPS = {"upright": (), "mirrored": (2,), "upside_down": (1,), "rotated": (1, 2)}
_RESERVED_NAMES = ("state", "text", "features", "choice")  # a policy keeps these beside its images


@dataclass(frozen=True)
class Layout:
    """Which cameras a policy gets from a data set, how they are framed, and what the numbers mean."""

    cameras: dict[str, str]  # the policy's name for each, and the data's
    framing: Framing  # its size is 0 if there is no camera
    flips: tuple[int, ...]  # from the stored frames to those that a camera gives
    state_size: int
    action_spec: ActionSpec
    scene: dict[str, Any]
    declared: bool  # the user vouches for episodes that record no conventions

    @property
    def image_size(self) -> int:
        """The side of the policy's frames, in pixels."""
        return self.framing.size


class Steps(NamedTuple):
    """The numbers of an episode of T frames."""

    actions: np.ndarray  # float32 [T, A]
    state: np.ndarray  # float32 [T, S]


@checked(LayoutSettings)
def find_layout(
    episodes: Sequence[Recording],
    cameras: Sequence[str] | Mapping[str, str] | None = None,
    image_size: int | None = None,
    actions: str | Mapping[str, Any] | None = None,
    orientation: str | None = None,
    framing: Mapping[str, Any] | None = None,
) -> Layout:
    """Return the layout of the first episode that can be read. Others that differ from it are unusable.

    `framing` has some of the fields of a `Framing`. The rest follow from the data.
    """
    check_orientation(episodes, orientation)
    causes = []
    for episode in episodes:
        try:
            steps = read_steps(episode)
            action_spec = _action_spec(episode, actions, orientation)
            action_size = steps.actions.shape[1]
            if action_size != action_spec.size:
                raise Unusable(f"{episode.name} has actions of {action_size} numbers, not {action_spec.size}.")
            names = _choose_cameras(episodes, cameras)
            return Layout(
                cameras=names,
                framing=_choose_framing(episode, names, image_size, framing or {}),
                flips=FLIPS[orientation or "upright"],
                state_size=steps.state.shape[1],
                action_spec=action_spec,
                scene=scene_of(episode, episodes),
                declared=actions is not None and orientation is not None,
            )
        except Unusable as error:
            causes.append(str(error))
    raise UserError(f"No episode can be cloned. {causes[0]}")


def read_steps(episode: Recording) -> Steps:
    """Return an episode's actions and states, which must be finite numbers."""
    return Steps(_read_numbers(episode, "action"), _read_numbers(episode, "state"))


def read_instructions(episode: Recording) -> np.ndarray:
    """Return each frame's instruction, [T]."""
    instructions = episode.column("instruction")
    assert instructions is not None  # every episode has this column
    return instructions


def as_numbers(episode: Recording, name: str, values: np.ndarray) -> np.ndarray:
    """Return the episode's column `name` as float32 [T, n]. Its values must be finite."""
    if values.dtype.kind not in "biuf" or not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise Unusable(f"{episode.name} has {name}s that are not finite numbers.")
    return values.reshape(episode.length, -1).astype(np.float32)


def scene_of(first: Recording, episodes: Sequence[Recording]) -> dict[str, Any]:
    """Return the scene of `first`, with the tasks of every data set that was recorded under the same changes."""
    if not (first.conventions and first.conventions.scene):
        return {}
    scene = first.conventions.scene
    scenes = [episode.conventions.scene for episode in episodes if episode.conventions]
    alike = [other for other in scenes if other | {"tasks": None} == scene | {"tasks": None}]
    if all(other == scene for other in alike):
        return scene
    return scene | {"tasks": list(dict.fromkeys(task for other in alike for task in other["tasks"]))}


def _read_numbers(episode: Recording, name: str) -> np.ndarray:
    _ = episode.length  # first, so that a broken episode gives its own cause
    values = episode.column(name)
    if values is None and episode.columns:
        raise Unusable(
            f"{episode.name} has no {name}s in the usual column. Choose with data.{name}_columns=[A,B] from: "
            f"{', '.join(episode.columns)}."
        )
    if values is None:
        raise Unusable(f"{episode.name} has no {name}s. Cloning needs a data set that has them, and not only videos.")
    return as_numbers(episode, name, values)


def _choose_framing(episode: Recording, cameras: dict[str, str], size: int | None, asked: Mapping[str, Any]) -> Framing:
    if not cameras:
        return Framing(0)
    sources = list(cameras.values())
    size = _square_size(episode, sources, size or asked.get("size"))
    conventions = episode.conventions
    usual = Framing(size)
    if conventions and conventions.framing:
        usual = conventions.framing.renamed(cameras)
    elif conventions and conventions.scene and episode.frames(sources[0], [0]).shape[1:3] == (size, size):
        usual = Framing(size, filter="area")  # as a simulator makes its frames
    framing = Framing.from_json(overridden(usual.to_json(), asked) | {"size": size})
    framing.check_cameras(list(cameras))
    return framing


def _square_size(episode: Recording, cameras: list[str], asked: int | None) -> int:
    sizes = {episode.frames(camera, [0], asked).shape[1:3] for camera in cameras}
    sides = {side for size in sizes for side in size}
    if len(sides) > 1:
        found = " and ".join(f"{width}x{height}" for height, width in sorted(sizes))
        raise UserError(f"The frames are {found}, and the policy needs one square size. Set image_size, as in 64.")
    return max(sides, default=0)


def _choose_cameras(episodes: Sequence[Recording], asked: Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    """Return the data's name for each of the policy's cameras."""
    offers = Counter(_offered_cameras(episode) for episode in episodes)
    if asked is None:
        asked = next((names for names, _ in offers.most_common() if names), ())
        if not asked:
            raise UserError("The data have no images. Check that their videos were copied.")
    if isinstance(asked, str):
        asked = [asked]
    chosen = dict(asked) if isinstance(asked, Mapping) else {name: name for name in asked}
    if not all(isinstance(name, str) for name in (*chosen, *chosen.values())):
        raise UserError(f"cameras must be names, as in [image] or {{agentview: image}}, not {asked!r}.")

    known = dict.fromkeys(name for names in offers for name in names)
    for name, source in chosen.items():
        if source not in known:
            raise unknown("camera", source, known)
        if name in _RESERVED_NAMES:
            raise UserError(f"A camera cannot be named {name}. Rename it, as in cameras={{agentview: {source}}}.")
    return chosen


def _offered_cameras(episode: Recording) -> tuple[str, ...]:
    if episode.conventions and episode.conventions.cameras:
        return episode.conventions.cameras
    return episode.cameras


def _action_spec(episode: Recording, actions: str | Mapping[str, Any] | None, orientation: str | None) -> ActionSpec:
    declared = None if actions is None else ActionSpec.declared(actions)
    if episode.conventions:
        if declared not in (None, episode.conventions.action_spec):
            raise UserError("actions differs from the conventions that the data record. Leave it out.")
        return episode.conventions.action_spec
    if declared is None or orientation is None:
        raise UserError(
            "The data do not record what their actions mean or which way up their frames are. Declare both, as in "
            "data.actions=libero data.orientation=mirrored, which suits lerobot/libero and OpenVLA's LIBERO data. "
            "docs/data.md gives the choices."
        )
    return declared
