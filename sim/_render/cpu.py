"""The CPU renderer: a bundle's shapes, drawn to look as MuJoCo's OpenGL renderer draws them."""

import copy
import functools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vla_rl.sim._render import layers, textures
from vla_rl.sim._render.coverage import SAMPLES
from vla_rl.sim._render.export import store_path
from vla_rl.sim._render.raster import PADDING, SHAPE
from vla_rl.sim._render.view import MUJOCO_CAMERAS, Appearance, View, aim_camera_and_lights, drawn_alpha, light_table
from vla_rl.sim._scenes.bundle import Bundle, read_arrays
from vla_rl.sim._scenes.physics import Simulator, fixture_bodies, fixture_poses, simulator

_DEPTH_SAMPLE = 3  # the one that OpenGL keeps of a depth buffer
_CACHE_LINE = 64  # bytes
_BACKGROUND_CACHE_BYTES = 256 << 20
_BACKGROUND_BYTES_A_PIXEL = 20  # four depths and a colour


class _Background(NamedTuple):
    """An earlier drawing, to draw over."""

    depth: np.ndarray  # float32 [size, size + PADDING, 4]: 1/z at each sample
    image: np.ndarray  # int32 [size, size + PADDING]: colours packed as 0x00BBGGRR


class _Samples(threading.local):
    """Each thread's own scratch space. See `raster.draw_shape`."""

    def __init__(self, size: int) -> None:
        self.depth = _aligned_samples(size, np.float32)
        self.owner = _aligned_samples(size, np.int32)


def _aligned_samples(size: int, dtype: type) -> np.ndarray:
    """Return zeros [size, size + PADDING, 4] that begin on a cache line, so that no vector lies across two."""
    count = size * (size + PADDING) * 4
    memory: np.ndarray = np.zeros(count + _CACHE_LINE, dtype)
    first = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[first : first + count].reshape(size, -1, 4)


class CpuRenderer:
    """A `Renderer` that is safe to call from many threads at once.

    A camera's field of view spans `height` pixels, in the middle of the square. By default that is all of it.
    """

    def __init__(self, cameras: tuple[str, ...], size: int, height: int | None = None) -> None:
        self._height = height or size
        self._cameras = cameras
        self._size = size
        self._samples = _Samples(size)
        self._blank = _Background(np.zeros_like(self._samples.depth), np.zeros((size, size + PADDING), np.int32))
        backgrounds = max(_BACKGROUND_CACHE_BYTES // (_BACKGROUND_BYTES_A_PIXEL * size * size), 1)
        self._background = functools.lru_cache(backgrounds)(self._draw_background)

    def draw(self, bundle: Bundle, view: View) -> np.ndarray:
        """Return uint8 [cameras, size, size, 3], upright."""
        frames = np.empty((len(self._cameras), self._size, self._size, 3), np.uint8)
        moving = ~_shapes(bundle, None)["fixed"]
        passes = dict.fromkeys(self._cameras, (self._blank, np.ones_like(moving)))
        if "agentview" in passes:  # it never moves, so what never moves in front of it is drawn once
            passes["agentview"] = (self._background(bundle, view.appearance), moving)
        with posed(bundle, view) as sim:
            for index, camera in enumerate(self._cameras):
                background, wanted = passes[camera]
                image = self._draw_over(background, wanted, bundle, view, sim, camera)
                layers.unpack(image, frames[index])
        return frames

    def nearest(self, bundle: Bundle, view: View, at_centres: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return 1/z and the index of the nearest shape in each pixel of the first camera; 0 and -1 for the sky.

        OpenGL takes a pixel's depth at one of its four samples, and its segmentation at its centre.
        """
        shapes = _shapes(bundle, None)
        is_lit = np.append(view.lamps, True)[shapes["lamp"]]
        with posed(bundle, view) as sim:
            camera, focal = _camera(bundle, self._cameras[0], self._height)
            ends = layers.nearest(
                shapes=shapes,
                shown=is_lit & (shapes["sky"] == 0),
                body_pos=sim.data.xpos,
                body_mat=sim.data.xmat,
                camera_pos=sim.data.cam_xpos[camera],
                camera_mat=sim.data.cam_xmat[camera],
                focal=focal,
                near=bundle.meta["visuals"]["near"],
                offset=(SAMPLES[_DEPTH_SAMPLE] - 0.5) * at_centres,
                depth=self._samples.depth,
                owner=self._samples.owner,
            )
        owners = self._samples.owner[:, : self._size, _DEPTH_SAMPLE]
        nearest = np.where(owners > 0, np.searchsorted(ends, owners, "right"), -1)
        return self._samples.depth[:, : self._size, _DEPTH_SAMPLE].copy(), nearest

    def close(self) -> None:
        """Forget the backgrounds."""
        self._background.cache_clear()

    def _draw_background(self, bundle: Bundle, appearance: Appearance) -> _Background:
        fixtures = fixture_poses(bundle.model, fixture_bodies(bundle.meta))
        lamps = np.zeros(len(bundle.meta["visuals"]["lamps"]), bool)
        view = View(bundle.model.qpos0, fixtures, lamps, appearance)
        fixed = _shapes(bundle, None)["fixed"].copy()  # contiguous, or the kernel would be compiled a second time
        with posed(bundle, view) as sim:
            image = self._draw_over(self._blank, fixed, bundle, view, sim, "agentview")
        return _Background(self._samples.depth.copy(), image)

    def _draw_over(
        self, background: _Background, wanted: np.ndarray, bundle: Bundle, view: View, sim: Simulator, camera_name: str
    ) -> np.ndarray:
        """Return the packed colours of the `wanted` shapes, drawn over `background`."""
        image = background.image.copy()
        data = sim.data
        camera, focal = _camera(bundle, camera_name, self._height)
        layers.draw(
            _shapes(bundle, view.appearance.patterns),
            wanted,
            data.xpos,
            data.xmat,
            view.lamps,
            _lights(bundle, view.appearance),
            data.cam_xpos[camera],
            data.cam_xmat[camera],
            focal,
            bundle.meta["visuals"]["near"],
            background.depth,
            self._samples.depth,
            self._samples.owner,
            image,
        )
        return image


@functools.lru_cache(maxsize=1024)
def _camera(bundle: Bundle, name: str, height: int) -> tuple[int, float]:
    """Return a camera's id, and its focal length in pixels."""
    camera = bundle.model.camera(MUJOCO_CAMERAS.get(name, name))
    return camera.id, height / 2 / math.tan(math.radians(camera.fovy[0]) / 2)


@functools.lru_cache(maxsize=1024)
def _lights(bundle: Bundle, appearance: Appearance) -> np.ndarray:
    model = copy.copy(bundle.model)
    aim_camera_and_lights(model, bundle.model, appearance)
    return light_table(model)


@contextmanager
def posed(bundle: Bundle, view: View) -> Iterator[Simulator]:
    """Borrow a simulator whose bodies, cameras and lights are where `view` has them."""
    with simulator(bundle) as sim:
        aim_camera_and_lights(sim.model, bundle.model, view.appearance)
        sim.pose(view.qpos, view.fixtures)
        mujoco.mj_camlight(sim.model, sim.data)
        yield sim


@functools.cache  # also keeps alive the arrays whose addresses the shapes hold
def _stored(key: str | int) -> dict[str, np.ndarray]:
    """Return the arrays of a mesh or a texture in the store, or of the pattern with this number."""
    arrays = read_arrays(store_path(key)) if isinstance(key, str) else textures.pyramid(textures.pattern(key))
    if "texels" in arrays:
        return textures.bordered(arrays)
    return arrays | {name: np.pad(arrays[name], ((0, PADDING), (0, 0))) for name in ("points", "faces")}


_loading = threading.Lock()  # two threads that both filled the cache above would leave one with freed addresses


@functools.lru_cache(maxsize=1024)
def _shapes(bundle: Bundle, patterns: int | None) -> np.ndarray:
    """Return a `SHAPE` for each of the bundle's shapes. `patterns` is as in `Appearance`."""
    specs = bundle.meta["visuals"]["shapes"]
    fixtures = fixture_bodies(bundle.meta)
    table = np.zeros(len(specs), SHAPE)
    for shape, spec in zip(table, specs, strict=True):
        _set_geometry(shape, spec)
        _set_material(shape, spec, patterns)
        is_welded = bundle.model.body_weldid[spec["body"]] == 0
        is_fixture = bundle.model.body_rootid[spec["body"]] in fixtures  # those stand elsewhere in each episode
        shape["fixed"] = is_welded and not is_fixture and shape["alpha"] == 1 and not shape["reflectance"]
    return table


def _set_geometry(shape: Any, spec: dict[str, Any]) -> None:
    with _loading:
        mesh = _stored(spec["mesh"])
    for name in ("points", "faces", "corners"):
        shape[name] = mesh[name].ctypes.data
    shape["levels"] = mesh["levels"]
    for name in ("body", "lamp", "sky", "bounds"):
        shape[name] = spec[name]
    rotation = np.empty(9)
    mujoco.mju_quat2Mat(rotation, np.array(spec["quat"], float))
    shape["pose"] = np.c_[rotation.reshape(3, 3), spec["pos"]]


def _set_material(shape: Any, spec: dict[str, Any], patterns: int | None) -> None:
    *colour, alpha, specular, shininess, emission = spec["material"]
    shape["colour"] = colour
    shape["alpha"] = drawn_alpha(alpha)
    shape["specular"] = specular
    shape["shininess"] = shininess
    shape["emission"] = emission
    shape["reflectance"] = spec["reflectance"]
    key = spec["texture"]
    if spec["backdrop"] and patterns is not None:
        key = (patterns + spec["texture_id"]) % textures.PATTERNS
    if key is None:
        return
    with _loading:
        texture = _stored(key)
    shape["texels"] = texture["texels"].ctypes.data
    shape["mips"] = texture["mips"].ctypes.data
    shape["mip_count"] = len(texture["mips"])
    shape["texture_size"] = texture["mips"][0, 1:]
