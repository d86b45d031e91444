"""How a checkpoint is meant to be run. Its config does not say, so this comes from its files and the user."""

import re
from dataclasses import asdict
from typing import Any

from vla_rl._settings.policies import OpenVLASettings
from vla_rl._support.errors import UserError, check_choice
from vla_rl.policies._embodiment import Embodiment
from vla_rl.policies._openvla.files import ADAPTER, side_file
from vla_rl.policies._source import Source

NOTE = "vla_rl"  # the key in an exported config.json, for the settings that no other file tells
_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90")
_UNSUPPORTED = {"noisy_action_projector": "a diffusion head", "vision_backbone": "FiLM"}  # by their side files
_OFT_PARTS = ("action_head", "proprio_projector")
_MAX_CAMERAS = 3
_OWN_ROBOT = "those of the data that it was tuned on"


class Recipe:
    """A checkpoint's settings. One that the user gave as None is inferred from the files."""

    def __init__(
        self, source: Source, config: dict[str, Any], given: OpenVLASettings, robot: Embodiment | None = None
    ) -> None:
        for part, kind in _UNSUPPORTED.items():
            if side_file(source, part):
                raise UserError(f"{source.name} uses {kind}, which is not supported. Use a checkpoint without it.")
        noted = config.get(NOTE, {})
        pretraining = config.get("norm_stats") or {}
        if not isinstance(noted, dict) or not isinstance(pretraining, dict):
            raise UserError(f"In the config.json of {source.name}, norm_stats and {NOTE} must be objects. Mend it.")
        self._source = source
        self._given: dict[str, Any] = {
            key: noted.get(key) if value is None else value for key, value in asdict(given).items()
        }
        OpenVLASettings(**self._given)  # checks what was noted
        self.unsettled: list[str] = []  # a message for each thing that neither the files nor the user settle
        self.overrides: dict[str, Any] = {}  # the settings that differ from what the files would give

        fine_tuning = source.json("dataset_statistics.json") if "dataset_statistics.json" in source.files else {}
        self.statistics = pretraining | fine_tuning
        self.variant = self._variant(config)
        self._robot = robot
        if robot:
            if self._given["statistics"] or self._given["libero"]:
                raise UserError(
                    "Another robot's statistics come from its data. Leave out policy.statistics and libero."
                )
            self.statistics = {_OWN_ROBOT: {"action": robot.action, "proprio": robot.state}}
        self.key = _OWN_ROBOT if robot else self._statistics_key(list(fine_tuning or pretraining))
        self.libero = not robot and self._libero()
        self.crop: bool = self._choose("crop", self.libero and self.variant != "rlinf")
        self.side_files = {} if robot else self._side_files()
        self.cameras = self._cameras()
        self.adapter = self._adapter()

    @property
    def settings(self) -> dict[str, Any]:
        """All settings, resolved. `statistics` stays as it was given, since naming them lifts the suite's check."""
        return self._given | {
            "variant": self.variant,
            "libero": self.libero,
            "cameras": self.cameras,
            "crop": self.crop,
            "adapter": self.adapter,
        }

    @property
    def suites(self) -> list[str]:
        """The LIBERO suites that the statistics' name speaks of."""
        words = re.findall(r"libero_(?:[a-z]+|\d+)", self.key or "")
        return [suite for suite in _SUITES if suite in words or "libero_130" in words]

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse LIBERO's tasks if the statistics are another robot's, or another suite's."""
        if self._robot:
            return
        if not self.libero:
            raise UserError(
                f"The statistics {self.key} are another robot's, not LIBERO's. Use a checkpoint that was fine-tuned on "
                "LIBERO, or insist with policy.libero=true."
            )
        if not self.suites or self._given["statistics"] is not None:
            return
        for task in tasks:
            suite = task.partition("/")[0]
            if suite in _SUITES and suite not in self.suites:
                raise UserError(
                    f"The statistics {self.key} are not for {suite}. Use that suite's checkpoint, or insist with "
                    f"policy.statistics={self.key}."
                )

    def _choose(self, key: str, inferred: Any) -> Any:
        """Return the user's setting if there is one, and otherwise the inferred one."""
        if self._given[key] in (None, inferred):
            return inferred
        self.overrides[key] = self._given[key]
        return self._given[key]

    def _variant(self, config: dict[str, Any]) -> str | None:
        variant = self._choose("variant", _infer_variant(self._source, config))
        if variant is None:
            self.unsettled.append(
                f"The files of {self._source.name} do not tell its variant. Set policy.variant= to openvla (token by "
                "token), oft (L1 head), or simplevla_rl or rlinf (a chunk of tokens at once)."
            )
        return variant

    def _statistics_key(self, keys: list[str]) -> str | None:
        key = self._choose("statistics", None)
        if key is not None:
            if key not in self.statistics and f"{key}_no_noops" in self.statistics:
                key = f"{key}_no_noops"
            check_choice("policy.statistics", key, self.statistics)
            return key
        for_libero = [key for key in keys if "libero" in key.lower()]
        likely = for_libero or keys
        if len(likely) == 1:
            return likely[0]
        if likely:
            remark = "" if for_libero else ", none for LIBERO"
            self.unsettled.append(
                f"{self._source.name} has {len(likely)} sets of statistics{remark}. Choose with policy.statistics=, "
                f"from: {', '.join(likely)}."
            )
        else:
            self.unsettled.append(f"{self._source.name} has no statistics. Add its dataset_statistics.json.")
        return None

    def _libero(self) -> bool:
        libero = self._choose("libero", "libero" in (self.key or "").lower())
        if self.key and not libero and self.variant not in (None, "openvla"):
            self.unsettled.append(
                f"The statistics {self.key} are not LIBERO's, and OFT's chunk and scaling are known for LIBERO only. "
                "If it was trained in LIBERO, set policy.libero=true."
            )
        return libero

    def _side_files(self) -> dict[str, str]:
        """Return the file of each module that OFT adds."""
        if self.variant != "oft":
            return {}
        found = {part: side_file(self._source, part) for part in _OFT_PARTS}
        if not found["action_head"]:
            self.unsettled.append(
                f"{self._source.name} lacks action_head--*.pt. Download it, or choose another policy.variant=."
            )
        return {part: file for part, file in found.items() if file}

    def _cameras(self) -> list[str]:
        usual = ["agentview", "wrist"] if "proprio_projector" in self.side_files else ["agentview"]
        most = 1 if self.variant == "openvla" else _MAX_CAMERAS
        if self._robot:
            usual = list(self._robot.cameras)
            if len(usual) > most and not self._given["cameras"]:
                raise UserError(f"This variant reads {most} of the cameras {', '.join(usual)}. Choose with cameras=.")
        head_without_state = list(self.side_files) == ["action_head"]
        cameras = self._choose("cameras", None if head_without_state else usual)
        if cameras is None:
            self.unsettled.append(
                f"{self._source.name} lacks proprio_projector--*.pt. Download it, or if it was trained without the "
                "arm's state, name its cameras with policy.cameras=[...]."
            )
            return usual
        if not isinstance(cameras, list | tuple) or not 1 <= len(cameras) <= most:
            raise UserError(f"policy.cameras must list one camera, or up to three for OFT, not {cameras!r}.")
        return list(cameras)

    def _adapter(self) -> bool:
        """OFT's script leaves a merged adapter in the folder. Only RLinf's code can apply one on top."""
        present = any(name.startswith(ADAPTER) for name in self._source.files)
        if present and self.variant == "rlinf" and self._given["adapter"] is None:
            self.unsettled.append(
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
        code = source.path("modeling_prismatic.py").read_bytes()  # searched, and never run
        if b"generate_action_verl" in code:
            return "simplevla_rl"
        is_causal = b"self.generate(" in code and b"NUM_ACTIONS_CHUNK" not in code
    else:
        is_causal = "openvla/openvla-7b--modeling_prismatic" in str(config.get("auto_map"))
    return "openvla" if is_causal else None
