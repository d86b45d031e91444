"""A bundle's shapes on the device, and each row's cameras and lights."""

import copy
import functools
import math

import mujoco
import numpy as np
import warp as wp

from vla_rl.sim._bundle import Bundle, read_arrays
from vla_rl.sim._render import shading, textures
from vla_rl.sim._render.export import store_path
from vla_rl.sim._render.view import CAMERAS, Look, aim_camera_and_lights, drawn_alpha, light_table
from vla_rl.sim._warp import rays
from vla_rl.sim._warp.worlds import Worlds

wp.set_module_options({"enable_backward": False})


class Cameras:
    def __init__(self, bundles: list[Bundle], rows: int, names: tuple[str, ...], size: int) -> None:
        self._names, self._size = names, size
        self.frames = {name: wp.zeros((rows, size, size, 3), wp.uint8) for name in names}
        most_lights = 1 + max(bundle.model.nlight for bundle in bundles)
        self._lights = np.zeros((rows, most_lights, shading.LIGHT_SIZE), np.float32)
        self._mounts, self._patterns = np.zeros((len(names), rows, 7), np.float32), np.zeros(rows, np.int32)
        self._mesh, self._texture = functools.cache(_mesh), functools.cache(_texture)  # all tasks share them
        self._shapes, self._rig = functools.cache(self._load_shapes), functools.lru_cache(256)(self._make_rig)

    def aim(self, row: int, bundle: Bundle, look: Look) -> None:
        self._mounts[:, row], lights = self._rig(bundle, look)
        self._lights[row], self._patterns[row] = 0, -1 if look.patterns is None else look.patterns
        self._lights[row, : len(lights)] = lights

    def draw(self, worlds: Worlds, count: int, records: wp.array, noise: np.ndarray) -> None:
        """The first `count` worlds, as they are posed now. `noise` has a seed for each row, or -1."""
        bundle, data, stage = worlds.bundle, worlds.data, rays.Stage()
        stage.shapes, stage.textures = self._shapes(bundle)
        stage.poses, stage.spheres = (wp.empty((count, len(stage.shapes)), kind) for kind in (wp.transform, wp.vec4))
        stage.lights, stage.patterns = wp.array(self._lights), wp.array(self._patterns)
        stage.noise, eyes = wp.array(noise, int), wp.empty(count, wp.transform)
        bodies = [worlds.rows, data.xpos, data.xquat]
        wp.launch(_place_shapes, stage.poses.shape, [stage, records, worlds.layout.knobs, *bodies])
        for index, name in enumerate(self._names):
            camera = bundle.model.camera(CAMERAS[name])
            mounts = wp.array(self._mounts[index], wp.transform)
            wp.launch(_place_camera, count, [int(camera.bodyid[0]), mounts, *bodies, eyes])
            lens = [self._size / 2 / math.tan(math.radians(camera.fovy[0]) / 2), bundle.meta["visuals"]["near"]]
            wp.launch(
                rays.draw, (count, self._size, self._size), [stage, worlds.rows, eyes, *lens, index, self.frames[name]]
            )

    def _make_rig(self, bundle: Bundle, look: Look) -> tuple[np.ndarray, np.ndarray]:
        model: mujoco.MjModel = bundle.model if look == Look() else copy.copy(bundle.model)
        if model is not bundle.model:
            aim_camera_and_lights(model, bundle.model, look)
        cameras = [model.camera(CAMERAS[name]) for name in self._names]
        return np.array([np.r_[camera.pos, np.roll(camera.quat, -1)] for camera in cameras]), light_table(model)

    def _load_shapes(self, bundle: Bundle) -> tuple[wp.array, wp.array]:
        visuals, shapes = bundle.meta["visuals"], []
        keys = [
            *range(textures.PATTERNS),
            *dict.fromkeys(filter(None, (spec["texture"] for spec in visuals["shapes"]))),
        ]
        for spec in visuals["shapes"]:
            shapes.append(shape := rays.Shape())
            (mesh, shape.corners), (low, high) = self._mesh(spec["mesh"]), np.array(spec["bounds"])
            shape.mesh, shape.body, shape.sky, shape.reflectance = (
                mesh.id,
                spec["body"],
                spec["sky"],
                spec["reflectance"],
            )
            shape.pose = wp.transform(spec["pos"], np.roll(spec["quat"], -1))
            shape.centre, shape.radius = wp.vec3((low + high) / 2), float(np.linalg.norm(high - low) / 2)
            shape.texture = keys.index(spec["texture"]) if spec["texture"] else -1
            shape.backdrop = spec["texture_id"] if spec["backdrop"] else -1
            lamp = visuals["lamps"][spec["lamp"]] if spec["lamp"] >= 0 else {"qpos": -1, "threshold": 0}
            shape.knob, shape.threshold = lamp["qpos"], lamp["threshold"]
            *colour, alpha, shape.specular, shape.shininess, shape.emission = spec["material"]
            shape.colour, shape.alpha = wp.vec3(colour), drawn_alpha(alpha)
        return wp.array(shapes, rays.Shape), wp.array(list(map(self._texture, keys)), rays.Texture)


def _mesh(key: str) -> tuple[wp.Mesh, wp.array]:
    """At full detail: a ray's cost hardly grows with it."""
    arrays = read_arrays(store_path(key))
    _, points, _, faces = arrays["levels"][0]
    mesh = wp.Mesh(wp.array(arrays["points"][:points], wp.vec3), wp.array(arrays["faces"][:faces, :3].ravel(), int))
    return mesh, wp.array(arrays["corners"], rays.Corner)


def _texture(key: str | int) -> rays.Texture:
    arrays, texture = (
        read_arrays(store_path(key)) if isinstance(key, str) else textures.pyramid(textures.pattern(key)),
        rays.Texture(),
    )
    texture.texels, texture.mips = wp.array(arrays["texels"].view(np.int32)), wp.array(arrays["mips"], wp.vec3i)
    return texture


@wp.func
def _pose(position: wp.vec3, quat: wp.quat) -> wp.transform:
    return wp.transform(position, wp.quat(quat[1], quat[2], quat[3], quat[0]))


@wp.kernel
def _place_shapes(
    stage: rays.Stage,
    records: wp.array2d[float],
    knobs: int,
    rows: wp.array[int],
    body_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
) -> None:
    world, index = wp.tid()
    shape = stage.shapes[index]
    pose = _pose(body_pos[world, shape.body], body_quat[world, shape.body]) * shape.pose
    centre = wp.transform_point(pose, shape.centre)
    hidden = shape.knob >= 0 and records[rows[world], knobs + shape.knob] < shape.threshold
    stage.poses[world, index] = pose
    stage.spheres[world, index] = wp.vec4(
        centre[0], centre[1], centre[2], wp.where(hidden, -1.0, shape.radius * shape.radius)
    )


@wp.kernel
def _place_camera(
    body: int,
    mounts: wp.array[wp.transform],
    rows: wp.array[int],
    body_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
    eyes: wp.array[wp.transform],
) -> None:
    world = wp.tid()
    eyes[world] = _pose(body_pos[world, body], body_quat[world, body]) * mounts[rows[world]]
