"""LIBERO's HDF5 files: the released layout, with images, and the raw teleoperation layout, with states alone."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data._names import clean, natural, order_cameras
from vla_rl.data._recording import Broken, Conventions, Recording, reading
from vla_rl.types import LIBERO_ACTIONS

if TYPE_CHECKING:
    from vla_rl.data._redraw import Scene

HDF5_SUFFIXES = (".hdf5", ".h5")
_CAMERAS = {"agentview_rgb": "agentview", "eye_in_hand_rgb": "wrist"}
_STATE = ("obs/ee_pos", "obs/ee_ori", "obs/gripper_states")
_TASK_FILE = re.compile(r"(?:[A-Z_]+SCENE[0-9]+_)?([a-z]+(?:_[a-z]+)+)_demo")
_DRAWN_SIZE = 256


def read_hdf5(source: Path, paths: list[Path]) -> list[Recording]:
    """`source` is the one file, or the folder of `paths`."""
    episodes: list[Recording] = []
    for path in paths:
        name = path.name if path == source else path.relative_to(source).as_posix()
        try:
            with reading(name):
                episodes += _read_file(path, "" if path == source else f"{name}/")
        except Unusable as error:
            if path == source:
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
            try:
                with reading(prefix + key):
                    demo = data[key]
                    if not isinstance(demo, h5py.Group) or "actions" not in demo:
                        raise Unusable(f"{prefix + key} has no actions.")
                    episode = (_Demo if "obs" in demo else _RawDemo)(prefix + key, path, header, demo)
            except Unusable as error:
                yield Broken(prefix + key, str(error))
            else:
                yield episode


class _Demo(Recording):
    def __init__(self, name: str, path: Path, header: dict[str, str], demo: h5py.Group) -> None:
        self.name, self._path, self._header, self._group = name, path, header, demo.name
        self.instruction = _instruction(path, header)
        self._views = {
            _CAMERAS.get(key, key): f"obs/{key}"
            for key, values in demo.get("obs", {}).items()
            if isinstance(values, h5py.Dataset) and values.dtype == np.uint8 and values.shape[3:] == (3,)
        }
        self.cameras = order_cameras(self._views)
        if "rewards" in demo and len(demo["rewards"]) and np.isin(rewards := demo["rewards"][:], (0, 1)).all():
            self.success = bool(rewards.any())
        settings = _json(header, "env_args").get("env_kwargs") or _json(header, "env_info")
        controller = settings.get("controller_configs") or {}
        libero = "problem_info" in header or "obs/agentview_rgb" in demo
        self.fps = float(settings.get("control_freq", LIBERO_ACTIONS.rate_hz)) if libero else None
        usual = controller.get("type", "OSC_POSE") == "OSC_POSE" and controller.get("control_delta", True)
        scale = tuple(controller.get("output_max", LIBERO_ACTIONS.scale)) if usual else None
        if self.fps == LIBERO_ACTIONS.rate_hz and scale == LIBERO_ACTIONS.scale:
            self._conventions = Conventions(LIBERO_ACTIONS)

    @contextmanager
    def _open(self) -> Iterator[h5py.Group]:
        with h5py.File(self._path, locking=False) as file:
            yield file[self._group]

    @cached_property
    def _lag(self) -> int:
        """1 if obs[t] was recorded after actions[t], as LIBERO does; 0 if before, as OpenVLA's replayed copies do.

        states[t] is always from before, so the arm's joints show which it is.
        """
        with self._open() as demo:
            if "obs/joint_states" in demo and "states" in demo and len(demo["states"]) > 2:
                seen, joints = demo["obs/joint_states"][1:-1], demo["states"][1:, 1:8]
                before, after = np.abs(seen - joints[:-1]).mean(), np.abs(seen - joints[1:]).mean()
                if before != after:
                    return int(after < before)
            return int("obs" in demo and "problem_info" in self._header)

    def _count(self) -> int:
        with self._open() as demo:
            return len(demo["actions"]) - self._lag  # with a lag, no action follows the last image

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        upright = self._header.get("macros_image_convention") == "opencv" or self._views[camera][4:] not in _CAMERAS
        with self._open() as demo:
            images = demo[self._views[camera]]
            if len(images) < self.length:
                raise Unusable(f"{self.name} has {len(images)} images from {camera} for {self.length} actions.")
            yield from (images[index] if upright else images[index][::-1] for index in indices)

    def _column(self, name: str) -> np.ndarray | None:
        with self._open() as demo:
            if name in ("action", "gripper"):
                actions = demo["actions"][self._lag :]
                return actions if name == "action" else actions[:, -1]
            if name == "state" and all(key in demo for key in _STATE):
                return np.hstack([demo[key][: self.length] for key in _STATE])
        return None


class _RawDemo(_Demo):
    """Images and the arm's state come from posing the simulator."""

    def __init__(self, name: str, path: Path, header: dict[str, str], demo: h5py.Group) -> None:
        super().__init__(name, path, header, demo)
        self.cameras = tuple(_CAMERAS.values()) if "states" in demo else ()

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        scene, states = self._scene(indices)
        return (scene.draw(state, camera, size or _DRAWN_SIZE) for state in states)

    def _column(self, name: str) -> np.ndarray | None:
        if name != "state" or not self.cameras:
            return super()._column(name)
        scene, states = self._scene(slice(None))
        return np.stack([scene.arm(state) for state in states])

    def _scene(self, rows: list[int] | slice) -> tuple["Scene", np.ndarray]:
        with self._open() as demo:
            states, model_file = demo["states"][rows], _text(demo.attrs.get("model_file", ""))
        try:
            from vla_rl.data._redraw import Scene, find_task  # the simulator is slow to import

            return Scene(find_task(self._path, self._header), model_file, states), states
        except UserError as error:
            raise Unusable(f"{self.name} has no images, and they cannot be drawn. {error}") from None


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _json(header: dict[str, str], key: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(header.get(key, "")), dict):
            return value
    return {}


def _instruction(path: Path, header: dict[str, str]) -> str:
    text = _json(header, "problem_info").get("language_instruction")
    if isinstance(text, list):
        text = " ".join(map(str, text))
    named = _TASK_FILE.fullmatch(path.stem)
    return clean(text).strip('"') or (named[1].replace("_", " ") if named else "")
