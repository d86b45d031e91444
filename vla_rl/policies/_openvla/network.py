"""The backbone and OFT's head, under the released tensor names. D is the language model's width."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.policies._openvla.towers import Tower, mlp
from vla_rl.policies._source import Shapes

LM_HEAD = "language_model.lm_head.weight"


class Backbone(nn.Module):
    """The towers, their projector and Llama, without the vocabulary's logits. Build it on the meta device."""

    def __init__(self, config: dict[str, Any], found: Shapes) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        if config["text_config"].get("model_type", "llama") != "llama":
            raise ValueError("its language model is no Llama")
        if len(config["timm_model_ids"]) != 2 or any(config.get("timm_override_act_layers") or ()):
            raise ValueError("it does not have two towers with GELU")
        self.vision_backbone = nn.ModuleDict()
        names = ("featurizer", "fused_featurizer")
        for name, timm_id, side in zip(names, config["timm_model_ids"], config["image_sizes"], strict=True):
            prefix = f"vision_backbone.{name}."
            own = {key.removeprefix(prefix): shape for key, shape in found.items() if key.startswith(prefix)}
            self.vision_backbone[name] = Tower(timm_id, side, own)
        if len({tower.patches for tower in self.towers}) > 1:
            raise ValueError("its towers differ in their numbers of patches")
        # The defaults are the 7B model's. The repository that hf_llm_id names has another epsilon.
        text = LlamaConfig(**config["text_config"] | {"attn_implementation": "sdpa"})
        self.width, self.vocabulary, seen = text.hidden_size, text.vocab_size, sum(tower.width for tower in self.towers)
        self.projector = mlp(seen, 4 * seen, self.width, self.width)
        self.language_model = nn.ModuleDict({"model": LlamaModel(text)})
        with torch.device("cpu"):  # no checkpoint holds its frequencies
            self.llama.rotary_emb = type(self.llama.rotary_emb)(text)
        self.stored_shapes = shapes_of(self) | {LM_HEAD: (self.vocabulary, self.width)}
        for tower in self.towers:
            tower.prune()

    @property
    def towers(self) -> list[Any]:
        return list(self.vision_backbone.values())

    @property
    def llama(self) -> Any:
        return self.language_model["model"]

    def see(self, pixels: list[Tensor]) -> Tensor:
        """[N, P, D], from each tower's [N, 3, side, side]."""
        return self.projector(torch.cat([tower(own) for tower, own in zip(self.towers, pixels, strict=True)], -1))

    def read(self, sequence: Tensor, real: Tensor, causal: bool, cache: Any = None) -> Tensor:
        """Hidden states [B, T, D] for embeddings of that shape. `real` [B, cached + T] is false for padding."""
        length = sequence.shape[1]
        positions = real.cumsum(1)[:, -length:] - 1
        mask = real if causal else real[:, None, None].expand(-1, 1, length, -1)  # a 4-D mask is taken as it is
        # The cache goes by position, since its keyword differs between releases of transformers.
        output = self.llama(None, mask, positions, cache, inputs_embeds=sequence, use_cache=cache is not None)
        return output.last_hidden_state


def l1_head(width: int, size: int) -> nn.Module:
    """[..., size * D], the hidden states of one action's numbers, to that action."""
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
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.ffn(x)
