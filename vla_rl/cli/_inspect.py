"""What a checkpoint is, from its config and its tensors' names and shapes alone."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from vla_rl._adapters.actor import actor_traits
from vla_rl._output.runs import write_result
from vla_rl._support.errors import check_count
from vla_rl.checkpoint import load_policy
from vla_rl.policies import Edited, Mini, Pretrained

_WEIGHT_BYTES = 4  # in float32
_TRAINED_BYTES = 16  # a float32 weight, its gradient, and Adam's two moments
_USUAL_RANK = 32


def inspect(source: str, settings: dict[str, Any], out: Path | None, gpus: int) -> dict[str, Any]:
    """Print and return what a checkpoint is, and the memory to run and train it. `settings` are `load_policy`'s."""
    check_count("gpus", gpus)
    policy = load_policy(source, "meta", **settings)
    traits = actor_traits(policy)
    editor = policy.arguments if isinstance(policy, Edited) else None
    trained = set(policy.rl_parameters() if traits.can_learn or editor else policy.parameters())
    frozen = policy.base if editor else policy
    result = {
        "policy": source,
        **_describe_weights(frozen),
        **({"editor": editor} if editor else {}),
        "trained_on": traits.trained_on,
        "conventions": _conventions(frozen),
        "trained_parameters": _count(trained),
        "gigabytes": _memory(policy, trained, gpus),
    }
    _show(result)
    print("Memory is for each device. Activations come on top: they grow with algorithm.microbatch_size.")
    return write_result(out, "inspect", result) if out else result


def _describe_weights(policy: nn.Module) -> dict[str, Any]:
    if not isinstance(policy, Pretrained):
        return {
            "family": "mini" if isinstance(policy, Mini) else "custom",
            "checkpoint_parameters": _count(policy.parameters()),
            "tensors": "names and shapes fit",
        }
    shapes = policy.source.shapes()
    if not shapes:
        verdict = "not checked: there is no weight file or index"
    elif None in shapes.values():
        verdict = "names fit; shapes need the weight files"
    else:
        verdict = "names and shapes fit"
    return {
        "family": policy.family,
        "checkpoint_parameters": policy.checkpoint_parameters,
        "checkpoint_tensors": len(shapes) or None,
        "tensors": verdict,
        "base": policy.config["base"],
        "settings": {key: value for key, value in policy.config["settings"].items() if not key.startswith("_")},
    }


def _conventions(policy: Any) -> dict[str, Any]:
    traits = actor_traits(policy)
    conventions: dict[str, Any] = {
        "cameras": list(policy.cameras),
        "image_size": traits.image_size,
        "framing": traits.framing.describe() if traits.framing else None,
        "horizon": traits.horizon,
        "actions": asdict(policy.action_spec),
    }
    if isinstance(policy, Pretrained):
        conventions.update(policy.conventions())
    elif isinstance(policy, Mini):
        conventions.update(head=policy.config["head"], frames="upright")
    return conventions


def _memory(policy: nn.Module, trained: set[nn.Parameter], gpus: int) -> dict[str, float]:
    weight_bytes = sum(parameter.nbytes for parameter in policy.parameters())
    frozen_bytes = weight_bytes - sum(parameter.nbytes for parameter in trained)
    count = _count(trained)
    needs = {
        "acting": weight_bytes,
        "training as set": frozen_bytes + _TRAINED_BYTES * count,
        # While it acts, a rank holds every weight whole, beside its share of the weights and moments.
        f"training sharded over {gpus}": frozen_bytes + (_WEIGHT_BYTES + _TRAINED_BYTES / gpus) * count,
    }
    if isinstance(policy, Pretrained) and not policy.config["settings"]["lora"]:
        under_lora = policy.parameters_under_lora(_USUAL_RANK)
        if under_lora:
            needs[f"training with policy.lora={_USUAL_RANK}"] = weight_bytes + _TRAINED_BYTES * under_lora
    return {name: float(f"{size / 1e9:.3g}") for name, size in needs.items()}


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _show(entries: dict[str, Any], indent: str = "") -> None:
    for key, value in entries.items():
        if value in (None, {}):
            continue
        if isinstance(value, dict):
            print(f"{indent}{key}:")
            _show(value, indent + "  ")
        elif type(value) is int:
            print(f"{indent}{key}: {value:,}")
        else:
            print(f"{indent}{key}: {value}")
