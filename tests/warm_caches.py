"""Fill the caches that most tests need. Otherwise each test process compiles the same kernels at the same time."""

from contextlib import closing

from vla_rl.policies import Mini
from vla_rl.rollout import collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import EpisodeSpec

# Scenes that are built together share their meshes, and take a third of the time. A test builds any that is not here.
SCENES = {
    "libero_object": (0,),
    "libero_spatial": (0, 2, 4, 5),
    "libero_goal": (0, 1, 3, 5, 7),
    "libero_10": (0, 2, 3, 9),
    "libero_90": (0, 39),
}

tasks = [f"{suite}/{number}" for suite, numbers in SCENES.items() for number in numbers]
with closing(LiberoEnv(tasks=tasks, image_size=32)) as env:
    collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, start=0)])
Mini(["go"])  # downloads its text encoder
