"""The backbone and OFT's head, under the released tensor names. D is the language model's width."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl._support.errors import UserError
from vla_rl.policies._openvla import frames, prompts
from vla_rl.policies._openvla.towers import Tower, mlp
from vla_rl.policies._openvla.units import BINS
from vla_rl.policies._source import Shapes, Source, check_tensors

LM_HEAD = "language_model.lm_head.weight"
_TOWER_NAMES = ("featurizer", "fused_featurizer")


class Backbone(nn.Module):
    """The towers, their projector and Llama, without the vocabulary's logits. Build it on the meta device."""

    def __init__(self, config: dict[str, Any], found: Shapes) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        if config["text_config"].get("model_type", "llama") != "llama":
            raise ValueError("its language model is no Llama")
        self.vision_backbone = _towers(config, found)

        # The defaults are the 7B model's. The repository that hf_llm_id names has another epsilon.
        text = LlamaConfig(**config["text_config"] | {"attn_implementation": "sdpa"})
        self.width: int = text.hidden_size
        self.vocabulary: int = text.vocab_size
        self.action_ids = _action_ids(config, self.vocabulary)
        towers_width = sum(tower.width for tower in self.towers)
        self.projector = mlp(towers_width, 4 * towers_width, self.width, self.width)
        self.language_model = nn.ModuleDict({"model": LlamaModel(text)})
        with torch.device("cpu"):  # no checkpoint holds its frequencies
            self.llama.rotary_emb = type(self.llama.rotary_emb)(text)

        self.stored_shapes = shapes_of(self) | {LM_HEAD: (self.vocabulary, self.width)}
        for tower in self.towers:
            tower.prune()

    @property
    def towers(self) -> list[Any]:
        """The two vision transformers."""
        return list(self.vision_backbone.values())

    @property
    def llama(self) -> Any:
        """transformers' `LlamaModel`."""
        return self.language_model["model"]

    def layers_with_one_input(self) -> list[tuple[Any, ...]]:
        """Return the groups of Llama's linear layers that are given the same tensor."""
        groups: list[tuple[Any, ...]] = []
        for layer in self.llama.layers:
            attention = layer.self_attn
            groups.append((attention.q_proj, attention.k_proj, attention.v_proj))
            groups.append((layer.mlp.gate_proj, layer.mlp.up_proj))
        return groups

    def embed_images(self, images: Tensor, statistics: Tensor) -> Tensor:
        """Return P patches [N, P, D] of uint8 images [N, h, w, 3]. `statistics` is [tower, mean or deviation, 3]."""
        patches = []
        for tower, (mean, deviation) in zip(self.towers, statistics, strict=True):
            pixels = (frames.bicubic(images, tower.side) / 255 - mean) / deviation
            patches.append(tower(pixels.movedim(3, 1)))
        return self.projector(torch.cat(patches, -1))

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Return embeddings [..., D] for ids of the vocabulary."""
        return self.llama.embed_tokens(ids)

    def embed_actions(self, tokens: Tensor) -> Tensor:
        """Return embeddings [..., D] for tokens that count from the first action token."""
        return self.embed_tokens(tokens + self.action_ids.start)

    def read(self, sequence: Tensor, mask: Tensor, causal: bool, cache: Any = None) -> Tensor:
        """Return hidden states [B, T, D] for embeddings of that shape. `mask` [B, cached + T] is false for padding."""
        length = sequence.shape[1]
        positions = mask.cumsum(1)[:, -length:] - 1
        if not causal:
            mask = mask[:, None, None].expand(-1, 1, length, -1)  # transformers takes a 4-D mask as it is
        # The cache goes by position, since its keyword differs between releases of transformers.
        output = self.llama(None, mask, positions, cache, inputs_embeds=sequence, use_cache=cache is not None)
        return output.last_hidden_state


def build_backbone(source: Source, config: dict[str, Any]) -> Backbone:
    """Return the backbone that `config` describes, once the source's tensors are known to fit it."""
    found = source.shapes()
    try:
        backbone = Backbone(config, found)
    except Exception as error:  # transformers' checks of a config share no base class
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(
            f"The config.json of {source.name} is not usable: {cause}. Use a checkpoint in openvla-7b's layout."
        ) from None
    if found:
        check_tensors(found, backbone.stored_shapes, source.name)
    return backbone


def l1_head(width: int, size: int) -> nn.Module:
    """Return OFT's head. It maps [..., size * D], the hidden states of one action's numbers, to that action."""
    layers = OrderedDict(
        layer_norm1=nn.LayerNorm(size * width),
        fc1=nn.Linear(size * width, width),
        relu=nn.ReLU(),
        mlp_resnet_blocks=nn.Sequential(_Residual(width), _Residual(width)),
        layer_norm2=nn.LayerNorm(width),
        fc2=nn.Linear(width, size),
    )
    return nn.Sequential(OrderedDict(model=nn.Sequential(layers)))


def shapes_of(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in a module's `state_dict()`."""
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        """Add the block's output to its input."""
        return x + self.ffn(x)


def _towers(config: dict[str, Any], found: Shapes) -> nn.ModuleDict:
    if len(config["timm_model_ids"]) != 2 or any(config.get("timm_override_act_layers") or ()):
        raise ValueError("it does not have two towers with GELU")
    towers = {}
    for name, timm_id, side in zip(_TOWER_NAMES, config["timm_model_ids"], config["image_sizes"], strict=True):
        prefix = f"vision_backbone.{name}."
        own = {key.removeprefix(prefix): shape for key, shape in found.items() if key.startswith(prefix)}
        towers[name] = Tower(timm_id, side, own)
    if len({tower.patches for tower in towers.values()}) > 1:
        raise ValueError("its towers differ in their numbers of patches")
    return nn.ModuleDict(towers)


def _action_ids(config: dict[str, Any], vocabulary: int) -> slice:
    """Actions take the last tokens of Llama's vocabulary, before those that pad it."""
    end = vocabulary - config.get("pad_to_multiple_of", 64)
    if config.get("n_action_bins", BINS) != BINS or not prompts.WORD_START + BINS < end <= vocabulary:
        raise ValueError(f"its actions are not the last {BINS} tokens of Llama 2")
    return slice(end - BINS, end)
