"""List what the official cameras can see, and put its meshes and textures in the shared store."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim._render import meshes, textures
from vla_rl.sim._scenes.bundle import scene_dir, write_arrays

_GEOM = mujoco.mjtGeom
_TEXTURE = mujoco.mjtTexture
_MESH_TEXTURE_SIZE = 1024  # objects' finer levels take 200 MB a scene, and frames up to 512 px hardly sample them
_ANY_TEXTURE_SIZE = 1 << 14
_SKY_METRES = 100.0


def store_path(key: str) -> Path:
    """Return where the mesh or texture with this key is cached."""
    return scene_dir() / "store" / f"{key}.npz"


def export_visuals(env: Any) -> dict[str, Any]:
    """Return a bundle's `visuals`: the `shapes`, the stoves' `lamps`, each site's alpha, and the `near` plane in m."""
    model = env.sim.model._model
    lamps = _lamps(env)
    lamp_sites = list(lamps)
    site_alpha = model.site_rgba[:, 3].copy()
    model.site_rgba[lamp_sites, 3] = 1  # so that MuJoCo lists them
    options = mujoco.MjvOption()
    options.geomgroup[0] = 0  # hides the collision geoms
    scene = mujoco.MjvScene(model, maxgeom=2000)
    mujoco.mjv_updateScene(
        model, env.sim.data._data, options, None, mujoco.MjvCamera(), mujoco.mjtCatBit.mjCAT_ALL, scene
    )

    hand = model.site_bodyid[env.robots[0].eef_site_id]
    foreground = {model.body_rootid[body] for body in (*env.obj_body_id.values(), hand)}
    shapes = []
    has_mirror = False
    for geom in scene.geoms[: scene.ngeom]:
        if geom.rgba[3] <= 0:
            continue
        shape = _shape(model, geom)
        if geom.objtype == mujoco.mjtObj.mjOBJ_SITE and geom.objid in lamps:
            shape["lamp"] = lamp_sites.index(geom.objid)
        shape["backdrop"] = shape["texture_id"] >= 0 and model.body_rootid[shape["body"]] not in foreground
        is_flat = geom.type in (_GEOM.mjGEOM_BOX, _GEOM.mjGEOM_PLANE)
        if geom.reflectance > 0 and is_flat and geom.rgba[3] >= 0.995 and not has_mirror:  # MuJoCo allows one mirror
            shape["reflectance"] = geom.reflectance
            has_mirror = True
        shapes.append(shape)
    skies = np.flatnonzero(model.tex_type == _TEXTURE.mjTEXTURE_SKYBOX)
    if len(skies):
        shapes.append(_sky(model, skies[0]))
    return {
        "shapes": shapes,
        "lamps": list(lamps.values()),
        "site_alpha": site_alpha,
        "near": model.vis.map.znear * model.stat.extent,
    }


def _lamps(env: Any) -> dict[int, dict[str, Any]]:
    """Return the stoves' burners, by site. One shows while its knob, at `qpos`, has reached `threshold`."""
    model = env.sim.model._model
    lamps = {}
    for name in env.visualization_sites_list:
        stove = env.get_object(name)
        for site_name, _ in stove.object_properties["vis_site_names"].values():
            site = model.site(site_name).id
            lamps[site] = {
                "site": site,
                "qpos": int(model.joint(stove.joints[0]).qposadr[0]),
                "threshold": min(stove.object_properties["articulation"]["default_turnon_ranges"]),
            }
    return lamps


def _shape(model: mujoco.MjModel, geom: mujoco.MjvGeom) -> dict[str, Any]:
    prefix = "site" if geom.objtype == mujoco.mjtObj.mjOBJ_SITE else "geom"
    body, position, quat = (getattr(model, f"{prefix}_{field}")[geom.objid] for field in ("bodyid", "pos", "quat"))
    is_mesh = geom.type == _GEOM.mjGEOM_MESH
    size = geom.size.astype(float)
    scale = np.ones(3)
    if is_mesh:
        soup = meshes.mesh_soup(model, geom.dataid // 2)
    elif geom.type == _GEOM.mjGEOM_PLANE:
        soup = meshes.plane_soup(size)
    else:
        soup = meshes.unit_soup(geom.type, size)
        scale = size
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
    """Return a huge box seen from inside, lit by itself, and tipped so that the sky map's +y is up."""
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
        max_size = _MESH_TEXTURE_SIZE if is_mesh else _ANY_TEXTURE_SIZE
        shape["texture"] = _store(model.tex(texture).data, max_size, textures.pyramid)
    return shape


def _store(source: np.ndarray, option: Any, convert: Callable[[np.ndarray, Any], dict[str, np.ndarray]]) -> str:
    """Put `convert(source, option)` into the store unless it is there, and return its key."""
    digest = hashlib.sha256(f"{source.shape} {option}".encode())
    digest.update(np.ascontiguousarray(source).data)
    key = digest.hexdigest()[:24]
    if not store_path(key).exists():  # two processes may both write it; the content is the same
        write_arrays(store_path(key), convert(source, option))
    return key
