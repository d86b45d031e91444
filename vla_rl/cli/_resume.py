"""The config of a run that is resumed: its record, with the few changes that keep it the same run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl._output.runs import CONFIG, has_saved_work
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

_HOW_A_MODEL_IS_REACHED = ("device", "batch_size", "endpoint", "api_key_env", "concurrency", "timeout", "retries")
_FREE_KEYS = {
    *("out", "resume", "audit", "trackers", "policy.base"),
    # How the work is divided:
    *("device", "shard", "policy.checkpointing", "microbatch_size", "algorithm.microbatch_size"),
    *("env.threads", "env.num_envs", "env.overlap"),
    *(f"{section}.{key}" for section in ("model", "reward.model") for key in _HOW_A_MODEL_IS_REACHED),
}
_LENGTH_KEYS = {"train": ("iterations", "max_episodes", "patience"), "deploy": ("episodes",)}


def resumes(layers: Sequence[Layer]) -> bool:
    """Return whether there is a run to go on with. If `resume=true` finds none, the words start it."""
    resume = last_value(layers, "resume", False)
    check_flag("resume", resume)
    if not resume:
        return False
    folder = _folder(layers)
    if (folder / CONFIG).is_file():
        return True
    if has_saved_work(folder) or (folder / "result.json").exists():
        raise UserError(f"{folder} has no {CONFIG}. Restore it. If a program began the run, give that resume=True.")
    if all(layer.values.keys() <= {"resume", "out"} for layer in layers):
        raise UserError(f"There is no run to resume in {folder}. Check out=, or add the words that start one.")
    say(f"There is no run in {folder} yet, so this starts one.")
    return False


def resumed_config(command: Command, layers: Sequence[Layer]) -> Config:
    """Return the config to go on with. The user's layers may repeat any setting, but change only some."""
    folder = _folder(layers)
    record = _read_record(command, folder / CONFIG)
    if command.name == "train":
        _check_has_latest(folder)
    check_code_is_named(command, record, layers, folder)

    stored = merge(command, [record])
    config = merge(command, [record, *layers])
    for key in OPEN_ENV_KEYS:  # null means the policy's own, which is what the run stored
        if config.get("env", {}).get(key, ...) is None:
            config["env"][key] = stored["env"].get(key)
    if _is_inside(config.get("policy"), folder):
        config["policy"] = stored["policy"]
    check_values(command, config)
    config = settle_classes(config)
    _check_same_run(_comparable(stored), _comparable(config), {*_FREE_KEYS, *_LENGTH_KEYS.get(command.name, ())})
    return config


def _folder(layers: Sequence[Layer]) -> Path:
    out = last_value(layers, "out", None)
    if not out or not isinstance(out, str):
        raise UserError("resume=true needs out=, the folder of the run.")
    return Path(os.path.expanduser(out))


def _read_record(command: Command, path: Path) -> Layer:
    remedy = "Check out=, or restore the file."
    record = read_config(path, remedy)
    if not record.keys() >= _recorded_keys(command):
        raise UserError(f"{path} is not the whole config of a run of `vla-rl {command.name}`. {remedy}")
    return Layer(recorded_values(flatten(record), path), str(path), amendable=True)


def _recorded_keys(command: Command) -> set[str]:
    """Keys that every version has recorded. The last of them is missing from a record that was cut short."""
    keys = {"out", *(command.defaults.keys() & {"seed", "robot", "data", "model"})}
    keys.update(group.name for group in command.groups if group.default)
    return keys | {"policy_settings"} if "policy" in command.defaults else keys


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


def _comparable(config: Config) -> Config:
    values = flatten(config)
    if "model" in values:  # `progress bench` has a section for each of its models
        values["model"] = {
            label: {key: value for key, value in section.items() if key not in _HOW_A_MODEL_IS_REACHED}
            for label, section in values["model"].items()
        }
    return values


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
