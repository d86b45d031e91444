"""Turn a live official environment into a scene bundle. Runs inside a `Worker`.

A bundle's `meta` holds:

| Key | Value |
|---|---|
| `home` | The arm's and fingers' nine joint positions at a reset |
| `grip_site`, `hand_body` | MuJoCo's ids |
| `fingers` | The geoms' names for the left finger, and for the right |
| `objects` | By name: `body`, `qpos` (its joint's address; None for a fixture), `geoms`, `radius`, `bottom`, `top` |
| `goal` | Its terms: see `_goal_term` and `_joint_term` |
| `logic` | Only for a goal that is more than all of its terms: see `_logic.py` |
| `joint_draws`, `placements` | What a reset draws, in order |
| `movers` | Objects that move by themselves: see `_official/vla_arena.py` |
| `visuals` | See `_render/export.py` |
"""

import json
import xml.etree.ElementTree as ET
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl._support.errors import UserError
from vla_rl._support.files import exclusive
from vla_rl.sim._official import libero, vla_arena
from vla_rl.sim._render.export import export_visuals
from vla_rl.sim._scenes import bddl
from vla_rl.sim._scenes.assets import package_dir
from vla_rl.sim._scenes.bundle import bundle_path, write_arrays
from vla_rl.sim._scenes.goal_words import CONNECTIVES, LIBERO_PREDICATES
from vla_rl.sim.tasks import Task

_MUST_MATCH = ("body_mass", "body_inertia", "body_ipos", "body_iquat", "body_invweight0", "dof_invweight0", "site_pos")


class Exporter:
    """Builds bundles, one task after another."""

    def __init__(self, assets: Path, fork: str | None) -> None:
        if fork:
            libero.import_fork(Path(fork), opengl=False)
        else:
            libero.import_libero(assets, opengl=False)
        self._roots = {"@assets@": str(assets), "@robosuite@": str(package_dir("robosuite"))}

    def export(self, task: Task) -> None:
        """Write the task's bundle into the cache."""
        path = bundle_path(task)
        with exclusive(path):
            if not path.exists():  # another process may have built it while this one waited
                wrapper = libero.make_env(task)
                write_arrays(path, self._arrays(task, wrapper.env))
                wrapper.close()

    def _arrays(self, task: Task, env: Any) -> dict[str, np.ndarray]:
        env.visualize(dict.fromkeys(env._visualizations, False))  # as a reset does: hides the marker sites
        full = env.sim.model._model
        xml = env.model.get_xml()
        stripped = _physics_only(xml)
        model = _compile_like(stripped, full)
        robot = env.robots[0]
        assert list(robot._ref_joint_pos_indexes + robot._ref_gripper_joint_pos_indexes) == list(range(9))
        bodies = env.fixtures_dict | env.objects_dict
        meta = {
            "home": [*robot.init_qpos, *robot.gripper.init_qpos],
            "grip_site": robot.eef_site_id,
            "hand_body": full.body(robot.robot_model.eef_name).id,
            "fingers": [robot.gripper.important_geoms[side] for side in ("left_finger", "right_finger")],
            "objects": {name: _object(env, name, body) for name, body in bodies.items()},
            **_goal(env, task),
            "joint_draws": [_joint_draw(env, sampler) for sampler in env.object_property_initializers],
            "placements": _placements(env),
            "movers": vla_arena.movers(env),
            "visuals": export_visuals(env),
        }
        binary = np.empty(mujoco.mj_sizeModel(model), np.uint8)
        mujoco.mj_saveModel(model, None, binary)
        for marker, root in self._roots.items():
            xml = xml.replace(root, marker)
        starts = libero.official_starts(task) if task.bddl is None else np.empty((0, 1 + model.nq + model.nv))
        return {
            **_portable(stripped, model),
            "model": binary,
            "starts": starts,
            "meta": np.frombuffer(json.dumps(meta, default=lambda value: value.tolist()).encode(), np.uint8),
            "xml": np.frombuffer(xml.encode(), np.uint8),
        }


def _physics_only(xml: str) -> ET.Element:
    """Return the scene without what only the eye needs. Bodies, joints and sites keep their ids."""
    root = ET.fromstring(xml)
    for parent in list(root.iter()):
        for child in list(parent):
            child.attrib.pop("material", None)
            inert = child.tag == "geom" and child.get("contype") == child.get("conaffinity") == "0"
            massless = child.get("group", "0") != "0"  # robosuite takes inertia from group 0 alone
            if (inert and massless) or child.tag in ("texture", "material", "sensor", "size"):
                parent.remove(child)
    used = {geom.get("mesh") for geom in root.iter("geom")}
    for assets in root.findall("asset"):
        assets[:] = [mesh for mesh in assets if mesh.get("name") in used]
    ET.SubElement(root, "size", memory="64M")  # touched only as far as contacts need it
    return root


def _compile_like(root: ET.Element, full: mujoco.MjModel) -> mujoco.MjModel:
    model = mujoco.MjModel.from_xml_string(ET.tostring(root, encoding="unicode"))
    for field in _MUST_MATCH:
        own = getattr(model, field)  # the bodies that lead moving objects come last, and are only in the full one
        assert np.array_equal(own, getattr(full, field)[: len(own)]), f"stripping changed {field}"
    return model


def _portable(root: ET.Element, model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Return the XML and its mesh files, with nothing left for another version to infer. It changes `root`."""
    arrays = {}
    for index, mesh in enumerate(root.iter("mesh")):
        file = Path(mesh.attrib["file"])
        name = f"mesh_{index}{file.suffix}"
        mesh.set("file", name)
        arrays[name] = np.frombuffer(file.read_bytes(), np.uint8)
    for index, body in enumerate(root.iter("body"), 1):  # both count depth first
        own = model.body(index)
        assert body.get("name", "") == own.name
        body[:] = [child for child in body if child.tag != "inertial"]
        fields = {"pos": own.ipos, "quat": own.iquat, "mass": own.mass, "diaginertia": own.inertia}
        ET.SubElement(body, "inertial", {key: " ".join(map(repr, value.tolist())) for key, value in fields.items()})
    for compiler in root.iter("compiler"):
        compiler.attrib |= {"inertiafromgeom": "false", "meshdir": ""}
    arrays["portable"] = np.frombuffer(ET.tostring(root), np.uint8)
    return arrays


def _object(env: Any, name: str, body: Any) -> dict[str, Any]:
    model = env.sim.model._model
    fixture = name in env.fixtures_dict
    return {
        "body": env.obj_body_id[name],
        "qpos": None if fixture else int(model.joint(body.joints[-1]).qposadr[0]),
        "geoms": body.contact_geoms,
        "radius": float(body.horizontal_radius),
        "bottom": float(body.bottom_offset[-1]),
        "top": float(body.top_offset[-1]),
    }


def _joints(env: Any, name: str) -> tuple[Any, list[int]]:
    """Return the object that `name`, an object or a region, belongs to, and the ids of the joints that it means."""
    site = env.object_sites_dict.get(name)
    owner = env.get_object(site.parent_name if site else name)
    part = site or owner
    if not part or not part.joints:
        return owner, []
    return owner, [env.sim.model._model.joint(joint).id for joint in part.joints]


def _goal(env: Any, task: Task) -> dict[str, Any]:
    """Return the `goal`, and its `logic` if it needs any."""
    tree = bddl.goal_of(task.bddl) if task.bddl else ["and", *env.parsed_problem["goal_state"]]
    terms: list[dict[str, Any]] = []

    def convert(form: list, is_wanted: bool) -> Any:
        if form[0] in CONNECTIVES:
            return [form[0], *(convert(part, is_wanted != (form[0] == "not")) for part in form[1:])]
        if LIBERO_PREDICATES.get(form[0]) != len(form) - 1:
            return {"words": form, "term": None}
        try:
            term = _goal_term(env, *form)
        except UserError:
            if not task.fork:
                raise
            return {"words": form, "term": None}
        terms.append(term if is_wanted else term | {"unwanted": True})
        return {"words": form, "term": len(terms) - 1}

    logic = convert(tree, is_wanted=True)
    leaves = logic[1:] if tree[0] == "and" else [logic]
    is_plain = not task.fork and all(isinstance(leaf, dict) and leaf["term"] is not None for leaf in leaves)
    return {"goal": terms} if is_plain else {"goal": terms, "logic": logic}


def _goal_term(env: Any, kind: str, subject: str, target: str | None = None) -> dict[str, Any]:
    """Return one predicate of the goal. One about an object has the kind on_object, on_site or in_site."""
    if target is None:
        term = _joint_term(env, kind, subject)
        if term is None:
            raise UserError(f"The goal ({kind} {subject}) needs a fixture, or a region of one, that can {kind}.")
        return term
    text = f"The goal ({kind} {subject} {target})"
    if subject not in env.objects_dict:
        raise UserError(f"{text} must name a movable object first.")
    site = env.object_sites_dict.get(target)
    if site:
        return {
            "kind": f"{kind}_site",
            "object": subject,
            "site": env.sim.model.site_name2id(target),
            "size": site.size,
            "target": site.parent_name,  # None for a zone of the table
            "lid": _joint_term(env, "open", target) or _joint_term(env, "open", site.parent_name),
        }
    if kind == "in" or target not in env.obj_body_id:
        raise UserError(f"{text} needs a region that exists in the scene, such as basket_1_contain_region.")
    return {"kind": "on_object", "object": subject, "target": target}


def _joint_term(env: Any, kind: str, name: str) -> dict[str, Any] | None:
    """Return the predicate as `sign * (q - threshold) > 0`, or None where `name` has no such joint."""
    owner, joints = _joints(env, name)
    ranges = getattr(owner, "object_properties", {}).get("articulation", {})
    span = ranges.get(f"default_{kind}_ranges")
    if not span or not joints or owner.name not in env.fixtures_dict:
        return None
    active = ranges.get("default_open_ranges") or ranges["default_turnon_ranges"]
    sign = np.sign(sum(active)) * (1 if kind in ("open", "turnon") else -1)
    threshold = min(span) if sign > 0 else max(span)
    if kind == "turnon":  # the one comparison in LIBERO that includes its bound
        threshold = np.nextafter(threshold, -np.inf)
    return {"kind": kind, "target": owner.name, "joints": joints, "sign": sign, "threshold": threshold}


def _joint_draw(env: Any, sampler: Any) -> dict[str, Any]:
    addresses = env.sim.model._model.jnt_qposadr[_joints(env, sampler.name)[1]]
    return {"qpos": addresses, "range": sampler.joint_ranges}


def _placements(env: Any) -> list[dict[str, Any]]:
    """Return LIBERO's samplers as data, in the order in which they draw."""
    groups = (
        env.placement_initializer,
        env.conditional_placement_initializer,
        env.conditional_placement_on_objects_initializer,
    )
    rules = []
    for group in groups:
        for sampler, arguments in zip(group.samplers.values(), group.sample_args.values(), strict=True):
            rules.append(_placement_rule(env, sampler, arguments or {}))
    return rules


def _placement_rule(env: Any, sampler: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    kind = type(sampler).__name__
    site = arguments.get("site_name")
    turns = sampler.rotation if isinstance(sampler.rotation, dict) else {sampler.rotation_axis: sampler.rotation}
    return {
        "object": sampler.mujoco_objects[0].name,
        "reference": arguments.get("reference"),  # the object that it starts on or in
        "site": env.sim.model.site_name2id(site) if site else None,
        "inside": kind == "InSiteRegionRandomSampler",
        "ranges": list(zip(sampler.x_ranges, sampler.y_ranges, strict=True)),
        "turns": list(turns.items()),  # an axis, and an angle or a range of them
        "scalar_first": kind == "MultiRegionRandomSampler",  # the order of its quaternions
        "keep_in_range": sampler.ensure_object_boundary_in_range,
        "keep_apart": sampler.ensure_valid_placement,
        "origin": np.add(sampler.reference_pos, [0, 0, 0.0]),
        "lift": sampler.z_offset,
    }
