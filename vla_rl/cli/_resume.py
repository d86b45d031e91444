"""The config of a run that is resumed: its record, with the few changes that keep it the same run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl._output.runs import CONFIG
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_flag
from vla_rl.cli._checks import check_values
from vla_rl.cli._classes import settle_classes
from vla_rl.cli._commands import Command
from vla_rl.cli._keys import PATH_KEYS, RESERVED_NAMES, exists
from vla_rl.cli._layers import Layer, flatten, last_value
from vla_rl.cli._merge import merge
from vla_rl.cli._parts import OPEN_ENV_KEYS, Config
from vla_rl.cli._records import recorded_values
from vla_rl.cli._trust import cannot_change, check_code_is_named
from vla_rl.cli._yaml import read_config

_FREE_KEYS = {
    *("out", "resume", "audit", "trackers", "policy.base"),
    # How the work is divided:
    *("device", "shard", "policy.checkpointing", "algorithm.microbatch_size"),
    *("env.threads", "env.num_envs", "env.overlap"),
    # How a reward's model is reached:
    *(f"reward.model.{key}" for key in ("device", "batch_size", "endpoint", "api_key_env")),
    *(f"reward.model.{key}" for key in ("concurrency", "timeout", "retries")),
}
_LENGTH_KEYS = {"train": ("iterations", "patience"), "deploy": ("episodes",)}
# A whole record has these. The last ones are missing from one that was cut short.
_RECORDED_KEYS = {
    "train": ("env", "algorithm", "reward", "seed", "out", "policy_settings"),
    "deploy": ("robot", "max_steps", "seed", "out", "policy_settings"),
}


def wants_to_resume(layers: Sequence[Layer]) -> bool:
    """Return the value of `resume`."""
    resume = last_value(layers, "resume", False)
    check_flag("resume", resume)
    return resume


def resumed_config(command: Command, layers: Sequence[Layer]) -> Config:
    """Return the config to go on with. The user's layers may repeat any setting, but change only some."""
    out = last_value(layers, "out", None)
    if not out or not isinstance(out, str):
        raise UserError("resume=true needs out=, the folder of the run.")
    folder = Path(os.path.expanduser(out))
    record = _read_record(command, folder / CONFIG)
    if command.name == "train":
        _check_has_latest(folder)
    check_code_is_named(command, record, layers, folder)

    stored = merge(command, [record])
    config = merge(command, [record, *layers])
    for key in OPEN_ENV_KEYS:  # null means the policy's own, which is what the run stored
        if config.get("env", {}).get(key, ...) is None:
            config["env"][key] = stored["env"].get(key)
    if _is_inside(config["policy"], folder):
        config["policy"] = stored["policy"]
    check_values(command, config)
    config = settle_classes(config)
    _check_same_run(flatten(stored), flatten(config), {*_FREE_KEYS, *_LENGTH_KEYS[command.name]})
    return config


def _read_record(command: Command, path: Path) -> Layer:
    if not path.is_file():
        raise UserError(f"There is no run to resume in {path.parent}. Check out=, or leave out resume=true.")
    remedy = "Check out=, or restore the file."
    record = read_config(path, remedy)
    if not record.keys() >= set(_RECORDED_KEYS[command.name]):
        raise UserError(f"{path} is not the whole config of a run of `vla-rl {command.name}`. {remedy}")
    return Layer(recorded_values(flatten(record), path), str(path), amendable=True)


def _check_has_latest(folder: Path) -> None:
    has_results = (folder / "checkpoint").exists() or (folder / "result.json").exists()
    if has_results and not (folder / "latest" / "policy.safetensors").exists():
        raise UserError(
            f"{folder} has no latest/ to resume from, and starting again would overwrite its results. "
            f"Restore latest/, or start a new run from policy={folder} with another out=."
        )


def _is_inside(path: Any, folder: Path) -> bool:
    if not isinstance(path, str) or path in RESERVED_NAMES or not exists(path):
        return False
    return Path(path).expanduser().resolve().is_relative_to(folder.resolve())


def _check_same_run(stored: Config, wanted: Config, free: set[str]) -> None:
    # A part that differs is named before its arguments, which then differ too.
    for key in sorted({**stored, **wanted}, key=lambda key: not key.endswith("._target_")):
        old = stored.get(key)
        new = wanted.get(key)
        if key in free or old == new:
            continue
        if key not in PATH_KEYS or not _are_same_paths(old, new):
            raise cannot_change(key, old)


def _are_same_paths(old: Any, new: Any) -> bool:
    """Whether they lead to the same place, or the new one stands in for something that has been moved."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(first == second or _are_same_paths(first, second) for first, second in zip(old, new, strict=True))
    if not isinstance(old, str) or not isinstance(new, str) or old.lower() in RESERVED_NAMES or not exists(new):
        return False
    if exists(old):
        return os.path.samefile(os.path.expanduser(old), os.path.expanduser(new))
    say(f"{old} is not here, so {new} stands in for it.")
    return True
