"""How a policy will see a data set: what the data record, and what the user must declare where they do not."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vla_rl._support.errors import Unusable, UserError, check_choice, check_count, unknown
from vla_rl.data._recording import Recording
from vla_rl.types import ActionSpec

# How the frames look as they are read, and the axes of [n, h, w, 3] to flip to put that right.
ORIENTATIONS = {"upright": (), "mirrored": (2,), "upside_down": (1,), "rotated": (1, 2)}


@dataclass(frozen=True)
class Layout:
    cameras: dict[str, str]  # the policy's name for each, and the data's
    image_size: int
    flips: tuple[int, ...]
    state_size: int
    action_spec: ActionSpec
    scene: dict[str, Any]
    declared: bool  # the user vouches for episodes that record no conventions


def find_layout(
    episodes: Sequence[Recording],
    cameras: Sequence[str] | Mapping[str, str] | None = None,
    image_size: int | None = None,
    actions: str | Mapping[str, Any] | None = None,
    orientation: str | None = None,
) -> Layout:
    """The layout of the first episode that can be read. Others that differ from it are unusable."""
    if image_size is not None:
        check_count("image_size", image_size, 16, 1024)
    if orientation is not None:
        check_choice("orientation", orientation, ORIENTATIONS)
    causes = []
    for episode in episodes:
        try:
            action, state = read_steps(episode)
            action_spec = _action_spec(episode, actions, orientation)
            if action.shape[1] != action_spec.size:
                raise Unusable(f"{episode.name} has actions of {action.shape[1]} numbers, not {action_spec.size}.")
            names = _cameras(episodes, cameras)
            sizes = {episode.frames(camera, [0], image_size).shape[1:3] for camera in names.values()}
        except Unusable as error:
            causes.append(str(error))
            continue
        if len(sides := {side for size in sizes for side in size}) > 1:
            found = " and ".join(f"{width}x{height}" for height, width in sorted(sizes))
            raise UserError(f"The frames are {found}, and the policy needs one square size. Set image_size, as in 64.")
        scene = episode._conventions.scene if episode._conventions else {}
        flips, declared = ORIENTATIONS[orientation or "upright"], None not in (actions, orientation)
        return Layout(names, sides.pop(), flips, state.shape[1], action_spec, scene, declared)
    raise UserError(f"No episode can be cloned. {causes[0]}")


def read_steps(episode: Recording) -> tuple[np.ndarray, np.ndarray]:
    """float32 actions [T, A] and states [T, S]."""
    length, tables = episode.length, []
    for name in ("action", "state"):
        if (values := episode.column(name)) is None:
            raise Unusable(f"{episode.name} has no {name}s. Cloning needs a LeRobot or LIBERO data set that has them.")
        if values.dtype.kind not in "biuf" or not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise Unusable(f"{episode.name} has {name}s that are not finite numbers.")
        tables.append(values.reshape(length, -1).astype(np.float32))
    return tables[0], tables[1]


def _cameras(episodes: Sequence[Recording], asked: Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    offers = Counter((episode._conventions and episode._conventions.cameras) or episode.cameras for episode in episodes)
    if asked is None:
        asked = next((names for names, _ in offers.most_common() if names), ())
        if not asked:
            raise UserError("The data have no images. Check that their videos were copied.")
    pairs = None
    if isinstance(asked, Mapping):
        pairs = list(asked.items())
    elif isinstance(asked, Sequence):
        pairs = [(name, name) for name in ([asked] if isinstance(asked, str) else asked)]
    if not pairs or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise UserError(f"cameras must be names, as in [image] or {{agentview: image}}, not {asked!r}.")
    known = dict.fromkeys(name for names in offers for name in names)
    for name, source in pairs:
        if source not in known:
            raise unknown("camera", source, known)
        if name in ("state", "text", "features", "choice"):  # the policy keeps these beside its images
            raise UserError(f"A camera cannot be named {name}. Rename it, as in cameras={{agentview: {source}}}.")
    return dict(pairs)


def _action_spec(episode: Recording, actions: str | Mapping[str, Any] | None, orientation: str | None) -> ActionSpec:
    declared = None if actions is None else ActionSpec.declared(actions)
    if episode._conventions:
        if declared not in (None, episode._conventions.action_spec):
            raise UserError("actions differs from the conventions that the data record. Leave it out.")
        return episode._conventions.action_spec
    if declared is None or orientation is None:
        raise UserError(
            "The data do not record what their actions mean or which way up their frames are. Declare both, as in "
            "actions=libero orientation=mirrored, which suits lerobot/libero. docs/data.md gives the choices."
        )
    return declared
