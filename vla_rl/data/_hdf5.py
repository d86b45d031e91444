"""LIBERO's HDF5 files: the released layout, with images, and the raw teleoperation layout, with states alone."""

import functools
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._names import clean, natural, order_cameras
from vla_rl.data._recording import Broken, Conventions, Recording, check_downloaded, reading
from vla_rl.types import LIBERO_ACTIONS

if TYPE_CHECKING:  # the simulator is slow to import, and only raw files need it
    from vla_rl.sim.replay import RecordedScene
    from vla_rl.sim.tasks import Task

HDF5_SUFFIXES = (".hdf5", ".h5")
_CAMERAS = {"agentview_rgb": "agentview", "eye_in_hand_rgb": "wrist"}
_STATE = ("obs/ee_pos", "obs/ee_ori", "obs/gripper_states")
_ARM_JOINTS = slice(1, 8)  # of a simulator's state, which is time, qpos and qvel
_TASK_FILE = re.compile(r"(?:[A-Z_]+SCENE[0-9]+_)?(?P<task>[a-z]+(?:_[a-z]+)+)_demo")
_DRAWN_SIZE = 256

Header = dict[str, str]  # the attributes of a file's group `data`


def read_hdf5(source: Path, paths: list[Path]) -> list[Recording]:
    """Return the demonstrations in `paths`. `source` is the one file, or their folder."""
    episodes: list[Recording] = []
    for path in paths:
        is_alone = path == source
        name = path.name if is_alone else path.relative_to(source).as_posix()
        try:
            with reading(name):
                check_downloaded(path)
                episodes += _read_file(path, prefix="" if is_alone else f"{name}/")
        except Unusable as error:
            if is_alone:
                raise UserError(str(error)) from None
            episodes.append(Broken(name, str(error)))
    return episodes


def _read_file(path: Path, prefix: str) -> Iterator[Recording]:
    with h5py.File(path, locking=False) as file:
        data = file.get("data")
        if not isinstance(data, h5py.Group):
            raise Unusable(f"{path.name} is not in LIBERO's layout: it has no group named data.")
        header = {key: _text(value) for key, value in data.attrs.items()}
        for key in sorted(data, key=natural):
            name = prefix + key
            try:
                with reading(name):
                    demo = data[key]
                    if not isinstance(demo, h5py.Group) or "actions" not in demo:
                        raise Unusable(f"{name} has no actions.")
                    layout = _Demo if "obs" in demo else _RawDemo
                    episode: Recording = layout(name, path, header, demo)
            except Unusable as error:
                episode = Broken(name, str(error))
            yield episode


class _Demo(Recording):
    """A demonstration in the released layout."""

    def __init__(self, name: str, path: Path, header: Header, demo: h5py.Group) -> None:
        self.name = name
        self._path = path
        self._header = header
        self._group = demo.name
        self._image_keys = {_CAMERAS.get(key, key): key for key, data in demo.get("obs", {}).items() if _is_video(data)}
        self.cameras = order_cameras(self._image_keys)
        self.instruction = _instruction(path, header)
        self.success = _success(demo)

        settings = _json(header, "env_args").get("env_kwargs") or _json(header, "env_info")
        controller = settings.get("controller_configs") or {}
        if "problem_info" in header or "obs/agentview_rgb" in demo:  # robosuite's other users have other defaults
            self.fps = float(settings.get("control_freq", LIBERO_ACTIONS.rate_hz))
        if self.fps == LIBERO_ACTIONS.rate_hz and _is_liberos(controller):
            self.conventions = Conventions(LIBERO_ACTIONS)

    @contextmanager
    def _open(self) -> Iterator[h5py.Group]:
        with h5py.File(self._path, locking=False) as file:
            yield file[self._group]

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
        with self._open() as demo:
            return len(demo["actions"]) - self._lag  # with a lag, no action follows the last image

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        key = self._image_keys[camera]
        is_upside_down = key in _CAMERAS and self._header.get("macros_image_convention") != "opencv"
        with self._open() as demo:
            images = demo["obs"][key]
            if len(images) < self.length:
                raise Unusable(f"{self.name} has {len(images)} images from {camera} for {self.length} actions.")
            for index in indices:
                yield images[index][::-1] if is_upside_down else images[index]

    def _column(self, name: str) -> np.ndarray | None:
        with self._open() as demo:
            if name == "action":
                return demo["actions"][self._lag :]
            if name == "gripper":
                return demo["actions"][self._lag :, -1]
            if name == "state" and all(key in demo for key in _STATE):
                return np.hstack([demo[key][: self.length] for key in _STATE])
        return None


class _RawDemo(_Demo):
    """A demonstration whose images and arm states come from posing the simulator."""

    def __init__(self, name: str, path: Path, header: Header, demo: h5py.Group) -> None:
        super().__init__(name, path, header, demo)
        self.cameras = tuple(_CAMERAS.values()) if "states" in demo else ()

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        with self._open() as demo:
            states = demo["states"][indices]
        scene = self._scene(states)
        return (scene.draw(state, camera, size or _DRAWN_SIZE) for state in states)

    def _column(self, name: str) -> np.ndarray | None:
        if name != "state" or not self.cameras:
            return super()._column(name)
        with self._open() as demo:
            states = demo["states"][:]
        scene = self._scene(states)
        return np.stack([scene.arm(state) for state in states])

    def _scene(self, states: np.ndarray) -> "RecordedScene":
        with self._open() as demo:
            model_file = _text(demo.attrs.get("model_file", ""))
        try:
            from vla_rl.sim.replay import RecordedScene

            return RecordedScene(_find_task(self._path, self._header), model_file, states)
        except UserError as error:
            raise Unusable(f"{self.name} has no images, and they cannot be drawn. {error}") from None


def _is_video(data: object) -> bool:
    return isinstance(data, h5py.Dataset) and data.dtype == np.uint8 and data.shape[3:] == (3,)


def _success(demo: h5py.Group) -> bool | None:
    rewards = demo["rewards"][:] if "rewards" in demo else np.empty(0)
    is_sparse = len(rewards) > 0 and np.isin(rewards, (0, 1)).all()
    return bool(rewards.any()) if is_sparse else None


def _is_liberos(controller: dict[str, Any]) -> bool:
    """Return whether robosuite's controller settings are LIBERO's. Those that are left out count as such."""
    moves_by_deltas = controller.get("type", "OSC_POSE") == "OSC_POSE" and controller.get("control_delta", True)
    return moves_by_deltas and tuple(controller.get("output_max", LIBERO_ACTIONS.scale)) == LIBERO_ACTIONS.scale


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _json(header: Header, key: str) -> dict[str, Any]:
    with suppress(ValueError):
        value = json.loads(header.get(key, ""))
        if isinstance(value, dict):
            return value
    return {}


def _instruction(path: Path, header: Header) -> str:
    text = _json(header, "problem_info").get("language_instruction")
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
