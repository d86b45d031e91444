"""Your own progress model: each frame gets the progress of the likest frame in a successful example.

    python examples/own_progress_model.py [OUT]

That records three episodes, and scores each by another. From the command line, in this folder:

    vla-rl progress audit model._target_=own_progress_model.NearestFrame
    vla-rl train policy=runs/cloned reward=milestones reward.model._target_=own_progress_model.NearestFrame \\
        reward.examples=runs/demos
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from vla_rl import assess
from vla_rl.demos import record_demos
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert


class NearestFrame:
    """Compares raw pixels, so it needs a fixed camera and a scene that hardly varies."""

    image_size = 32  # frames arrive resized to this
    shots = 1  # so each clip comes with one example
    example_frames = 30

    def progress(self, clip, instruction):
        (example,) = clip.examples
        frames = clip.frames.astype(np.float32)  # [T, h, w, 3]
        known = example.clip.frames.astype(np.float32)  # [E, h, w, 3]
        distances = np.abs(frames[:, None] - known).mean((2, 3, 4))  # [T, E]
        return example.progress[distances.argmin(1)]


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own-progress-model")
    make_env = partial(LiberoEnv, num_envs=3, tasks=["libero_object/0"], cameras=["agentview"], image_size=32)
    record_demos(ScriptedExpert(), make_env, out / "videos", episodes=3)
    assess.score(NearestFrame(), out / "videos", out / "scores")
