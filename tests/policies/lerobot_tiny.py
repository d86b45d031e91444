"""What lerobot's own pipeline does with a checkpoint. A test module that imports this is skipped without lerobot."""

# ruff: noqa: E402
import gc
import importlib.util
import os

import pytest

if os.environ.get("VLA_RL_TEST_LEROBOT") != "required" and not importlib.util.find_spec("lerobot"):
    pytest.skip("lerobot is not installed: run scripts/setup-lerobot, and use its pytest", allow_module_level=True)

gc.disable()  # lerobot imports every one of its models, and each collection would walk them all again
import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.processor import PolicyProcessorPipeline
from lerobot.processor.env_processor import LiberoProcessorStep
from scipy.spatial.transform import Rotation
from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

from vla_rl._gpu_check import lerobot_models as models
from vla_rl.types import Observation

gc.freeze()
gc.enable()


def save_backbone(folder):
    """A SmolVLM with weights, which lerobot's loader reads before it replaces them."""
    models.write_backbone(folder)
    SmolVLMForConditionalGeneration(SmolVLMConfig.from_pretrained(folder)).save_pretrained(folder)
    return folder


def scene(texts, side=models.SMALL_SIDE):
    """One moment, as lerobot's LIBERO environment reports it and as ours does."""
    rng, rows = np.random.default_rng(0), len(texts)
    official = rng.integers(256, size=(2, rows, side, side, 3), dtype=np.uint8)  # upside down
    position, fingers = rng.normal([0, 0.1, 1], 0.1, (rows, 3)), rng.uniform(0, 0.04, (rows, 1)) * [1, -1]
    turn = rng.normal([3, 0, 0], 0.1, (rows, 3))
    arm = {"eef": {"pos": position, "quat": Rotation.from_rotvec(turn).as_quat()}, "gripper": {"qpos": fingers}}
    theirs = {"pixels": {"image": official[0], "image2": official[1]}, "robot_state": arm}
    frames = {"agentview": official[0, :, ::-1], "wrist": official[1, :, ::-1]}
    keys = np.array([[7, row] for row in range(rows)])
    return theirs, Observation(frames, np.c_[position, turn, fingers].astype(np.float32), texts, keys)


class Reference:
    """lerobot's loader and pipeline, with nothing of ours."""

    def __init__(self, folder):
        config = PreTrainedConfig.from_pretrained(folder)
        self.policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True).eval()
        self._before, self._after = make_pre_post_processors(config, str(folder))

    def batch(self, raw, texts, **more):
        batch = PolicyProcessorPipeline([LiberoProcessorStep()])(preprocess_observation(raw) | {"task": texts})
        return self._before(batch | more)

    def act(self, raw, obs):
        """The actions that it would play, from each row's keyed noise."""
        config = self.policy.config
        shape = (config.chunk_size, config.max_action_dim)
        noise = torch.tensor(np.array([np.random.default_rng(key).normal(size=shape) for key in obs.keys.tolist()]))
        chunk = self.policy.predict_action_chunk(self.batch(raw, obs.instruction), noise=noise.float())
        return self._after(chunk)[:, : config.n_action_steps].numpy()
