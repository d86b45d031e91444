"""List what the official cameras can see, and put its meshes and textures in the shared store."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim._bundle import scene_dir, write_arrays
from vla_rl.sim._render import meshes, textures

_GEOM, _TEXTURE = mujoco.mjtGeom, mujoco.mjtTexture
_MESH_TEXTURE_SIZE = 1024  # objects' finer levels take 200 MB a scene, and frames up to 512 px hardly sample them
_SKY_METRES = 100.0


def store_path(key: str) -> Path:
    return scene_dir() / "store" / f"{key}.npz"


def export_visuals(env: Any) -> dict[str, Any]:
    model, data = env.sim.model._model, env.sim.data._data
    lamps = {}  # a stove's burner site shows while its knob is on
    for name in env.visualization_sites_list:
        stove = env.get_object(name)
        for site, _ in stove.object_properties["vis_site_names"].values():
            threshold = min(stove.object_properties["articulation"]["default_turnon_ranges"])
            lamps[model.site(site).id] = [int(model.joint(stove.joints[0]).qposadr[0]), threshold]
    site_alpha = model.site_rgba[:, 3].copy()
    model.site_rgba[list(lamps), 3] = 1
    options, scene = mujoco.MjvOption(), mujoco.MjvScene(model, 2000)
    options.geomgroup[0] = 0
    mujoco.mjv_updateScene(model, data, options, None, mujoco.MjvCamera(), mujoco.mjtCatBit.mjCAT_ALL, scene)

    actors = {
        model.body_rootid[body] for body in (*env.obj_body_id.values(), model.site_bodyid[env.robots[0].eef_site_id])
    }
    shapes, mirrored = [], False
    for geom in scene.geoms[: scene.ngeom]:
        if geom.rgba[3] <= 0:
            continue
        shape = _shape(model, geom)
        is_site = geom.objtype == mujoco.mjtObj.mjOBJ_SITE
        shape["lamp"] = list(lamps).index(geom.objid) if is_site and geom.objid in lamps else -1
        shape["backdrop"] = shape["texture_id"] >= 0 and model.body_rootid[shape["body"]] not in actors
        if geom.reflectance > 0 and geom.type in (_GEOM.mjGEOM_BOX, _GEOM.mjGEOM_PLANE) and geom.rgba[3] >= 0.995:
            shape["reflectance"], mirrored = geom.reflectance * (not mirrored), True  # MuJoCo allows one mirror
        shapes.append(shape)
    shapes += [_sky(model, texture) for texture in np.flatnonzero(model.tex_type == _TEXTURE.mjTEXTURE_SKYBOX)[:1]]
    return {
        "shapes": shapes,
        "lamps": [{"site": site, "qpos": qpos, "threshold": threshold} for site, (qpos, threshold) in lamps.items()],
        "site_alpha": site_alpha,
        "near": model.vis.map.znear * model.stat.extent,
    }


def _shape(model: mujoco.MjModel, geom: mujoco.MjvGeom) -> dict[str, Any]:
    prefix = "site" if geom.objtype == mujoco.mjtObj.mjOBJ_SITE else "geom"
    body, position, quat = (getattr(model, f"{prefix}_{field}")[geom.objid] for field in ("bodyid", "pos", "quat"))
    is_mesh, size, scale = geom.type == _GEOM.mjGEOM_MESH, geom.size.astype(float), np.ones(3)
    if is_mesh:
        soup = meshes.mesh_soup(model, geom.dataid // 2)
    elif geom.type == _GEOM.mjGEOM_PLANE:
        soup = meshes.plane_soup(size)
    else:
        soup, scale = meshes.unit_soup(geom.type, size), size
    texture = int(model.mat_texid[geom.matid, mujoco.mjtTextureRole.mjTEXROLE_RGB]) if geom.matid >= 0 else -1
    if texture >= 0 and not geom.texcoord:
        uniform = size if model.mat_texuniform[geom.matid] else np.ones(3)
        if model.tex_type[texture] == _TEXTURE.mjTEXTURE_2D:
            prescaled = size if geom.dataid >= 0 else np.ones(3)
            meshes.project_plane(soup, model.mat_texrepeat[geom.matid] * uniform[:2] / prescaled[:2])
        else:
            meshes.project_cube(soup, uniform, model.tex_height[texture] // model.tex_width[texture])
    material = [*geom.rgba.clip(0, 1), geom.specular, geom.shininess * 128, geom.emission]
    shape = _stored_shape(model, meshes.stretch(soup, scale), is_mesh, texture, material)
    return shape | {"body": body, "pos": position, "quat": quat}


def _sky(model: mujoco.MjModel, texture: int) -> dict[str, Any]:
    """A huge box seen from inside, lit by itself, and tipped so that the sky map's +y is up."""
    soup = meshes.unit_soup(_GEOM.mjGEOM_BOX, np.ones(3))[:, ::-1].copy()
    meshes.project_cube(soup, np.ones(3), 6)
    shape = _stored_shape(model, meshes.stretch(soup, np.full(3, _SKY_METRES)), False, texture, [1, 1, 1, 1, 0, 0, 1])
    return shape | {"body": 0, "pos": [0, 0, 0], "quat": [0.5**0.5, 0.5**0.5, 0, 0], "sky": True}


def _stored_shape(
    model: mujoco.MjModel, soup: np.ndarray, is_mesh: bool, texture: int, material: list
) -> dict[str, Any]:
    shape = {
        "mesh": _store(soup, is_mesh, meshes.levels_of_detail),
        "bounds": [soup[..., :3].min((0, 1)), soup[..., :3].max((0, 1))],
        "material": material,  # red, green, blue, alpha, specular, shininess exponent, emission
        "texture_id": texture,
        "texture": None,
        "reflectance": 0.0,
        "lamp": -1,
        "backdrop": False,
        "sky": False,
    }
    if texture >= 0:
        shape["texture"] = _store(model.tex(texture).data, _MESH_TEXTURE_SIZE if is_mesh else 1 << 14, textures.pyramid)
    return shape


def _store(source: np.ndarray, option: Any, convert: Callable[[np.ndarray, Any], dict[str, np.ndarray]]) -> str:
    digest = hashlib.sha256(f"{source.shape} {option}".encode())
    digest.update(np.ascontiguousarray(source).data)
    key = digest.hexdigest()[:24]
    if not store_path(key).exists():  # two processes may both write it; the content is the same
        write_arrays(store_path(key), convert(source, option))
    return key
