"""lerobot's networks, as the steps that RL needs apart: the vision tower, the prefix, and the expert's velocity.

Cameras that are not fed are left out of the prefix. lerobot encodes a blank frame for each and masks it, to no effect.
"""

import abc
import io
from contextlib import redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import draccus
import torch
from accelerate import init_empty_weights
from lerobot.configs import PreTrainedConfig
from lerobot.policies.common import vla_utils
from lerobot.policies.pi0.modeling_pi0 import PI0Pytorch
from lerobot.policies.pi05.modeling_pi05 import PI05Pytorch
from lerobot.policies.smolvla import smolvlm_with_expert
from lerobot.policies.smolvla.modeling_smolvla import VLAFlowMatching
from lerobot.utils.hub import split_hub_reference
from torch import Tensor, nn
from transformers import SmolVLMConfig

from vla_rl._support.errors import UserError, check_count
from vla_rl.policies._flow import Velocity
from vla_rl.policies._source import Source

_UNSUPPORTED = ("use_peft", "adapt_to_pi_aloha", "use_visual_memory", "use_proprioceptive_memory")


class Network(abc.ABC):
    steps_field: ClassVar[str]  # the config's name for the number of denoising steps
    model: Any  # lerobot's, with its parameters on the meta device at first
    expert: Any
    _language: Any  # the VLM's language model

    @property
    def vocabulary(self) -> int:
        return self._language.embed_tokens.num_embeddings

    @abc.abstractmethod
    def see(self, images: Tensor) -> Tensor:
        """From [B, cameras, 3, h, w] in [0, 1] to [B, cameras, tokens, width]."""

    @abc.abstractmethod
    def velocity(self, features: Tensor, tokens: Tensor, mask: Tensor, state: Tensor, count: int) -> Velocity:
        """Reads the prefix once. The result takes each row's `count` points side by side."""

    def use_tokenizer(self, tokenizer: Any) -> None:  # noqa: B027
        """Take what the prefix needs of it."""

    def projections(self, frozen_prefix: bool) -> list[nn.Module]:
        return [module for module in self.model.children() if isinstance(module, nn.Linear)]

    def prefix_layers(self) -> list[nn.Module]:
        """What the cache that the expert reads depends on. Of the last such layer, that is only keys and values."""
        layers = self._language.layers
        last = len(layers) - len(layers) // len(self.expert.layers)
        return [
            *layers[:last],
            layers[last].input_layernorm,
            layers[last].self_attn.k_proj,
            layers[last].self_attn.v_proj,
        ]

    def _denoiser(self, cache: Any, mask: Tensor, count: int, **others: Tensor) -> Velocity:
        if count > 1:
            cache.batch_repeat_interleave(count)
        rows = {
            name: value.repeat_interleave(count, 0) for name, value in (others | {"prefix_pad_masks": mask}).items()
        }
        step = partial(self.model.denoise_step, past_key_values=cache, **rows)
        return lambda x, t: step(x_t=x, timestep=t)


class _SmolVla(Network):
    steps_field = "num_steps"

    def __init__(self, config: Any, dtype: torch.dtype | None, backbone: str | None, horizon: int, fed: int) -> None:
        vlm = _backbone_config(backbone or config.vlm_model_name)
        # lerobot runs a backbone that it started from in bfloat16, and one that it made anew as its config says.
        dtype = dtype or (torch.bfloat16 if config.load_vlm_weights else None)
        if dtype:
            vlm.text_config.dtype = vlm.vision_config.dtype = dtype
        config.load_vlm_weights, config.use_cache = False, True
        config.chunk_size = horizon  # the expert's attention is causal, so actions that never run change nothing
        self._blanks = min(config.empty_cameras, len(config.image_features) - fed)
        # The constructor would fetch these two itself, and offer to run their remote code.
        processor = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=0, global_image_token_id=0))
        with mock.patch.multiple(smolvlm_with_expert, AutoConfig=_loader(vlm), AutoProcessor=_loader(processor)):
            self.model = VLAFlowMatching(config)
        self._trunk = self.model.vlm_with_expert
        if dtype:
            self._trunk.vlm.to(dtype)
        self._language, self.expert = self._trunk.vlm.model.text_model, self._trunk.lm_expert
        self._markers: list[int] = []  # the tokens before an image: the first also follows it

    def use_tokenizer(self, tokenizer: Any) -> None:
        if self.model.config.add_image_special_tokens:
            self._markers = tokenizer.convert_tokens_to_ids(["<fake_token_around_image>", "<global-img>"])

    def projections(self, frozen_prefix: bool) -> list[nn.Module]:
        """The state is a token of the prefix: training its projection takes a backward pass through the whole VLM."""
        return [part for part in super().projections(False) if not (frozen_prefix and part is self.model.state_proj)]

    def see(self, images: Tensor) -> Tensor:
        pixels = images.flatten(0, 1)
        if size := self.model.config.resize_imgs_with_padding:
            pixels = vla_utils.resize_with_pad(pixels, size[1], size[0], pad_value=0)
        return self._trunk.embed_image(pixels * 2 - 1).unflatten(0, images.shape[:2])

    def velocity(self, features: Tensor, tokens: Tensor, mask: Tensor, state: Tensor, count: int) -> Velocity:
        embed, scale = self._trunk.embed_language_tokens, features.shape[-1] ** 0.5
        markers = embed(tokens.new_tensor(self._markers).expand(len(tokens), -1))
        views = [*(features * features.new_tensor(scale)).unbind(1), *[features[:, 0, :0]] * self._blanks]
        seen = torch.cat([part for view in views for part in (markers, view, markers[:, :1])], 1)
        arm = self.model.state_proj(vla_utils.pad_vector(state, self.model.config.max_state_dim))
        mask = nn.functional.pad(mask, (seen.shape[1], 1), value=True)
        starts_block = torch.zeros_like(mask)
        starts_block[:, -1] = True  # frames and text do not attend to the state
        _, cache = self._trunk(
            attention_mask=vla_utils.make_att_2d_masks(mask, starts_block),
            position_ids=mask.cumsum(1) - 1,
            inputs_embeds=[torch.cat([seen, embed(tokens) * scale, arm[:, None]], 1), None],
            use_cache=True,
        )
        return self._denoiser(cache, mask, count)


class _Pi(Network):
    steps_field = "num_inference_steps"

    def __init__(self, config: Any, dtype: torch.dtype | None, backbone: str | None, horizon: int, fed: int) -> None:
        if backbone:
            raise UserError("A pi checkpoint describes its own backbone. Leave out policy.backbone.")
        config.dtype = dtype or config.dtype
        self.model = (PI0Pytorch if config.type == "pi0" else PI05Pytorch)(config)
        self._trunk = self.model.paligemma_with_expert
        self._language, self.expert = self._trunk.paligemma.model.language_model, self._trunk.gemma_expert.model
        self._language.config._attn_implementation = "eager"

    def see(self, images: Tensor) -> Tensor:
        pixels, config = images.flatten(0, 1), self.model.config
        if pixels.shape[2:] != config.image_resolution:
            pixels = vla_utils.resize_with_pad_torch(pixels, *config.image_resolution)
        return self._trunk.embed_image(pixels * 2 - 1).to(config.dtype).unflatten(0, images.shape[:2])

    def velocity(self, features: Tensor, tokens: Tensor, mask: Tensor, state: Tensor, count: int) -> Velocity:
        seen, config = features.flatten(1, 2), self.model.config
        mask = nn.functional.pad(mask, (seen.shape[1], 0), value=True)
        _, cache = self._trunk(
            attention_mask=vla_utils.prepare_attention_masks_4d(mask[:, None] & mask[:, :, None]),
            position_ids=mask.cumsum(1) - 1,
            inputs_embeds=[torch.cat([seen, self._trunk.embed_language_tokens(tokens)], 1), None],
            use_cache=True,
        )
        if config.type == "pi05":  # its state is in the prompt
            return self._denoiser(cache, mask, count)
        return self._denoiser(cache, mask, count, state=vla_utils.pad_vector(state, config.max_state_dim))


ARCHITECTURES: dict[str, Any] = {"smolvla": _SmolVla, "pi0": _Pi, "pi05": _Pi}


def read_config(source: Source) -> Any:
    fields = source.json("config.json") | {"device": "cpu", "use_amp": False, "compile_model": False}
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise UserError(f"{source.name} has {name}, which vla-rl does not support. Give a checkpoint without it.")
    try:
        config = draccus.decode(PreTrainedConfig, fields)
        if not config.action_feature or not config.image_features:
            raise ValueError("it lacks an action or an image feature")
        if len(config.action_feature.shape) != 1 or any(
            len(each.shape) != 3 for each in config.image_features.values()
        ):
            raise ValueError("a feature has the wrong number of dimensions")
        check_count("chunk_size", config.chunk_size, 1, 1000)
        check_count("max_action_dim", config.max_action_dim, config.action_feature.shape[0], 1000)
    except Exception as error:  # draccus wraps some errors and not others
        raise _unusable(source, error) from None
    return config


def build(source: Source, config: Any, *arguments: Any) -> Network:
    try:
        with init_empty_weights(include_buffers=False), redirect_stdout(io.StringIO()):
            return ARCHITECTURES[config.type](config, *arguments)
    except UserError:
        raise
    except Exception as error:  # lerobot checks few of the sizes before it uses them
        raise _unusable(source, error) from None


def _backbone_config(name: str) -> Any:
    try:
        place, revision = split_hub_reference(name)
        fields = SmolVLMConfig.get_config_dict(place, revision=revision)[0]
        if fields["model_type"] not in ("smolvlm", "idefics3") or fields["text_config"]["model_type"] != "llama":
            raise ValueError
        config = SmolVLMConfig.from_dict(fields)
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(
            f"SmolVLA's sizes are in the config.json of {name}, which did not load as a SmolVLM's "
            f"({type(error).__name__}). Give that model's folder or hub id as policy.backbone=."
        ) from None
    config._attn_implementation = "sdpa"  # the file could name a kernel to fetch and run
    return config


def _loader(value: Any) -> SimpleNamespace:
    return SimpleNamespace(from_pretrained=lambda *args, **kwargs: value)


def _unusable(source: Source, error: Exception) -> UserError:
    cause = " ".join(str(error).split())[:200]
    return UserError(f"The config.json of {source.name} is not one that lerobot can use ({cause}). Mend or replace it.")
