"""SmolVLA: a SmolVLM, and a narrower expert whose layers attend in turn to themselves and only to the prefix."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from lerobot.policies.common import vla_utils
from lerobot.policies.smolvla import smolvlm_with_expert
from lerobot.policies.smolvla.modeling_smolvla import VLAFlowMatching
from lerobot.utils.hub import split_hub_reference
from torch import Tensor, nn
from torch.nn import functional
from transformers import SmolVLMConfig

from vla_rl._support.errors import UserError
from vla_rl.policies._flow import Velocity
from vla_rl.policies._lerobot.network import Network, by_layer, prefix_mask
from vla_rl.policies._lerobot.transformer import Norm, project

_ROTARY_BASE = 10_000  # lerobot's, whatever the backbone's config says


class SmolVla(Network):
    """SmolVLA, for `fed_cameras` of the checkpoint's cameras and the first `horizon` actions of its chunk."""

    def __init__(
        self, config: Any, dtype: torch.dtype | None, backbone: str | None, horizon: int, fed_cameras: int
    ) -> None:
        vlm_config = _backbone_config(backbone or config.vlm_model_name)
        # lerobot runs a backbone that it started from in bfloat16, and one that it made anew as its config says.
        if dtype is None and config.load_vlm_weights:
            dtype = torch.bfloat16
        if dtype:
            vlm_config.text_config.dtype = dtype
            vlm_config.vision_config.dtype = dtype
        config.load_vlm_weights = False
        config.chunk_size = horizon  # the expert's attention is causal, so actions that never run change nothing

        # The constructor would fetch these two itself, and offer to run their remote code.
        processor = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=0, global_image_token_id=0))
        with mock.patch.multiple(smolvlm_with_expert, AutoConfig=_loader(vlm_config), AutoProcessor=_loader(processor)):
            self.model = VLAFlowMatching(config)
        self._trunk = self.model.vlm_with_expert
        if dtype:
            self._trunk.vlm.to(dtype)
        self._language = self._trunk.vlm.model.text_model
        self.expert = self._trunk.lm_expert
        self._blank_cameras = min(config.empty_cameras, len(config.image_features) - fed_cameras)
        self._markers: list[int] = []  # the tokens before an image: the first also follows it

    def use_tokenizer(self, tokenizer: Any) -> None:
        """Look up the tokens that mark an image, if the checkpoint uses them."""
        if self.model.config.add_image_special_tokens:
            self._markers = tokenizer.convert_tokens_to_ids(["<fake_token_around_image>", "<global-img>"])

    def projections(self, frozen_prefix: bool) -> list[nn.Module]:
        """Return the linear layers into and out of the expert, and the state's unless the prefix is frozen.

        The state is a token of the prefix, so training its projection takes a backward pass through the whole VLM.
        """
        projections = super().projections(frozen_prefix)
        if frozen_prefix:
            projections.remove(self.model.state_proj)
        return projections

    def prefix_parameters(self) -> Iterator[nn.Parameter]:
        """Yield the language model's weights, and the state projection's."""
        yield from super().prefix_parameters()
        yield from self.model.state_proj.parameters()

    def embed_images(self, images: Tensor) -> Tensor:
        """Return image tokens [B, cameras, tokens, width], for images [B, cameras, 3, h, w] in [0, 1]."""
        pixels = images.flatten(0, 1)
        if self.model.config.resize_imgs_with_padding:
            width, height = self.model.config.resize_imgs_with_padding
            pixels = vla_utils.resize_with_pad(pixels, height, width, pad_value=0)
        return self._trunk.embed_image(pixels * 2 - 1).unflatten(0, images.shape[:2])

    def read_prefix(self, image_tokens: Tensor, text: Tensor, text_mask: Tensor, state: Tensor) -> Tensor:
        """Return the keys and values that the expert reads, [B, expert layers, 2, K, S, d].

        The state is stored before the text, so that padding comes last. Its position still follows the text's.
        """
        scale = image_tokens.shape[-1] ** 0.5
        images = self._mark_images(image_tokens * image_tokens.new_full((), scale))
        words = self._trunk.embed_language_tokens(text) * scale
        state_token = project(self.model.state_proj, self._pad_state(state))

        state_index = images.shape[1]
        mask = functional.pad(text_mask, (state_index + 1, 0), value=True)
        is_state = torch.arange(mask.shape[1], device=mask.device) == state_index
        positions = (mask & ~is_state).cumsum(1) - 1
        positions = torch.where(is_state, mask.sum(1, keepdim=True) - 1, positions)
        visible = mask[:, None] & (is_state[:, None] | ~is_state)  # images and text do not attend to the state
        return self._run_language_model([images, state_token, words], positions, visible)

    def velocity(self, prefix: Tensor, text_mask: Tensor, state: Tensor) -> Velocity:
        """Return the expert's velocity. It sees the state through the prefix."""
        dtype = self._expert_dtype
        mask = prefix_mask(prefix, text_mask)
        order = torch.arange(self.model.config.chunk_size, device=mask.device)
        self_placement = self._place_suffix(mask, order[:, None] >= order)
        cross_placement = self._place(self.expert, order[None], mask[:, None], dtype)

        layers = self._layers(self.expert.layers, dtype)
        final_norm = self._norm(self.expert.norm, dtype)
        seen = by_layer(prefix, dtype)
        cross_attends = [self._cross_attends(index) for index in range(len(layers))]
        for index, layer in enumerate(layers):
            if cross_attends[index]:
                seen[index] = layer.project_prefix(seen[index])

        def velocity(x: Tensor, time: Tensor) -> Tensor:
            hidden = self._embed_actions_with_time(x, time)
            for index, layer in enumerate(layers):
                if cross_attends[index]:
                    hidden = layer.cross_attend(hidden, cross_placement, seen[index])
                else:
                    hidden, _ = layer.self_attend(hidden, self_placement, seen[index])
            return project(self.model.action_out_proj, final_norm(hidden).hidden)

        return velocity

    def _norm(self, module: Any, dtype: torch.dtype) -> Norm:
        return Norm(module.variance_epsilon, scale=module.weight.to(dtype))

    def _angles(self, decoder: Any, positions: Tensor) -> Tensor:
        head_size = decoder.layers[0].self_attn.head_dim
        exponents = (2 / head_size) * torch.arange(head_size // 2, dtype=torch.float32, device=positions.device)
        return positions[..., None].float() / _ROTARY_BASE**exponents

    def _cross_attends(self, expert_layer: int) -> bool:
        config = self.model.config
        if "cross" not in config.attention_mode:
            return False
        period = config.self_attn_every_n_layers
        return period <= 0 or (expert_layer * self._layer_stride) % period != 0

    def _mark_images(self, image_tokens: Tensor) -> Tensor:
        """From [B, cameras, tokens, width] to one sequence. Of a blank camera, only its markers are visible."""
        if not self._markers:
            return image_tokens.flatten(1, 2)
        markers = torch.tensor(self._markers, device=image_tokens.device).expand(len(image_tokens), -1)
        before = self._trunk.embed_language_tokens(markers)
        after = before[:, :1]
        parts = []
        for camera in image_tokens.unbind(1):
            parts += [before, camera, after]
        for _ in range(self._blank_cameras):
            parts += [before, after]
        return torch.cat(parts, 1)


def _backbone_config(name: str) -> Any:
    try:
        place, revision = split_hub_reference(name)
        fields, _ = SmolVLMConfig.get_config_dict(place, revision=revision)
        if fields["model_type"] not in ("smolvlm", "idefics3") or fields["text_config"]["model_type"] != "llama":
            raise ValueError("it is another kind of model")
        config = SmolVLMConfig.from_dict(fields)
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(
            f"SmolVLA's sizes are in the config.json of {name}, which did not load as a SmolVLM's "
            f"({type(error).__name__}). Give that model's folder or hub id as policy.backbone=."
        ) from None
    config._attn_implementation = "sdpa"  # the file could name a kernel to fetch and run
    return config


def _loader(value: Any) -> SimpleNamespace:
    """A stand-in for one of transformers' `Auto` classes, which gives `value` whatever it is asked for."""
    return SimpleNamespace(from_pretrained=lambda *args, **kwargs: value)
