"""Open a published checkpoint as the family that it belongs to."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch

from vla_rl._nn.devices import check_large_model, resolve_device, weights_must_fit
from vla_rl._settings.fields import rules
from vla_rl._settings.policies import TuningSettings
from vla_rl._support.errors import UserError, check_settings
from vla_rl.policies._embodiment import Embodiment
from vla_rl.policies._lerobot import LeRobot
from vla_rl.policies._openvla import OpenVLA
from vla_rl.policies._pretrained import Pretrained
from vla_rl.policies._source import Source
from vla_rl.policies._vlm import VlmPolicy

FAMILIES: dict[str, Any] = {family.family: family for family in (OpenVLA, LeRobot, VlmPolicy)}
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16}


def recognise(source: Source) -> type[Pretrained]:
    """Return the family that these files belong to."""
    for family in FAMILIES.values():
        if family.recognises_files(source):
            return family
    config = source.config()
    kind = config.get("model_type") or config.get("type")
    lacking = f"policy, but a {kind} model," if kind else "checkpoint"
    raise UserError(
        f"There is no {lacking} at {source.name}. Give a folder that `vla-rl sft` or `vla-rl train` wrote, or an "
        "OpenVLA, SmolVLA, pi0 or pi0.5 checkpoint."
    )


def open_pretrained(
    family: type[Pretrained], source: Source, device: str | torch.device, settings: Mapping[str, Any], seed: int = 0
) -> Pretrained:
    """Return `source` as a policy of `family`. `settings` holds the family's own, and those of `TuningSettings`."""
    shared = rules(TuningSettings)
    check_settings(family, settings.keys() - {"_layout", "_robot"}, shared)
    tuning = TuningSettings(**{key: value for key, value in settings.items() if key in shared})
    own = {key: value for key, value in settings.items() if key not in shared}
    if "_robot" in own:
        if not family.fits_other_robots:
            raise UserError(f"{source.name} cannot be given another robot. Use another checkpoint.")
        own["_robot"] = Embodiment.from_json(own["_robot"])
    target = resolve_device(device, allow_meta=True)
    if device == "auto" and target.type == "cpu":
        parameters = sum(math.prod(shape or ()) for shape in source.shapes().values())
        check_large_model(device, parameters, source.name)
    with torch.random.fork_rng([]), weights_must_fit(source.name):
        torch.manual_seed(seed)  # new heads and adapters start alike on every rank
        policy = family(source, target, _DTYPES[tuning.dtype], **own)  # type: ignore[call-arg, arg-type]
        policy.set_trainable(tuning)
    all_settings = policy.resolved_settings | asdict(tuning)
    if policy.robot:
        all_settings["_robot"] = policy.robot.to_json()
    policy.config = {"base": source.name, "revision": source.revision, "settings": all_settings}
    return policy
