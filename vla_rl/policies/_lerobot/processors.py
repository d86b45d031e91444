"""A checkpoint's saved pre- and post-processors. Only known steps are built, so a file can make nothing else run."""

import os
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from lerobot.policies.pi0.processor_pi0 import Pi0NewLineProcessor
from lerobot.policies.pi05.processor_pi05 import Pi05PrepareStateTokenizerProcessorStep
from lerobot.processor import (
    NewLineTaskProcessorStep,
    NormalizerProcessorStep,
    PolicyProcessorPipeline,
    TokenizerProcessorStep,
    UnnormalizerProcessorStep,
)
from lerobot.utils.constants import OBS_LANGUAGE_ATTENTION_MASK, OBS_LANGUAGE_TOKENS
from lerobot.utils.hub import split_hub_reference
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from vla_rl._support.errors import UserError, check_count
from vla_rl.policies._base import Inputs
from vla_rl.policies._lerobot.libero import ACTION, STATE
from vla_rl.policies._source import Source

_BEFORE, _AFTER = "policy_preprocessor.json", "policy_postprocessor.json"
_NORMALIZER, _UNNORMALIZER = "normalizer_processor", "unnormalizer_processor"
_TOKENIZER, _RENAME = "tokenizer_processor", "rename_observations_processor"
_PROMPTS = {
    "smolvla_new_line_processor": NewLineTaskProcessorStep,
    "pi0_new_line_processor": Pi0NewLineProcessor,
    "pi05_prepare_state_tokenizer_processor_step": Pi05PrepareStateTokenizerProcessorStep,
}
_STEPS = _PROMPTS | {_NORMALIZER: NormalizerProcessorStep, _UNNORMALIZER: UnnormalizerProcessorStep}
_NEEDLESS = ("to_batch_processor", "device_processor")  # rows come in batches, and are processed on the CPU
_RELATIVE = ("relative_actions_processor", "delta_actions_processor", "absolute_actions_processor")
_NEEDS = {"MEAN_STD": {"mean", "std"}, "MIN_MAX": {"min", "max"}, "QUANTILES": {"q01", "q99"}}
_NEEDS |= {"QUANTILE10": {"q10", "q90"}, "IDENTITY": set()}


class Processors:
    """`start` must be called before `observe`. Until then, no tokenizer is needed."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.renamed: dict[str, str] = {}  # from the training data's features to the model's
        self._before = self._read(_BEFORE, {_NORMALIZER, _TOKENIZER}, _PROMPTS)
        self._named_tokenizer = str(self._before[_TOKENIZER].get("tokenizer_name"))
        self._own_tokenizer = [file for file in source.files if file.startswith(f"{self._named_tokenizer}/")]
        self._normalizer = self._before[_NORMALIZER]
        self._unnormalizer = self._read(_AFTER, {_UNNORMALIZER})[_UNNORMALIZER]
        self.statistics = {STATE: self._statistics(self._normalizer, STATE, "STATE")}
        self._statistics(self._normalizer, ACTION, "ACTION")
        self.statistics[ACTION] = self._statistics(self._unnormalizer, ACTION, "ACTION")

    def start(self, name: str | None, backbone: str | None, vocabulary: int) -> Any:
        """Returns the tokenizer: `name`, or else the checkpoint's own copy, the backbone's, or the one it names."""
        if name is None and self._own_tokenizer:
            name = os.path.commonpath([self._source.path(file).parent for file in self._own_tokenizer])
        name = name or backbone or self._named_tokenizer
        remedy = "Give its folder or hub id as policy.tokenizer=."
        try:
            place, revision = split_hub_reference(name)
            tokenizer = AutoTokenizer.from_pretrained(place, revision=revision, trust_remote_code=False)
        except Exception as error:  # the hub client's errors share no base class
            gated = "It is gated: accept its licence on the hub, and run `hf auth login`. Or: " * ("paligemma" in name)
            raise UserError(f"The tokenizer {name} did not load ({type(error).__name__}). {gated}{remedy}") from None
        if abs(len(tokenizer) - vocabulary) > vocabulary / 100:
            raise UserError(f"The tokenizer {name} has {len(tokenizer)} tokens, and the model {vocabulary}. {remedy}")
        # Always padded to the full length, since episodes keep the tokens.
        step = TokenizerProcessorStep(tokenizer=tokenizer, max_length=self._before[_TOKENIZER]["max_length"])
        self._pipeline = PolicyProcessorPipeline(list((self._before | {_TOKENIZER: step}).values()))
        return tokenizer

    def observe(self, frames: dict[str, Tensor], state: np.ndarray, texts: list[str]) -> tuple[Tensor, Inputs]:
        """From frames [B, 3, h, w] in [0, 1]: the images [B, cameras, 3, h, w], and the other inputs."""
        batch = self._pipeline(frames | {STATE: torch.tensor(state, dtype=torch.float32), "task": list(texts)})
        keys = {"state": STATE, "tokens": OBS_LANGUAGE_TOKENS, "mask": OBS_LANGUAGE_ATTENTION_MASK}
        return torch.stack([batch[name] for name in frames], 1), {own: batch[key].numpy() for own, key in keys.items()}

    def scale(self, actions: Tensor) -> Tensor:
        return PolicyProcessorPipeline([self._normalizer])({ACTION: actions})[ACTION]

    def unscale(self, actions: Tensor) -> Tensor:
        return PolicyProcessorPipeline([self._unnormalizer])({ACTION: actions})[ACTION]

    def describe(self) -> dict[str, Any]:
        return {
            "scaling": {kind.value.lower(): mode.value.lower() for kind, mode in self._normalizer.norm_map.items()},
            "tokenizer": "its own copy" if self._own_tokenizer else self._named_tokenizer,
            "preprocessing": list(self._before),
        }

    def _read(self, file: str, needed: set[str], optional: Collection[str] = ()) -> dict[str, Any]:
        """The steps that have an effect, by name and in order. The tokenizer's is left as its config."""
        where = f"The {file} of {self._source.name}"
        steps: dict[str, Any] = {}
        if file not in self._source.files:
            raise UserError(
                f"{self._source.name} lacks {file}. Convert an older checkpoint with "
                "`python -m lerobot.processor.migrate_policy_normalization`."
            )
        try:
            for entry in self._source.json(file)["steps"]:
                name, config = entry.get("registry_name") or entry["class"], dict(entry.get("config", {}))
                if name in _NEEDLESS or (name in _RELATIVE and not config.get("enabled")):
                    continue
                if name == _RENAME:
                    self.renamed |= {str(old): str(new) for old, new in config.get("rename_map", {}).items()}
                elif name in steps or name not in (*needed, *optional):
                    raise UserError(
                        f"{where} has the step {name}, which vla-rl does not run there. Give a checkpoint with "
                        "lerobot's standard processors, and without relative actions."
                    )
                elif name == _TOKENIZER:
                    check_count(f"The max_length in {file}", config.get("max_length"), 1, 4096)
                    steps[name] = config
                else:
                    steps[name] = _STEPS[name](**{key: value for key, value in config.items() if key != "device"})
                    if "state_file" in entry:
                        steps[name].load_state_dict(load_file(self._source.path(entry["state_file"])))
        except UserError:
            raise
        except Exception as error:  # whatever lerobot's steps raise on a malformed config
            raise UserError(f"{where} is malformed ({error!r}). Download the checkpoint again.") from None
        if missing := needed - steps.keys():
            raise UserError(f"{where} lacks the step {min(missing)}. Download the checkpoint again.")
        return steps

    def _statistics(self, step: Any, feature: str, kind: str) -> dict[str, Tensor]:
        """lerobot would silently leave a feature that has none unscaled."""
        found = {key: torch.as_tensor(values) for key, values in step.stats.get(feature, {}).items() if key != "count"}
        usable = {key for key, tensor in found.items() if tensor.isfinite().all()}
        if missing := _NEEDS[step.norm_map.get(kind, "IDENTITY")] - usable:
            raise UserError(
                f"{self._source.name} has no finite {min(missing)} for {feature}, as a base model has none. Give a "
                "checkpoint that was fine-tuned on LIBERO."
            )
        return found
