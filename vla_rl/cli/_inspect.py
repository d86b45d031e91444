"""What a checkpoint is, from its config and its tensors' names and shapes alone."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from vla_rl._output.runs import write_result
from vla_rl._support.errors import check_count
from vla_rl.checkpoint import load_policy
from vla_rl.policies import BasePolicy, Pretrained

_TRAINED_BYTES = 16  # a float32 weight, its gradient, and Adam's two moments
_USUAL_RANK = 32


def inspect(source: str, settings: dict[str, Any], out: Path | None, gpus: int) -> dict[str, Any]:
    check_count("gpus", gpus)
    policy = load_policy(source, "meta", **settings)
    result: dict[str, Any] = {"policy": source, "family": policy.family}
    conventions = {"cameras": list(policy.cameras), "image_size": policy.image_size, "horizon": policy.horizon}
    conventions["actions"] = asdict(policy.action_spec)  # type: ignore[assignment]
    if isinstance(policy, Pretrained):
        shapes = policy.source.shapes()
        checked = "names and shapes fit" if None not in shapes.values() else "names fit; shapes need the weight files"
        result |= {"checkpoint_parameters": policy.checkpoint_parameters, "checkpoint_tensors": len(shapes) or None}
        result |= {"tensors": checked if shapes else "not checked: there is no weight file or index"}
        result |= {"base": policy.config["base"], "settings": _public(policy.config["settings"])}
        conventions |= policy.conventions()
    else:
        result |= {"checkpoint_parameters": _count(policy.parameters()), "tensors": "names and shapes fit"}
        conventions |= {"head": policy.config["head"], "frames": "upright"}
    result |= {"trained_on": policy.trained_on, "conventions": conventions}
    result |= {"trained_parameters": _count(policy.rl_parameters()), "gigabytes": _memory(policy, gpus)}
    _show(result)
    print("Memory is for each device. Activations come on top: they grow with algorithm.microbatch_size.")
    return write_result(out, "inspect", result) if out else result


def _memory(policy: BasePolicy, gpus: int) -> dict[str, float]:
    trained = set(policy.rl_parameters())
    weights = sum(part.nbytes for part in policy.parameters())
    frozen, count = weights - sum(part.nbytes for part in trained), _count(trained)
    needs: dict[str, float] = {"acting": weights, "training as set": frozen + _TRAINED_BYTES * count}
    # While it acts, a rank holds every weight whole, beside its share of the weights and moments.
    needs[f"training sharded over {gpus}"] = frozen + (4 + _TRAINED_BYTES / gpus) * count
    if isinstance(policy, Pretrained) and policy._backbone() and not policy.config["settings"]["lora"]:
        layers = {part for module in policy._backbone() for part in module.modules() if isinstance(part, nn.Linear)}
        adapters = _USUAL_RANK * sum(layer.in_features + layer.out_features for layer in layers)
        heads = _count(part for head in policy._heads() for part in head.parameters())
        needs[f"training with policy.lora={_USUAL_RANK}"] = weights + _TRAINED_BYTES * (adapters + heads)
    return {name: float(f"{size / 1e9:.3g}") for name, size in needs.items()}


def _count(parameters: Any) -> int:
    return sum(part.numel() for part in parameters)


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith("_")}


def _show(entries: dict[str, Any], indent: str = "") -> None:
    for key, value in entries.items():
        if isinstance(value, dict) and value:
            print(f"{indent}{key}:")
            _show(value, indent + "  ")
        elif value not in (None, {}):
            print(f"{indent}{key}: {f'{value:,}' if type(value) is int else value}")
