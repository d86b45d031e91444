"""Open a published checkpoint as the family that it belongs to."""

from collections.abc import Mapping
from typing import Any

import torch

from vla_rl._support.errors import UserError, check_choice, check_settings
from vla_rl.policies._lerobot import LeRobot
from vla_rl.policies._openvla import OpenVLA
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source
from vla_rl.policies._vlm import VlmPolicy

FAMILIES: dict[str, Any] = {family.family: family for family in (OpenVLA, LeRobot, VlmPolicy)}
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16}
_TUNING = {"dtype": "auto", "lora": None, "checkpointing": False}


def recognise(source: Source) -> type[Pretrained]:
    config = source.json("config.json") if "config.json" in source.files else {}
    for family in FAMILIES.values():
        if family.recognises(config):
            return family
    kind = config.get("model_type") or config.get("type")
    raise UserError(
        f"There is no {f'policy, but a {kind} model,' if kind else 'checkpoint'} at {source.name}. Give a folder that "
        "`vla-rl sft` or `vla-rl train` wrote, or an OpenVLA, SmolVLA, pi0 or pi0.5 checkpoint."
    )


def open_pretrained(
    family: type[Pretrained], source: Source, device: torch.device, settings: Mapping[str, Any], seed: int = 0
) -> Pretrained:
    check_settings(family, settings.keys() - {"_layout"}, _TUNING)
    tuning = {key: settings.get(key, default) for key, default in _TUNING.items()}
    check_choice("policy.dtype", tuning["dtype"], _DTYPES)
    own = {key: value for key, value in settings.items() if key not in _TUNING}
    with torch.random.fork_rng([]):  # new heads and adapters start alike on every rank
        torch.manual_seed(seed)
        policy = family(source, device, _DTYPES[tuning["dtype"]], **own)  # type: ignore[call-arg]
        policy._tune(tuning["lora"], tuning["checkpointing"])
    policy.config = {"base": source.name, "revision": source.revision, "settings": policy.resolved_settings | tuning}
    return policy
