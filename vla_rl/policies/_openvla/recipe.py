"""How a checkpoint is meant to be run. Its config does not say, so this comes from its files and the user."""

import re
from typing import Any

from vla_rl._support.errors import UserError, check_choice, check_flag
from vla_rl.policies._openvla.files import ADAPTER, side_file
from vla_rl.policies._source import Source

VARIANTS = ("openvla", "oft", "simplevla_rl", "rlinf")
NOTE = "vla_rl"  # the key in an exported config.json, for the settings that no other file tells
_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90")


class Recipe:
    """A setting of None is left to the files. `open` has a message for each thing that they do not settle."""

    def __init__(self, source: Source, config: dict[str, Any], given: dict[str, Any]) -> None:
        for part, kind in (("noisy_action_projector", "a diffusion head"), ("vision_backbone", "FiLM")):
            if side_file(source, part):
                raise UserError(f"{source.name} uses {kind}, which is not supported. Use a checkpoint without it.")
        noted, pretraining = config.get(NOTE, {}), config.get("norm_stats") or {}
        if not isinstance(noted, dict) or not isinstance(pretraining, dict):
            raise UserError(f"In the config.json of {source.name}, norm_stats and {NOTE} must be objects. Mend it.")
        given = {key: noted.get(key) if value is None else value for key, value in given.items()}
        for key in ("libero", "crop", "adapter"):
            if given[key] is not None:
                check_flag(f"policy.{key}", given[key])
        self._source, self._given = source, given
        self.open: list[str] = []
        self.unusual: dict[str, Any] = {}  # the settings that differ from what the files would give

        own = source.json("dataset_statistics.json") if "dataset_statistics.json" in source.files else {}
        self.statistics = pretraining | own
        self.variant: str | None = self._variant(config)
        self.key: str | None = self._key(list(own or pretraining))
        self.libero: bool = self._settle("libero", "libero" in (self.key or "").lower())
        self.crop: bool = self._settle("crop", self.libero and self.variant != "rlinf")
        if self.key and not self.libero and self.variant not in (None, "openvla"):
            self.open.append(
                f"The statistics {self.key} are not LIBERO's, and OFT's chunk and scaling are known for LIBERO only. "
                "If it was trained in LIBERO, set policy.libero=true."
            )
        parts = ("action_head", "proprio_projector") if self.variant == "oft" else ()
        self.side_files = {part: name for part in parts if (name := side_file(source, part))}
        if parts and "action_head" not in self.side_files:
            self.open.append(f"{source.name} lacks action_head--*.pt. Download it, or choose another policy.variant=.")
        self.cameras, self.adapter = self._cameras(), self._adapter()

    @property
    def settings(self) -> dict[str, Any]:
        """`statistics` stays as it was given, since naming them lifts the check on the suite."""
        return self._given | {key: getattr(self, key) for key in self._given if key != "statistics"}

    @property
    def suites(self) -> list[str]:
        """Those that the statistics' name speaks of."""
        words = re.findall(r"libero_(?:[a-z]+|\d+)", self.key or "")
        return [suite for suite in _SUITES if suite in words or "libero_130" in words]

    def check_tasks(self, tasks: list[str]) -> None:
        if not self.libero:
            raise UserError(
                f"The statistics {self.key} are another robot's, not LIBERO's. Use a checkpoint that was fine-tuned on "
                "LIBERO, or insist with policy.libero=true."
            )
        others = [suite for task in tasks if (suite := task.split("/")[0]) in _SUITES and suite not in self.suites]
        if others and self.suites and self._given["statistics"] is None:
            raise UserError(
                f"The statistics {self.key} are not for {others[0]}. Use that suite's checkpoint, or insist with "
                f"policy.statistics={self.key}."
            )

    def _settle(self, key: str, told: Any) -> Any:
        if self._given[key] in (None, told):
            return told
        self.unusual[key] = self._given[key]
        return self._given[key]

    def _variant(self, config: dict[str, Any]) -> str | None:
        variant = self._settle("variant", _infer_variant(self._source, config))
        if variant is None:
            self.open.append(
                f"The files of {self._source.name} do not tell its variant. Set policy.variant= to openvla (token by "
                "token), oft (L1 head), or simplevla_rl or rlinf (a chunk of tokens at once)."
            )
        else:
            check_choice("policy.variant", variant, VARIANTS)
        return variant

    def _key(self, keys: list[str]) -> str | None:
        if (key := self._settle("statistics", None)) is not None:
            key = next((name for name in (str(key), f"{key}_no_noops") if name in self.statistics), key)
            check_choice("policy.statistics", key, self.statistics)
            return key
        likely = [key for key in keys if "libero" in key.lower()] or keys
        if len(likely) == 1:
            return likely[0]
        if likely:
            none = "" if "libero" in likely[0].lower() else ", none for LIBERO"
            self.open.append(
                f"{self._source.name} has {len(likely)} sets of statistics{none}. Choose with policy.statistics=, "
                f"from: {', '.join(likely)}."
            )
        else:
            self.open.append(f"{self._source.name} has no statistics. Add its dataset_statistics.json.")
        return None

    def _cameras(self) -> list[str]:
        told = ["agentview", "wrist"] if "proprio_projector" in self.side_files else ["agentview"]
        cameras = self._settle("cameras", None if list(self.side_files) == ["action_head"] else told)
        if cameras is None:
            self.open.append(
                f"{self._source.name} lacks proprio_projector--*.pt. Download it, or if it was trained without the "
                "arm's state, name its cameras with policy.cameras=[...]."
            )
            return told
        names = isinstance(cameras, list | tuple) and all(isinstance(name, str) for name in cameras)
        if not names or not 1 <= len(cameras) <= (1 if self.variant == "openvla" else 3):
            raise UserError(f"policy.cameras must list one camera, or up to three for OFT, not {cameras!r}.")
        return list(cameras)

    def _adapter(self) -> bool:
        """OFT's script leaves a merged adapter in the folder. Only RLinf's code can apply one on top."""
        present = any(name.startswith(ADAPTER) for name in self._source.files)
        if present and self.variant == "rlinf" and self._given["adapter"] is None:
            self.open.append(
                f"The files of {self._source.name} do not tell whether {ADAPTER} is merged already. Set "
                "policy.adapter=true where RLinf is given it as lora_path, and policy.adapter=false otherwise."
            )
        return bool(self._given["adapter"])


def _infer_variant(source: Source, config: dict[str, Any]) -> str | None:
    if side_file(source, "action_head"):
        return "oft"
    if config.get("num_action_chunks") == 8:  # RLinf saves its own settings in the config
        return "rlinf"
    if "modeling_prismatic.py" in source.files:
        code = source.path("modeling_prismatic.py").read_bytes()
        if b"generate_action_verl" in code:
            return "simplevla_rl"
        return "openvla" if b"self.generate(" in code and b"NUM_ACTIONS_CHUNK" not in code else None
    return "openvla" if "openvla/openvla-7b--modeling_prismatic" in str(config.get("auto_map")) else None
