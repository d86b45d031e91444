"""All that can be refused before anything heavy is imported."""

import os
import re
from collections.abc import Iterator
from typing import Any

from vla_rl._settings.commands import SeveralModelsSettings
from vla_rl._settings.fields import Settings, check_value, rules
from vla_rl._settings.policies import MiniSettings
from vla_rl._settings.serve import RemoteSettings
from vla_rl._support.errors import UserError
from vla_rl.cli._commands import Command
from vla_rl.cli._keys import PATH_KEYS, exists, is_server
from vla_rl.cli._layers import flatten
from vla_rl.cli._parts import LIBERO, MODEL, POLICY_SETTINGS, TARGET, Config, Group, values_for


def check_values(command: Command, config: Config) -> None:
    """Refuse a value of the wrong type or past a limit, and values that exclude each other."""
    models = list(_model_sections(command, config))
    _check_no_secret(config, models)
    for settings in command.settings:
        settings(**values_for(settings, config))
    for group in command.groups:
        if group.name in config:
            _check_section(group, config[group.name])
    for section in models:
        _check_section(MODEL, section)
    if "policy" in config:
        _check_policy(config["policy"], config["policy_settings"])
    if any(str(section.get("device")).startswith("meta") for section in [config, *models]):
        raise UserError("The device 'meta' holds no weights. Use device=cpu, or see `vla-rl doctor`.")
    _check_homes(config)


def check_inputs(command: Command, config: Config) -> None:
    """Refuse a command that lacks what it needs, or names a task that does not exist."""
    for check in command.checks:
        check(config)
    env = config.get("env", {})
    if env.get("tasks") is not None and env.get(TARGET, LIBERO.target) == LIBERO.target:
        from vla_rl.sim.tasks import resolve_tasks

        resolve_tasks(env["tasks"])


def _model_sections(command: Command, config: Config) -> Iterator[Config]:
    if SeveralModelsSettings in command.settings:
        yield from config["model"].values()
        return
    for section in (config.get("model"), config.get("reward", {}).get("model")):
        if isinstance(section, dict) and TARGET in section:
            yield section


def _check_section(group: Group, section: Config) -> None:
    for choice in group.with_target(section.get(TARGET))[:1]:  # a user's class checks its own arguments
        choice.settings(**values_for(choice.settings, section))


def _check_policy(source: Any, settings: Config) -> None:
    if not isinstance(source, str | None):
        raise UserError(f"policy must be a name or a path, not {source!r}.")
    for key, value in settings.items():
        if key in ("source", "device", "policy_class"):  # `load_policy` has arguments of these names
            raise UserError(f"Unknown key 'policy.{key}'. Use policy=, device= or policy.{TARGET}=.")
        if TARGET not in settings:
            _check_policy_setting(key, value, _possible_families(source))


def _possible_families(source: str | None) -> list[type[Settings]]:
    if source == "mini":
        return [MiniSettings]
    if is_server(source):
        return [RemoteSettings]
    return [settings for settings in POLICY_SETTINGS.values() if settings is not RemoteSettings]


def _check_policy_setting(key: str, value: Any, families: list[type[Settings]]) -> None:
    """The policy's family is not known yet, so a value is refused only if every family with that key refuses it."""
    refusals = []
    for settings in families:
        if key in rules(settings):
            try:
                check_value(f"policy.{key}", value, *rules(settings)[key])
                return
            except UserError as refusal:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]


def _check_no_secret(config: Config, models: list[Config]) -> None:
    """This comes first, since other messages quote values, and the config is stored."""
    advice = "Put the key in an environment variable, and give only its name, as {}api_key_env."
    if re.match(r"(?i)wss?://.*[@?]", str(config.get("policy"))) or _holds_a_key(config.get("policy_settings", {})):
        raise UserError(advice.format("policy."))
    parts = [(f"{name}.", config.get(name) or {}) for name in ("algorithm", "reward")]
    for prefix, section in [*(("model.", section) for section in models), *parts, ("", config)]:
        asks_a_vlm = prefix == "model." or ("api_key_env" in section and "endpoint" in section)
        if asks_a_vlm and (re.search(r"[@?]", str(section.get("endpoint"))) or _holds_a_key(section)):
            raise UserError(advice.format(prefix))


def _holds_a_key(section: Config) -> bool:
    variable = section.get("api_key_env")
    return bool(variable) and not (isinstance(variable, str) and variable.isidentifier())


def _check_homes(config: Config) -> None:
    for key, value in flatten(config).items():
        if key not in PATH_KEYS and key != "out":
            continue
        for path in value if isinstance(value, list) else [value]:
            if isinstance(path, str) and os.path.expanduser(path).startswith("~"):
                hint = f"Write ./{path}" if exists(path) else "Give the whole path"
                raise UserError(f"{key}={path} begins with the home folder of a user who does not exist. {hint}.")
