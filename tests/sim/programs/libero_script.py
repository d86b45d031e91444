"""Written for LIBERO, and run on both it and ours: libero_script.py OUT.npz [frames]."""

import os
import sys

import numpy as np
from libero.libero import benchmark, get_libero_path
from libero.libero.envs import OffScreenRenderEnv

frames = "frames" in sys.argv
suite = benchmark.get_benchmark_dict()["libero_goal"]()
task = suite.get_task(7)
starts = suite.get_task_init_states(7)
cameras = {"use_camera_obs": False}
if frames:
    cameras = {
        "camera_names": ["agentview", "robot0_eye_in_hand", "frontview"],
        "camera_heights": [256, 192, 256],
        "camera_widths": [256, 256, 160],
        "camera_depths": True,
        "camera_segmentations": "instance",
    }
np.random.seed(5)
bddl = os.path.join(get_libero_path("bddl_files"), task.problem_folder, task.bddl_file)
env = OffScreenRenderEnv(bddl_file_name=bddl, **cameras)
record = {"language": [task.language, env.language_instruction, env.problem_name, *env.obj_of_interest]}
rng = np.random.default_rng(0)


def note(name, obs):
    record[f"{name}/keys"] = list(obs)
    record.update({f"{name}/{key}": value for key, value in obs.items()})
    record[f"{name}/state"] = env.get_sim_state()
    record[f"{name}/success"] = env.check_success()
    record[f"{name}/rotation"] = env.robots[0].controller.ee_ori_mat.copy()
    record[f"{name}/stove"] = env.sim.data.get_body_xpos("flat_stove_1_main").copy()


def move(name, steps):
    for _ in range(steps):
        obs, reward, done, _ = env.step(rng.uniform(-1, 1, 7).tolist())
    record[f"{name}/outcome"] = [reward, done]
    note(name, obs)


if not frames:
    note("unseeded", env.reset())
    move("after a reset alone", 3)
env.seed(3)
env.reset()
note("start", env.set_init_state(starts[4]))
move("moved", 4)
if not frames:
    state = env.get_sim_state()
    state[1 + env.sim.model.get_joint_qpos_addr("flat_stove_1_button")] = 1.0
    note("turned on", env.set_init_state(state))
    move("after success", 3)
    env.sim.data.qpos[0] += 0.1
    env.sim.forward()
    move("written to", 2)
model = env.sim.model
record["planes"] = model.stat.extent * np.array([model.vis.map.znear, model.vis.map.zfar])
record["camera"] = env.sim.data.cam_xpos[model.camera_name2id("robot0_eye_in_hand")].copy()
record["has torch"] = "torch" in sys.modules
env.close()
np.savez(sys.argv[1], **record)
