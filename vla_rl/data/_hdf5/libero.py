"""LIBERO's HDF5 files: the released layout, with images, and the raw teleoperation layout, with states alone."""

import functools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._hdf5.group import GroupEpisode, Header, as_text, is_video, json_in
from vla_rl.data._names import clean
from vla_rl.data._outcomes import is_binary
from vla_rl.data._recording import Conventions, Recording
from vla_rl.types import LIBERO_ACTIONS

if TYPE_CHECKING:  # the simulator is slow to import, and only raw files need it
    from vla_rl.sim.replay import RecordedScene
    from vla_rl.sim.tasks import Task

_CAMERAS = {"agentview_rgb": "agentview", "eye_in_hand_rgb": "wrist"}
_USUAL_COLUMNS = {
    "action": ("actions",),
    "gripper": ("actions",),
    "state": ("obs/ee_pos", "obs/ee_ori", "obs/gripper_states"),
}
_ARM_JOINTS = slice(1, 8)  # of a simulator's state, which is time, qpos and qvel
_TASK_FILE = re.compile(r"(?:[A-Z_]+SCENE[0-9]+_)?(?P<task>[a-z]+(?:_[a-z]+)+)_demo")
_DRAWN_SIZE = 256


def is_libero(header: Header, demo: h5py.Group) -> bool:
    """Return whether a demonstration is LIBERO's. robomimic's have the same groups, and other names in them."""
    if header.keys() & {"problem_info", "bddl_file_name", "bddl_file_content"}:
        return True
    if "obs" in demo:
        return any(f"obs/{key}" in demo for key in (*_CAMERAS, "ee_ori"))
    return not header.keys() & {"env_args", "env"}


def libero_demo(name: str, path: Path, header: Header, demo: h5py.Group) -> Recording:
    """Return a demonstration in either layout. `header` is that of the group `data`."""
    layout = _Demo if "obs" in demo else _RawDemo
    return layout(name, path, header, demo)


class _Demo(GroupEpisode):
    """A demonstration in the released layout."""

    def __init__(self, name: str, path: Path, header: Header, demo: h5py.Group) -> None:
        images = {_CAMERAS.get(key, key): f"obs/{key}" for key, item in demo.get("obs", {}).items() if is_video(item)}
        super().__init__(name, path, demo, "actions", images)
        self._header = header
        self.instruction = _instruction(path, header)
        rewards = demo["rewards"][:] if "rewards" in demo else None
        self.success = bool(rewards.any()) if is_binary(rewards) else None

        settings = json_in(header, "env_args").get("env_kwargs") or json_in(header, "env_info")
        controller = settings.get("controller_configs") or {}
        if "problem_info" in header or "obs/agentview_rgb" in demo:  # robosuite's other users have other defaults
            self.fps = float(settings.get("control_freq", LIBERO_ACTIONS.rate_hz))
        if self.fps == LIBERO_ACTIONS.rate_hz and _is_liberos(controller):
            self.conventions = Conventions(LIBERO_ACTIONS)

    @functools.cached_property
    def _lag(self) -> int:
        """1 if obs[t] was recorded after actions[t], as LIBERO does; 0 if before, as OpenVLA's replayed copies do.

        states[t] is always from before, so the arm's joints show which it is.
        """
        with self._open() as demo:
            if "obs/joint_states" in demo and "states" in demo and len(demo["states"]) > 2:
                observed = demo["obs/joint_states"][1:-1]
                simulated = demo["states"][1:, _ARM_JOINTS]
                error_if_before = np.abs(observed - simulated[:-1]).mean()
                error_if_after = np.abs(observed - simulated[1:]).mean()
                if error_if_before != error_if_after:
                    return int(error_if_after < error_if_before)
            return int("obs" in demo and "problem_info" in self._header)

    def _count(self) -> int:
        return super()._count() - self._lag  # with a lag, no action follows the last image

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        is_liberos_camera = self._images[camera].removeprefix("obs/") in _CAMERAS
        is_upside_down = is_liberos_camera and self._header.get("macros_image_convention") != "opencv"
        for pixels in super()._read(camera, indices, size):
            yield pixels[::-1] if is_upside_down else pixels

    def _column(self, name: str) -> np.ndarray | None:
        keys = _USUAL_COLUMNS.get(name, (name,))
        values = self._joined(keys)
        if values is None:
            return None
        is_observed = keys[0].startswith(("obs/", "robot_states"))
        values = values[: self.length] if is_observed else values[self._lag :]
        return values[:, -1] if name == "gripper" else values

    def _simulation(self) -> tuple["RecordedScene", np.ndarray]:
        from vla_rl.sim.replay import RecordedScene

        with self._open() as demo:
            if "states" not in demo:
                raise UserError("It holds none of the simulator's states.")
            model_file = as_text(demo.attrs.get("model_file", ""))
            states = demo["states"][self._lag :]
        return RecordedScene(_find_task(self._path, self._header), model_file, states), states


class _RawDemo(_Demo):
    """A demonstration whose images and arm states come from posing the simulator."""

    def __init__(self, name: str, path: Path, header: Header, demo: h5py.Group) -> None:
        super().__init__(name, path, header, demo)
        self.cameras = tuple(_CAMERAS.values()) if "states" in demo else ()

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        scene, states = self._drawable()
        return (scene.draw(state, camera, size or _DRAWN_SIZE) for state in states[indices])

    def _column(self, name: str) -> np.ndarray | None:
        if name != "state" or not self.cameras:
            return super()._column(name)
        scene, states = self._drawable()
        return np.stack([scene.arm(state) for state in states])

    def _drawable(self) -> tuple["RecordedScene", np.ndarray]:
        try:
            return self._simulation()
        except UserError as error:
            raise Unusable(f"{self.name} has no images, and they cannot be drawn. {error}") from None


def _is_liberos(controller: dict[str, Any]) -> bool:
    """Return whether robosuite's controller settings are LIBERO's. Those that are left out count as such."""
    moves_by_deltas = controller.get("type", "OSC_POSE") == "OSC_POSE" and controller.get("control_delta", True)
    return moves_by_deltas and tuple(controller.get("output_max", LIBERO_ACTIONS.scale)) == LIBERO_ACTIONS.scale


def _instruction(path: Path, header: Header) -> str:
    text = json_in(header, "problem_info").get("language_instruction")
    if isinstance(text, list):
        text = " ".join(map(str, text))
    recorded = clean(text).strip('"')
    if recorded:
        return recorded
    named = _TASK_FILE.fullmatch(path.stem)
    return named["task"].replace("_", " ") if named else ""


def _find_task(path: Path, header: Header) -> "Task":
    """Return the BDDL in the file's attributes, else LIBERO's task of that name, else a file of that name beside it."""
    from vla_rl.sim.tasks import resolve_tasks

    text = header.get("bddl_file_content", "")
    if "(define" in text:  # often it is a printed file object instead
        return _parse_task(text)
    named = PurePosixPath(header.get("bddl_file_name", "").replace("\\", "/"))
    stem = named.stem or path.stem.removesuffix("_demo")
    suite = named.parent.name or path.parent.name
    try:
        return resolve_tasks(f"{suite}/{stem}")[0]
    except UserError:
        beside = path.with_name(f"{stem}.bddl")
        if not beside.is_file():
            raise UserError(f"Its task is not one of LIBERO's. Put {beside.name} beside {path.name}.") from None
        return resolve_tasks(beside)[0]


@functools.cache
def _parse_task(text: str) -> "Task":
    from vla_rl.sim.tasks import resolve_tasks

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bddl_file_content.bddl")
        path.write_text(text, encoding="utf-8")
        return resolve_tasks(path)[0]
