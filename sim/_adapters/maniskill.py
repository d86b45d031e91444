"""ManiSkill 3: one scene for each row on its CPU back end, or all rows in one on a GPU."""

import shutil
from typing import Any

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv

from vla_rl._support.errors import UserError, check_choice, require
from vla_rl._support.ranks import local_rank


def make(task: str, rows: int, views: list[str], size: int, settings: dict[str, Any]) -> VectorEnv:
    """Return the vector environment for `task`. `settings` go to `gymnasium.make`."""
    require("mani_skill", "maniskill")
    import mani_skill.envs  # noqa: F401 - registers the tasks
    from mani_skill.utils.registration import REGISTERED_ENVS
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    check_choice("ManiSkill task", task, REGISTERED_ENVS)
    arguments: dict[str, Any] = {
        "sim_backend": "physx_cpu",
        "control_mode": "pd_ee_delta_pose",
        "obs_mode": "state_dict+rgb" if views else "state_dict",
        "reward_mode": "normalized_dense",
        "sensor_configs": {"width": size, "height": size},
        **settings,
    }
    on_cpu = "cpu" in arguments["sim_backend"]
    if not on_cpu and ":" not in arguments["sim_backend"]:  # or every rank would simulate and draw on the first GPU
        arguments["sim_backend"] += f":{local_rank()}"
        arguments.setdefault("render_backend", f"cuda:{local_rank()}")
    if not shutil.which("nvidia-smi"):  # ManiSkill would fall back to this too, with a warning for each row
        arguments.setdefault("render_backend", "cpu")
    try:
        if on_cpu:
            env: Any = SyncVectorEnv([lambda: CPUGymWrapper(gymnasium.make(task, num_envs=1, **arguments))] * rows)
        else:
            env = ManiSkillVectorEnv(gymnasium.make(task, num_envs=rows, **arguments))
    except (AssertionError, NotImplementedError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        remedy = "It needs Vulkan: a GPU's, or Mesa 24.3 or later." if "device" in cause else "Check env.settings."
        raise UserError(f"ManiSkill cannot make {task} ({cause}). {remedy}") from None
    scene = env.envs[0].unwrapped if on_cpu else env.base_env
    steps = arguments.get("max_episode_steps") or REGISTERED_ENVS[task].max_episode_steps
    env.metadata = env.metadata | {"render_fps": scene.control_freq, "max_steps": steps, "actions": scene.control_mode}
    return env
