"""Film two policies on one official start, side by side, as a GIF: python scripts/film.py BEFORE AFTER FILE.gif"""

import sys
from contextlib import closing

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vla_rl.checkpoint import load_policy
from vla_rl.rollout import Replay, collect
from vla_rl.sim.env import LiberoEnv
from vla_rl.types import EpisodeSpec

SPEC = EpisodeSpec(task=0, seed=0, start=0)
MAX_STEPS = 160
STRIDE = 3  # steps in a frame of the film, which then plays at 1.5 times the true speed


def film(policy, scene, title):
    """Play at the policy's own image size, and replay the actions at 256 px."""
    with closing(LiberoEnv(**scene, image_size=policy.image_size, max_steps=MAX_STEPS)) as env:
        (episode,) = collect(env, policy, [SPEC], greedy=True)
    with closing(LiberoEnv(**scene, cameras=["agentview"], max_steps=len(episode.executed))) as env:
        (replayed,) = collect(env, Replay({SPEC.seed: episode.executed}), [SPEC], keep_images=True)
    frames = [Image.fromarray(frame) for frame in replayed.images["agentview"][::STRIDE]]
    caption = f"{title}: {'succeeds' if episode.success else 'fails'}"
    for frame in frames:
        ImageDraw.Draw(frame).text((8, 232), caption, font=ImageFont.load_default(16), stroke_width=2, stroke_fill=0)
    return frames


if __name__ == "__main__":
    before, after = (load_policy(path) for path in sys.argv[1:3])
    films = [film(before, after.trained_on, "Before RL"), film(after, after.trained_on, "After RL")]
    length = max(map(len, films))
    joined = [np.hstack([frames[min(index, len(frames) - 1)] for frames in films]) for index in range(length)]
    palette = Image.fromarray(np.vstack(joined[::8])).quantize(128)
    first, *rest = (Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in joined)
    first.save(sys.argv[3], save_all=True, append_images=rest, duration=100, loop=0, optimize=True)
