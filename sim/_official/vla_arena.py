"""Import VLA-Arena in LIBERO's place. Call this module only inside a `Worker`.

It is written for robosuite 1.5, and gets 1.4 under the names that it asks for. So its scenes, objects and predicates
are its own, and the arm and its controller are LIBERO's.
"""

import importlib
import itertools
import sys
from typing import Any

import numpy as np

ENVS = "vla_arena.vla_arena.envs"


def import_envs() -> None:
    """Import its environments, from a package that can be found already, and offer them as LIBERO's."""
    import robosuite
    import robosuite.controllers
    import robosuite.robots

    def load_controller(robot: str) -> dict[str, Any]:
        return robosuite.load_controller_config(default_controller="OSC_POSE")

    robosuite.load_composite_controller_config = load_controller
    robosuite.robots.FixedBaseRobot = robosuite.robots.SingleArm
    # It imports these two, and never calls them.
    robosuite.controllers.load_part_controller_config = None
    robosuite.controllers.composite_controller_factory = None

    envs = importlib.import_module(ENVS)
    for robot in (envs.MountedPanda, envs.OnTheGroundPanda):  # 1.5 has one of these for each arm
        robot.default_gripper = "PandaGripper"
        robot.default_controller_config = "default_panda"
    # Unlike LIBERO's, this sampler does not act on that argument.
    sampler = importlib.import_module(f"{ENVS}.regions.base_region_sampler").InSiteRegionRandomSampler
    sampler.ensure_valid_placement = property(lambda _: False, lambda _, value: None)
    sys.modules["libero.libero.envs.env_wrapper"] = envs.env_wrapper


def movers(env: Any) -> list[dict[str, Any]]:
    """Return each object that moves by itself, with its weld, and with what stops it."""
    model = env.sim.model._model
    costs = env.parsed_problem.get("cost_state", [])
    found = []
    for weld, mover in enumerate(env.parsed_problem.get("moving_objects", [])):
        name = mover["name"]
        joint = model.joint(env.objects_dict[name].joints[-1])
        assert model.eq_obj1id[weld] == env.obj_body_id[name]
        assert model.eq_data[weld].tolist() == [0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1], "it is welded with no offset"
        found.append(
            {
                "name": name,
                "qpos": joint.qposadr[0],
                "dof": joint.dofadr[0],
                "softness": np.r_[model.eq_solref[weld], model.eq_solimp[weld]],
                "stopped_by": [cost[1] for cost in costs if cost[0] == "incontact" and cost[2] == name],
                "stopped_by_fingers": ["checkgrippercontact", name] in costs,
            }
        )
    return found


def path(env: Any, mover: int, start: np.ndarray, steps: int) -> np.ndarray:
    """Return the poses [steps, 7] that its own generator gives. A path that ends keeps its last pose."""
    motion = env.parsed_problem["moving_objects"][mover]
    env.object_original_pos[motion["name"]] = start[:3]
    env.object_original_quat[motion["name"]] = start[3:]
    poses = np.array([np.r_[pose] for pose in itertools.islice(env._set_mocap_motion_generator(motion), steps)])
    poses[:, 3:] /= np.linalg.norm(poses[:, 3:], axis=1, keepdims=True)
    return np.pad(poses, ((0, steps - len(poses)), (0, 0)), "edge")
