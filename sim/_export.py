"""Turn a live official environment into a scene bundle. Runs inside a `Worker`."""

import json
import xml.etree.ElementTree as ET
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl._support.errors import UserError
from vla_rl._support.files import exclusive
from vla_rl.sim import _libero
from vla_rl.sim._assets import package_dir
from vla_rl.sim._bundle import bundle_path, write_arrays
from vla_rl.sim._render.export import export_visuals
from vla_rl.sim.tasks import Task

_MUST_MATCH = ("body_mass", "body_inertia", "body_ipos", "body_iquat", "body_invweight0", "dof_invweight0", "site_pos")


class Exporter:
    def __init__(self, assets: Path) -> None:
        _libero.import_libero(assets, opengl=False)
        self._roots = {"@assets@": str(assets), "@robosuite@": str(package_dir("robosuite"))}

    def export(self, task: Task) -> None:
        path = bundle_path(task)
        with exclusive(path):
            if not path.exists():  # another process may have built it while this one waited
                wrapper = _libero.make_env(task)
                write_arrays(path, self._arrays(task, wrapper.env))
                wrapper.close()

    def _arrays(self, task: Task, env: Any) -> dict[str, np.ndarray]:
        env.visualize(dict.fromkeys(env._visualizations, False))  # as a reset does: hides the marker sites
        full, xml = env.sim.model._model, env.model.get_xml()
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
            "goal": [_goal_term(env, *term) for term in env.parsed_problem["goal_state"]],
            "joint_draws": [_joint_draw(env, sampler) for sampler in env.object_property_initializers],
            "placements": _placements(env),
            "visuals": export_visuals(env),
        }
        binary = np.empty(mujoco.mj_sizeModel(model), np.uint8)
        mujoco.mj_saveModel(model, None, binary)
        for marker, root in self._roots.items():
            xml = xml.replace(root, marker)
        return _portable(stripped, model) | {
            "model": binary,
            "starts": _libero.official_starts(task) if task.suite else np.empty((0, 1 + model.nq + model.nv)),
            "meta": np.frombuffer(json.dumps(meta, default=lambda value: value.tolist()).encode(), np.uint8),
            "xml": np.frombuffer(xml.encode(), np.uint8),
        }


def _physics_only(xml: str) -> ET.Element:
    """The scene without what only the eye needs. Bodies, joints and sites keep their ids."""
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
        assert np.array_equal(getattr(model, field), getattr(full, field)), f"stripping changed {field}"
    return model


def _portable(root: ET.Element, model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """The XML and its mesh files, with nothing left for another version to infer. It changes `root`."""
    arrays = {}
    for index, mesh in enumerate(root.iter("mesh")):
        file = Path(mesh.attrib["file"])
        mesh.set("file", name := f"mesh_{index}{file.suffix}")
        arrays[name] = np.frombuffer(file.read_bytes(), np.uint8)
    for index, body in enumerate(root.iter("body"), 1):  # both count depth first
        own = model.body(index)
        assert body.get("name", "") == own.name
        body[:] = [child for child in body if child.tag != "inertial"]
        fields = {"pos": own.ipos, "quat": own.iquat, "mass": own.mass, "diaginertia": own.inertia}
        ET.SubElement(body, "inertial", {key: " ".join(map(repr, value.tolist())) for key, value in fields.items()})
    for compiler in root.iter("compiler"):
        compiler.attrib |= {"inertiafromgeom": "false", "meshdir": ""}
    return arrays | {"portable": np.frombuffer(ET.tostring(root), np.uint8)}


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
    """The object that `name`, an object or one of its regions, belongs to, and the ids of the joints that it means."""
    site = env.object_sites_dict.get(name)
    owner = env.get_object(site.parent_name if site else name)
    joints = (site or owner).joints if site or owner else None
    return owner, [env.sim.model._model.joint(joint).id for joint in joints or []]


def _goal_term(env: Any, kind: str, subject: str, target: str | None = None) -> dict[str, Any]:
    text = f"The goal ({kind} {subject}{f' {target}' if target else ''})"
    if target is None:
        return _joint_term(env, kind, subject) or _refuse(
            f"{text} needs a fixture, or a region of one, that can {kind}."
        )
    if subject not in env.objects_dict:
        _refuse(f"{text} must name a movable object first.")
    if site := env.object_sites_dict.get(target):
        return {
            "kind": f"{kind}_site",
            "object": subject,
            "site": env.sim.model.site_name2id(target),
            "size": site.size,
            "target": site.parent_name,  # None for a zone of the table
            "lid": _joint_term(env, "open", target) or _joint_term(env, "open", site.parent_name),
        }
    if kind == "in" or target not in env.obj_body_id:
        _refuse(f"{text} needs a region that exists in the scene, such as basket_1_contain_region.")
    return {"kind": "on_object", "object": subject, "target": target}


def _joint_term(env: Any, kind: str, name: str) -> dict[str, Any] | None:
    """The predicate as `sign * (q - threshold) > 0`, or None where `name` has no such joint."""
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


def _refuse(message: str) -> Any:
    raise UserError(message)


def _joint_draw(env: Any, sampler: Any) -> dict[str, Any]:
    addresses = env.sim.model._model.jnt_qposadr[_joints(env, sampler.name)[1]]
    return {"qpos": addresses, "range": sampler.joint_ranges}


def _placements(env: Any) -> list[dict[str, Any]]:
    """LIBERO's samplers as data, in the order in which they draw."""
    groups = (
        env.placement_initializer,
        env.conditional_placement_initializer,
        env.conditional_placement_on_objects_initializer,
    )
    rules = []
    for group in groups:
        for sampler, arguments in zip(group.samplers.values(), group.sample_args.values(), strict=True):
            kind, arguments = type(sampler).__name__, arguments or {}
            rotation = sampler.rotation
            site = arguments.get("site_name")
            rules.append(
                {
                    "object": sampler.mujoco_objects[0].name,
                    "reference": arguments.get("reference"),
                    "site": env.sim.model.site_name2id(site) if site else None,
                    "inside": kind == "InSiteRegionRandomSampler",
                    "ranges": list(zip(sampler.x_ranges, sampler.y_ranges, strict=True)),
                    "turns": list(
                        (rotation if isinstance(rotation, dict) else {sampler.rotation_axis: rotation}).items()
                    ),
                    "scalar_first": kind == "MultiRegionRandomSampler",
                    "keep_in_range": sampler.ensure_object_boundary_in_range,
                    "keep_apart": sampler.ensure_valid_placement,
                    "origin": np.add(sampler.reference_pos, [0, 0, 0.0]),
                    "lift": sampler.z_offset,
                }
            )
    return rules
