"""The CPU renderer: a bundle's shapes, drawn to look as MuJoCo's OpenGL renderer draws them."""

import functools
import math
import threading

import mujoco
import numpy as np

from vla_rl.sim._bundle import Bundle, read_arrays
from vla_rl.sim._physics import fixture_bodies, fixture_poses, simulator
from vla_rl.sim._render import pixels, shading, textures
from vla_rl.sim._render.export import store_path
from vla_rl.sim._render.raster import PADDING, SHAPE, compiled, draw_shape, level_in_view, transform
from vla_rl.sim._render.view import CAMERAS, Look, View, aim_camera_and_lights, drawn_alpha, light_table

_BACKDROP_BYTES = 256 << 20


class CpuRenderer:
    """Safe to call from many threads at once."""

    def __init__(self, cameras: tuple[str, ...], size: int) -> None:
        self._cameras, self._size = cameras, size
        self._local = threading.local()
        self._blank = np.zeros((size, size + PADDING, 4), np.float32), np.zeros((size, size), np.int32)
        self._backdrop = functools.lru_cache(max(_BACKDROP_BYTES // (20 * size * size), 1))(self._draw_backdrop)

    def draw(self, bundle: Bundle, view: View) -> np.ndarray:
        """uint8 [cameras, size, size, 3], upright."""
        frames = np.empty((len(self._cameras), self._size, self._size, 3), np.uint8)
        fixed = _shapes(bundle, None)["fixed"]
        for frame, camera in zip(frames, self._cameras, strict=True):
            if camera == "agentview":  # it never moves, so what never moves in front of it is drawn once
                _unpack(self._draw_over(self._backdrop(bundle, view.look), ~fixed, bundle, view, camera), frame)
            else:
                _unpack(self._draw_over(self._blank, fixed | ~fixed, bundle, view, camera), frame)
        return frames

    def close(self) -> None:
        self._backdrop.cache_clear()

    def _draw_backdrop(self, bundle: Bundle, look: Look) -> tuple[np.ndarray, np.ndarray]:
        fixtures = fixture_poses(bundle.model, fixture_bodies(bundle.meta))
        view = View(bundle.model.qpos0, fixtures, np.zeros(len(bundle.meta["visuals"]["lamps"]), bool), look)
        image = self._draw_over(self._blank, _shapes(bundle, None)["fixed"].copy(), bundle, view, "agentview")
        return self._local.samples[0].copy(), image

    def _draw_over(
        self, under: tuple[np.ndarray, np.ndarray], wanted: np.ndarray, bundle: Bundle, view: View, name: str
    ) -> np.ndarray:
        """Draw the `wanted` shapes over an earlier drawing's depths and packed colours."""
        if not hasattr(self._local, "samples"):
            self._local.samples = [np.zeros_like(under[0], dtype) for dtype in (np.float32, np.int32)]
        image = under[1].copy()
        with simulator(bundle) as sim:
            model, data = sim.model, sim.data
            aim_camera_and_lights(model, bundle.model, view.look)
            sim.pose(view.qpos, view.fixtures)
            mujoco.mj_camlight(model, data)
            camera = model.camera(CAMERAS[name]).id
            focal = self._size / 2 / math.tan(math.radians(model.cam_fovy[camera]) / 2)
            eye = (data.cam_xpos[camera], data.cam_xmat[camera], focal, bundle.meta["visuals"]["near"])
            scene = (_shapes(bundle, view.look.patterns), wanted, data.xpos, data.xmat, view.lamps, light_table(model))
            _draw(*scene, *eye, under[0], *self._local.samples, image)
        return image


@functools.cache  # also keeps alive the arrays whose addresses the shapes hold
def _stored(key: str | int) -> dict[str, np.ndarray]:
    return read_arrays(store_path(key)) if isinstance(key, str) else textures.pyramid(textures.pattern(key))


_loading = threading.Lock()  # two threads that both filled the cache above would leave one with freed addresses


@functools.lru_cache(maxsize=1024)
def _shapes(bundle: Bundle, patterns: int | None) -> np.ndarray:
    specs = bundle.meta["visuals"]["shapes"]
    table = np.zeros(len(specs), SHAPE)
    for row, spec in zip(table, specs, strict=True):
        texture = spec["texture"]
        if spec["backdrop"] and patterns is not None:
            texture = (patterns + spec["texture_id"]) % textures.PATTERNS
        with _loading:
            arrays = _stored(spec["mesh"]) | ({} if texture is None else _stored(texture))
        for name in ("points", "faces", "corners", "texels", "mips"):
            row[name] = arrays[name].ctypes.data if name in arrays else 0
        for name in ("body", "lamp", "sky", "bounds", "reflectance"):
            row[name] = spec[name]
        rotation = np.empty(9)
        mujoco.mju_quat2Mat(rotation, np.array(spec["quat"], float))
        row["pose"] = np.c_[rotation.reshape(3, 3), spec["pos"]]
        row["levels"], row["mip_count"] = arrays["levels"], len(arrays.get("mips", ()))
        row["texture_size"] = arrays["mips"][0, 1:] if "mips" in arrays else 0
        *row["colour"], alpha, row["specular"], row["shininess"], row["emission"] = spec["material"]
        row["alpha"] = drawn_alpha(alpha)
        body = spec["body"]
        still = bundle.model.body_weldid[body] == 0 and bundle.model.body_rootid[body] not in fixture_bodies(
            bundle.meta
        )
        row["fixed"] = still and row["alpha"] == 1 and not row["reflectance"]
    return table


@compiled
def _draw(
    shapes: np.ndarray,
    wanted: np.ndarray,
    body_pos: np.ndarray,
    body_mat: np.ndarray,
    lamps: np.ndarray,
    lights: np.ndarray,
    eye: np.ndarray,
    eye_mat: np.ndarray,
    focal: float,
    near: float,
    first_depth: np.ndarray,
    depth: np.ndarray,
    owner: np.ndarray,
    image: np.ndarray,
) -> None:
    """Up to three layers: what the one mirror shows, the opaque shapes, and the translucent ones."""
    size = len(image)
    view, body = np.zeros((3, 4)), np.empty((3, 4))
    for axis, sign in enumerate((1, -1, -1)):  # MuJoCo's cameras look along -z, with y up
        view[axis, :3] = sign * eye_mat[axis::3]
        view[axis, 3] = -np.sum(view[axis, :3] * eye)
    lights = lights.copy()
    lights[0, shading.DIRECTION : shading.DIRECTION + 3] = view[2, :3]
    poses = np.empty((len(shapes), 3, 4))
    opaque, translucent, mirror = np.zeros(len(shapes), np.bool_), np.zeros(len(shapes), np.bool_), -1
    for index, shape in enumerate(shapes):
        body[:, :3], body[:, 3] = body_mat[shape.body].reshape(3, 3), body_pos[shape.body]
        _compose(body, shape.pose, poses[index])
        if shape.lamp < 0 or lamps[shape.lamp]:
            opaque[index], translucent[index] = shape.alpha == 1, shape.alpha < 1
        mirror = index if shape.reflectance > 0 and wanted[index] else mirror

    whole, reflection, scene = np.array([0, 0, size, size]), image, (shapes, poses, lights, focal, near, depth, owner)
    if mirror >= 0:
        reflection = np.zeros_like(image)
        mirrored, above, window = _through_mirror(shapes, poses, mirror, view, focal, near, size)
        depth[window[1] : window[3]].ravel().fill(0)
        _layer(
            *scene, opaque & above, mirrored, -1.0, np.float64(shapes[mirror].reflectance), window, image, reflection
        )
    _copy(first_depth.ravel(), depth.ravel())
    _layer(*scene, opaque & wanted, view, 1.0, 1.0, whole, reflection, image)
    _layer(*scene, translucent & wanted, view, 1.0, 1.0, whole, reflection, image)


@compiled
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """Numba's slice assignment is ten times slower than this loop."""
    for i in range(len(source)):
        target[i] = source[i]


@compiled
def _unpack(image: np.ndarray, frame: np.ndarray) -> None:
    packed, channels = image.ravel(), frame.ravel()
    for i in range(len(packed)):
        channels[3 * i], channels[3 * i + 1], channels[3 * i + 2] = packed[i], packed[i] >> 8, packed[i] >> 16


@compiled
def _layer(
    shapes: np.ndarray,
    world_poses: np.ndarray,
    lights: np.ndarray,
    focal: float,
    near: float,
    depth: np.ndarray,
    owner: np.ndarray,
    shown: np.ndarray,
    view: np.ndarray,
    winding: float,
    gain: float,
    window: np.ndarray,
    reflection: np.ndarray,
    image: np.ndarray,
) -> None:
    size, poses, spans = len(image), np.empty_like(world_poses), np.zeros((len(shapes), 3), np.int64)
    points = faces = 0
    for index, shape in enumerate(shapes):
        _compose(view, world_poses[index], poses[index])
        level = spans[index, 0] = level_in_view(shape, poses[index], focal, near, size, window) if shown[index] else -1
        if level >= 0:
            points, faces = max(points, shape.levels[level, 1]), faces + shape.levels[level, 3]
    if not faces or window[0] >= window[2] or window[1] >= window[3]:
        return
    owner[window[1] : window[3]].ravel().fill(0)
    screen, sides = np.empty((points + 4, 3), np.float32), np.empty(points, np.uint8)
    drawn, count = np.empty(faces + 2, np.int32), 1
    for index, shape in enumerate(shapes):
        if spans[index, 0] >= 0:
            spans[index, 1] = count
            arguments = (poses[index], focal, near, winding, window, depth, owner, screen, sides, drawn)
            count = spans[index, 2] = draw_shape(shape, spans[index, 0], *arguments, count)
    if count == 1:
        return
    lights = lights.copy()
    for light in lights:
        (px, py, pz), (dx, dy, dz) = light[:3], light[3:6]
        for axis in range(3):
            light[shading.POSITION + axis] = transform(view, px, py, pz)[axis]
            light[shading.DIRECTION + axis] = transform(view, dx, dy, dz)[axis] - view[axis, 3]
    slots = shading.visible_triangles(owner, window, count)
    records = shading.prepare(shapes, poses, spans, drawn, slots, lights, gain, focal, size)
    pixels.resolve(shapes, records, slots, owner, window, reflection, image)


@compiled
def _through_mirror(
    shapes: np.ndarray, poses: np.ndarray, mirror: int, view: np.ndarray, focal: float, near: float, size: int
) -> tuple:
    """The view through the top of shape `mirror`, which shapes stand above it, and the pixels that it covers."""
    pose, (low, high) = poses[mirror], shapes[mirror].bounds
    normal = pose[:, 2]
    height = np.sum(normal * pose[:, 3]) + high[2]
    flip, mirrored, local = np.zeros((3, 4)), np.empty((3, 4)), np.empty((3, 4))
    for axis in range(3):
        flip[axis, :3], flip[axis, 3] = -2 * normal[axis] * normal, 2 * height * normal[axis]
        flip[axis, axis] += 1
    _compose(view, flip, mirrored)

    above = np.zeros(len(shapes), np.bool_)
    for index, shape in enumerate(shapes):
        top = np.sum(normal * poses[index, :, 3])
        for axis in range(3):
            slope = np.sum(normal * poses[index, :, axis])
            top += max(slope * shape.bounds[0, axis], slope * shape.bounds[1, axis])
        above[index] = top > height and index != mirror and not shape.sky

    _compose(view, pose, local)
    x0, y0, x1, y1, behind = size, size, 0, 0, 0
    for corner in range(4):
        x, y, z = transform(local, high[0] if corner & 1 else low[0], high[1] if corner & 2 else low[1], high[2])
        behind += z < near
        x, y = int(size / 2 + focal * x / max(z, near)), int(size / 2 + focal * y / max(z, near))
        x0, y0, x1, y1 = min(x0, x), min(y0, y), max(x1, x + 1), max(y1, y + 1)
    window = np.array([0, 0, size, size]) * (behind < 4) if behind else np.array([x0, y0, x1, y1])
    return mirrored, above, np.minimum(np.maximum(window, 0), size)


@compiled
def _compose(outer: np.ndarray, inner: np.ndarray, result: np.ndarray) -> None:
    """The product of two [3, 4] rigid transforms."""
    for i in range(3):
        for j in range(4):
            result[i, j] = outer[i, 0] * inner[0, j] + outer[i, 1] * inner[1, j] + outer[i, 2] * inner[2, j]
        result[i, 3] += outer[i, 3]
