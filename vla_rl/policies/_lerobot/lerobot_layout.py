"""A checkpoint as lerobot saves it. Only known processor steps are built, so a file can make nothing else run."""

import copy
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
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
from safetensors.torch import load_file
from torch import Tensor

from vla_rl._support.errors import UserError, check_count
from vla_rl.policies._embodiment import Embodiment
from vla_rl.policies._lerobot import models
from vla_rl.policies._lerobot.layout import Layout, Processors, Prompt
from vla_rl.policies._lerobot.libero import ACTION, STATE
from vla_rl.policies._lerobot.tokenizer import load_tokenizer
from vla_rl.policies._source import Source

_PREPROCESSOR_FILE = "policy_preprocessor.json"
_POSTPROCESSOR_FILE = "policy_postprocessor.json"
_MAX_TOKENS = 4096

# Steps, by their names in lerobot's registry.
_NORMALIZER = "normalizer_processor"
_UNNORMALIZER = "unnormalizer_processor"
_TOKENIZER = "tokenizer_processor"
_RENAME = "rename_observations_processor"
_PROMPT_STEPS = {
    "smolvla_new_line_processor": NewLineTaskProcessorStep,
    "pi0_new_line_processor": Pi0NewLineProcessor,
    "pi05_prepare_state_tokenizer_processor_step": Pi05PrepareStateTokenizerProcessorStep,
}
_STEP_CLASSES = _PROMPT_STEPS | {_NORMALIZER: NormalizerProcessorStep, _UNNORMALIZER: UnnormalizerProcessorStep}
_NEEDLESS_STEPS = ("to_batch_processor", "device_processor")  # rows come in batches, and the policy places them
_RELATIVE_STEPS = ("relative_actions_processor", "delta_actions_processor", "absolute_actions_processor")

_NEEDED_STATISTICS = {
    "MEAN_STD": {"mean", "std"},
    "MIN_MAX": {"min", "max"},
    "QUANTILES": {"q01", "q99"},
    "QUANTILE10": {"q10", "q90"},
    "IDENTITY": set(),
}


class LeRobotLayout(Layout):
    """config.json, model.safetensors, and the pre- and post-processors' files."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.config = models.decode_config(source, source.json("config.json"))

    def read_processors(self) -> Processors:
        """Return the saved pre- and post-processors."""
        return SavedProcessors(self._source)

    def processors_for(self, robot: Embodiment) -> Processors:
        """Return the saved processors, with this robot's statistics."""
        return SavedProcessors(self._source, robot)

    def settings(self) -> dict[str, Any]:
        """Return nothing: the files say all there is to know."""
        return {}

    def export(self, folder: Path, replaced: Mapping[str, Tensor], horizon: int, flow_steps: int) -> None:
        """Fill `folder` with a checkpoint that lerobot plays with this horizon and these denoising steps."""
        self._source.copy_to(folder, replaced)
        config = self._source.json("config.json")
        config = config | {"n_action_steps": horizon, models.steps_field(self.config): flow_steps}
        (folder / "config.json").write_text(json.dumps(config, indent=4))


class SavedProcessors(Processors):
    """The steps that a checkpoint's processor files name, run by lerobot's own classes."""

    def __init__(self, source: Source, robot: Embodiment | None = None) -> None:
        self._source = source
        self._robot = robot
        self.renamed: dict[str, str] = {}
        self._preprocessing = self._read(_PREPROCESSOR_FILE, {_NORMALIZER, _TOKENIZER}, _PROMPT_STEPS)
        self._normalizer = self._preprocessing[_NORMALIZER]
        self._unnormalizer = self._read(_POSTPROCESSOR_FILE, {_UNNORMALIZER})[_UNNORMALIZER]
        # A normalizer moves its statistics to the device of whatever it is given, and only frames are on the GPU.
        self._frame_normalizer = copy.deepcopy(self._normalizer)

        self._named_tokenizer = str(self._preprocessing[_TOKENIZER].get("tokenizer_name"))
        self._own_tokenizer_files = [file for file in source.files if file.startswith(f"{self._named_tokenizer}/")]

        state_statistics = self._checked_statistics(self._normalizer, STATE, "STATE")
        self._checked_statistics(self._normalizer, ACTION, "ACTION")
        action_statistics = self._checked_statistics(self._unnormalizer, ACTION, "ACTION")
        self.statistics = {STATE: state_statistics, ACTION: action_statistics}

    def load_tokenizer(self, name: str | None, backbone: str | None, vocabulary: int) -> Any:
        """Return the tokenizer: `name`, or else the checkpoint's own copy, the backbone's, or the one that it names."""
        if name is None and self._own_tokenizer_files:
            name = os.path.commonpath([self._source.path(file).parent for file in self._own_tokenizer_files])
        tokenizer = load_tokenizer(name or backbone or self._named_tokenizer, vocabulary)
        # Always padded to the full length, since episodes keep the tokens.
        step = TokenizerProcessorStep(tokenizer=tokenizer, max_length=self._preprocessing[_TOKENIZER]["max_length"])
        steps = self._preprocessing | {_TOKENIZER: step}
        self._pipeline = PolicyProcessorPipeline(list(steps.values()))
        return tokenizer

    def images(self, frames: Mapping[str, Tensor]) -> Tensor:
        """Return the frames in [0, 1], or as the checkpoint's normalizer scales them."""
        batch = {feature: pixels.float() / 255 for feature, pixels in frames.items()}
        batch = PolicyProcessorPipeline([self._frame_normalizer])(batch)
        return torch.stack([batch[feature] for feature in frames], 1)

    def prompt(self, state: np.ndarray, instructions: list[str]) -> Prompt:
        """Return the scaled state and the tokens."""
        batch = self._pipeline({STATE: torch.tensor(state, dtype=torch.float32), "task": list(instructions)})
        tokens = batch[OBS_LANGUAGE_TOKENS]
        mask = batch[OBS_LANGUAGE_ATTENTION_MASK]
        return Prompt(batch[STATE].numpy(), tokens.numpy(), mask.numpy())

    def scale(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return actions in the model's units."""
        return _apply(self._normalizer, actions)

    def unscale(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return actions in the environment's units."""
        return _apply(self._unnormalizer, actions)

    def describe(self) -> dict[str, Any]:
        """Return the scaling of each kind of feature, the tokenizer and the steps."""
        return {
            "scaling": {kind.value.lower(): mode.value.lower() for kind, mode in self._normalizer.norm_map.items()},
            "tokenizer": "its own copy" if self._own_tokenizer_files else self._named_tokenizer,
            "preprocessing": list(self._preprocessing),
        }

    def _read(self, file: str, needed: set[str], optional: Collection[str] = ()) -> dict[str, Any]:
        """The steps that have an effect, by name and in order. The tokenizer's is left as its config."""
        if file not in self._source.files:
            raise UserError(
                f"{self._source.name} lacks {file}. Convert an older checkpoint with "
                "`python -m lerobot.processor.migrate_policy_normalization`."
            )
        where = f"The {file} of {self._source.name}"
        steps: dict[str, Any] = {}
        try:
            for entry in self._source.json(file)["steps"]:
                name = entry.get("registry_name") or entry["class"]
                config = dict(entry.get("config", {}))
                if name in _NEEDLESS_STEPS or (name in _RELATIVE_STEPS and not config.get("enabled")):
                    continue
                if name == _RENAME:
                    self.renamed.update({str(old): str(new) for old, new in config.get("rename_map", {}).items()})
                elif name in steps or name not in (*needed, *optional):
                    raise UserError(
                        f"{where} has the step {name}, which vla-rl does not run there. Give a checkpoint with "
                        "lerobot's standard processors, and without relative actions."
                    )
                elif name == _TOKENIZER:
                    check_count(f"The max_length in {file}", config.get("max_length"), 1, _MAX_TOKENS)
                    steps[name] = config
                else:
                    steps[name] = self._build_step(name, config, entry)
        except UserError:
            raise
        except Exception as error:  # whatever lerobot's steps raise on a malformed config
            raise UserError(f"{where} is malformed ({error!r}). Download the checkpoint again.") from None
        missing = needed - steps.keys()
        if missing:
            raise UserError(f"{where} lacks the step {min(missing)}. Download the checkpoint again.")
        return steps

    def _build_step(self, name: str, config: dict[str, Any], entry: dict[str, Any]) -> Any:
        step = _STEP_CLASSES[name](**{key: value for key, value in config.items() if key != "device"})
        stored = load_file(self._source.path(entry["state_file"])) if "state_file" in entry else {}
        if self._robot and name in (_NORMALIZER, _UNNORMALIZER):
            stored = {key: tensor for key, tensor in stored.items() if key.startswith("observation.image")}
            for feature, statistics in ((STATE, self._robot.state), (ACTION, self._robot.action)):
                stored |= {f"{feature}.{key}": torch.tensor(values) for key, values in statistics.items()}
        if stored:
            step.load_state_dict(stored)
        return step

    def _checked_statistics(self, step: Any, feature: str, kind: str) -> dict[str, Tensor]:
        """lerobot would silently leave a feature that has none unscaled."""
        found = {key: torch.as_tensor(values) for key, values in step.stats.get(feature, {}).items() if key != "count"}
        finite = {key for key, tensor in found.items() if tensor.isfinite().all()}
        missing = _NEEDED_STATISTICS[step.norm_map.get(kind, "IDENTITY")] - finite
        if missing:
            raise UserError(
                f"{self._source.name} has no finite {min(missing)} for {feature}, as a base model has none. Give a "
                "checkpoint that was fine-tuned on LIBERO."
            )
        return found


def _apply(step: Any, actions: np.ndarray) -> np.ndarray:
    batch = {ACTION: torch.tensor(actions, dtype=torch.float32)}
    return PolicyProcessorPipeline([step])(batch)[ACTION].numpy()
