"""Small random checkpoints that lerobot itself writes, and what lerobot's own pipeline does with them."""

import json
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from lerobot.processor import PolicyProcessorPipeline
from lerobot.processor.env_processor import LiberoProcessorStep
from scipy.spatial.transform import Rotation
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    PreTrainedTokenizerFast,
    SmolVLMConfig,
    SmolVLMForConditionalGeneration,
    SmolVLMImageProcessor,
    SmolVLMProcessor,
    SmolVLMVideoProcessor,
)

from vla_rl.types import Observation

SIDE, CHUNK = 32, 6
_MARKERS = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
_WORDS = "open the drawer pick up black bowl between plate and ramekin place it on Task State Action : ; , - \n"
_VOCABULARY = ["<pad>", "<unk>", *_MARKERS.values(), "<image>", *_WORDS.split(" "), *map(str, range(256))]
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@contextmanager
def small_pi():
    """lerobot hard-codes the pi models' sizes. This changes only those, for its loader and for ours."""

    def gemma(variant):
        width = {"gemma_2b": 24, "gemma_300m": 16}[variant]
        return modeling_pi0.GemmaConfig(width, depth=2, mlp_dim=32, num_heads=8, num_kv_heads=1, head_dim=4)

    def paligemma(config, build=modeling_pi0.PaliGemmaForConditionalGenerationWithPiGemma):
        config.vision_config.update(_TOWER | {"projection_dim": config.text_config.hidden_size})
        config.text_config.vocab_size = len(_VOCABULARY)
        return build(config)

    def expert(config, build=modeling_pi0.PiGemmaForCausalLM):
        config.vocab_size = len(_VOCABULARY)
        return build(config)

    small = {"PaliGemmaForConditionalGenerationWithPiGemma": paligemma, "PiGemmaForCausalLM": expert}
    with ExitStack() as stack:
        for module in (modeling_pi0, modeling_pi05):
            stack.enter_context(mock.patch.multiple(module, get_gemma_config=gemma, **small))
        yield


def save_backbone(folder):
    """A SmolVLM. Its tokenizer serves the pi models too."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Punctuation()]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", extra_special_tokens=_MARKERS
    )
    SmolVLMProcessor(SmolVLMImageProcessor(), tokenizer, SmolVLMVideoProcessor()).save_pretrained(folder)
    text = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 5, "head_dim": 8}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(_VOCABULARY), "pad_token_id": 0}
    vision = _TOWER | {"image_size": 48, "patch_size": 12}
    config = SmolVLMConfig(text_config=text, vision_config=vision, scale_factor=2, pad_token_id=0, image_token_id=4)
    SmolVLMForConditionalGeneration(config).save_pretrained(folder)
    return folder


def save_policy(folder, kind, backbone, cameras=("image", "image2"), renamed=None, dataset="lerobot/libero", **fields):
    features = {f"observation.images.{name}": PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)) for name in cameras}
    features["observation.state"] = PolicyFeature(FeatureType.STATE, (8,))
    if kind == "smolvla":
        own = {"vlm_model_name": str(backbone), "num_vlm_layers": 2, "resize_imgs_with_padding": (48, 48)}
        own["num_steps"] = 3
    else:
        own = {"text_tokenizer_name": str(backbone), "image_resolution": (28, 28), "num_inference_steps": 3}
    own |= {"chunk_size": CHUNK, "n_action_steps": 4, "max_state_dim": 10, "max_action_dim": 10, "device": "cpu"}
    action = {"action": PolicyFeature(FeatureType.ACTION, (7,))}
    config = make_policy_config(kind, input_features=features, output_features=action, **own | fields)
    torch.manual_seed(0)
    policy = get_policy_class(kind)(config)
    for parameter in policy.parameters():  # fresh weights are so small, or zero, that most inputs would not matter
        parameter.data += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5)
    policy.save_pretrained(folder)
    before, after = make_pre_post_processors(config, dataset_stats=_statistics())
    before.steps[0].rename_map = renamed or {}
    before.save_pretrained(folder)
    after.save_pretrained(folder)
    (folder / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": dataset}}))
    return folder


def _statistics():
    def around(mean, std):
        mean, std = torch.tensor(mean), torch.tensor(std)
        return {"mean": mean, "std": std, "q01": mean - 2 * std, "q99": mean + 2 * std, "count": torch.tensor([9])}

    return {
        "observation.state": around([0, 0.1, 1, 3, -0.1, 0.1, 0.02, -0.02], [0.1, 0.1, 0.2, 0.2, 0.4, 0.2, 0.02, 0.02]),
        "action": around([0.1, 0, -0.1, 0, 0.01, 0, -0.1], [0.3, 0.4, 0.5, 0.04, 0.06, 0.08, 0.9]),
    }


def scene(texts):
    """One moment, as lerobot's LIBERO environment reports it and as ours does."""
    rng, rows = np.random.default_rng(0), len(texts)
    official = rng.integers(256, size=(2, rows, SIDE, SIDE, 3), dtype=np.uint8)  # upside down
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
