"""A bundle's shapes on the device, and each row's cameras and lights."""

import copy
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from vla_rl.sim._render import shading, textures
from vla_rl.sim._render.export import store_path
from vla_rl.sim._render.view import MUJOCO_CAMERAS, Appearance, aim_camera_and_lights, drawn_alpha, light_table
from vla_rl.sim._scenes.bundle import Bundle, read_arrays
from vla_rl.sim._warp import rays
from vla_rl.sim._warp.worlds import Worlds

wp.set_module_options({"enable_backward": False})


class _Rig(NamedTuple):
    mounts: np.ndarray  # [cameras, 7]: position and quaternion xyzw, in the frame of the camera's body
    lights: np.ndarray


class Cameras:
    """Draws the worlds into `frames`: for each camera, uint8 [B, size, size, 3] on the device."""

    def __init__(self, bundles: list[Bundle], rows: int, names: tuple[str, ...], size: int) -> None:
        self._names = names
        self._size = size
        self.frames = {name: wp.zeros((rows, size, size, 3), wp.uint8) for name in names}
        most_lights = 1 + max(bundle.model.nlight for bundle in bundles)
        # Each row's appearance.
        self._lights = np.zeros((rows, most_lights, shading.LIGHT_SIZE), np.float32)
        self._mounts = np.zeros((len(names), rows, 7), np.float32)
        self._patterns = np.zeros(rows, np.int32)
        # All tasks share the meshes and textures. These caches also keep them alive.
        self._mesh = functools.cache(_load_mesh)
        self._texture = functools.cache(_load_texture)
        self._shapes = functools.cache(self._load_shapes)
        self._rig = functools.lru_cache(256)(self._make_rig)

    def aim(self, row: int, bundle: Bundle, appearance: Appearance) -> None:
        """Set a row's cameras, lights and patterns, for its next episode."""
        rig = self._rig(bundle, appearance)
        self._mounts[:, row] = rig.mounts
        self._lights[row] = 0
        self._lights[row, : len(rig.lights)] = rig.lights
        self._patterns[row] = -1 if appearance.patterns is None else appearance.patterns

    def draw(self, worlds: Worlds, count: int, records: wp.array, noise: np.ndarray) -> None:
        """Draw the first `count` worlds, as they are posed now. `noise` has a seed for each row, or -1."""
        bundle = worlds.bundle
        stage = rays.Stage()
        stage.shapes, stage.textures = self._shapes(bundle)
        stage.poses = wp.empty((count, len(stage.shapes)), wp.transform)
        stage.spheres = wp.empty((count, len(stage.shapes)), wp.vec4)
        stage.lights = wp.array(self._lights)
        stage.patterns = wp.array(self._patterns)
        stage.noise = wp.array(noise, int)
        bodies = [worlds.rows, worlds.data.xpos, worlds.data.xquat]
        wp.launch(_place_shapes, stage.poses.shape, [stage, records, worlds.offsets.previous_qpos, *bodies])

        camera_poses = wp.empty(count, wp.transform)
        near = bundle.meta["visuals"]["near"]
        for index, name in enumerate(self._names):
            camera = bundle.model.camera(MUJOCO_CAMERAS[name])
            mounts = wp.array(self._mounts[index], wp.transform)
            wp.launch(_place_camera, count, [int(camera.bodyid[0]), mounts, *bodies, camera_poses])
            focal = self._size / 2 / math.tan(math.radians(camera.fovy[0]) / 2)
            arguments = [stage, worlds.rows, camera_poses, focal, near, index, self.frames[name]]
            wp.launch(rays.draw, (count, self._size, self._size), arguments)

    def _make_rig(self, bundle: Bundle, appearance: Appearance) -> _Rig:
        model = bundle.model
        if appearance != Appearance():
            model = copy.copy(bundle.model)
            aim_camera_and_lights(model, bundle.model, appearance)
        cameras = [model.camera(MUJOCO_CAMERAS[name]) for name in self._names]
        mounts = np.array([np.r_[camera.pos, np.roll(camera.quat, -1)] for camera in cameras])
        return _Rig(mounts, light_table(model))

    def _load_shapes(self, bundle: Bundle) -> tuple[wp.array, wp.array]:
        """Return a `rays.Stage`'s shapes and textures."""
        visuals = bundle.meta["visuals"]
        own_keys = dict.fromkeys(spec["texture"] for spec in visuals["shapes"] if spec["texture"])
        texture_keys = [*range(textures.PATTERNS), *own_keys]
        shapes = [self._shape(spec, visuals["lamps"], texture_keys) for spec in visuals["shapes"]]
        return wp.array(shapes, rays.Shape), wp.array([self._texture(key) for key in texture_keys], rays.Texture)

    def _shape(self, spec: dict[str, Any], lamps: list[dict[str, Any]], texture_keys: list) -> rays.Shape:
        mesh, corners = self._mesh(spec["mesh"])
        low, high = np.array(spec["bounds"])
        *colour, alpha, specular, shininess, emission = spec["material"]
        lamp = lamps[spec["lamp"]] if spec["lamp"] >= 0 else {"qpos": -1, "threshold": 0}
        shape = rays.Shape()
        shape.mesh = mesh.id
        shape.corners = corners
        shape.body = spec["body"]
        shape.pose = wp.transform(spec["pos"], np.roll(spec["quat"], -1))
        shape.centre = wp.vec3((low + high) / 2)
        shape.radius = float(np.linalg.norm(high - low) / 2)
        shape.texture = texture_keys.index(spec["texture"]) if spec["texture"] else -1
        shape.backdrop = spec["texture_id"] if spec["backdrop"] else -1
        shape.knob = lamp["qpos"]
        shape.threshold = lamp["threshold"]
        shape.sky = spec["sky"]
        shape.colour = wp.vec3(colour)
        shape.alpha = drawn_alpha(alpha)
        shape.specular = specular
        shape.shininess = shininess
        shape.emission = emission
        shape.reflectance = spec["reflectance"]
        return shape


def _load_mesh(key: str) -> tuple[wp.Mesh, wp.array]:
    """Return a mesh and its corners, at full detail: a ray's cost hardly grows with it."""
    arrays = read_arrays(store_path(key))
    _, points, _, faces = arrays["levels"][0]
    mesh = wp.Mesh(wp.array(arrays["points"][:points], wp.vec3), wp.array(arrays["faces"][:faces, :3].ravel(), int))
    return mesh, wp.array(arrays["corners"], rays.Corner)


def _load_texture(key: str | int) -> rays.Texture:
    """Return a texture in the store, or the pattern with this number."""
    arrays = read_arrays(store_path(key)) if isinstance(key, str) else textures.pyramid(textures.pattern(key))
    texture = rays.Texture()
    texture.texels = wp.array(arrays["texels"].view(np.int32))
    texture.mips = wp.array(arrays["mips"], wp.vec3i)
    return texture


@wp.func
def _pose(position: wp.vec3, quat: wp.quat) -> wp.transform:
    return wp.transform(position, wp.quat(quat[1], quat[2], quat[3], quat[0]))


@wp.kernel
def _place_shapes(
    stage: rays.Stage,
    records: wp.array2d[float],
    previous_qpos: int,
    rows: wp.array[int],
    body_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
) -> None:
    world, index = wp.tid()
    shape = stage.shapes[index]
    pose = _pose(body_pos[world, shape.body], body_quat[world, shape.body]) * shape.pose
    centre = wp.transform_point(pose, shape.centre)
    hidden = shape.knob >= 0 and records[rows[world], previous_qpos + shape.knob] < shape.threshold
    stage.poses[world, index] = pose
    squared_radius = wp.where(hidden, -1.0, shape.radius * shape.radius)
    stage.spheres[world, index] = wp.vec4(centre[0], centre[1], centre[2], squared_radius)


@wp.kernel
def _place_camera(
    body: int,
    mounts: wp.array[wp.transform],
    rows: wp.array[int],
    body_pos: wp.array2d[wp.vec3],
    body_quat: wp.array2d[wp.quat],
    camera_poses: wp.array[wp.transform],
) -> None:
    world = wp.tid()
    camera_poses[world] = _pose(body_pos[world, body], body_quat[world, body]) * mounts[rows[world]]
