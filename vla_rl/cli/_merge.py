"""Merge layers over a command's defaults, into its config."""

from collections.abc import Sequence

from vla_rl._settings.commands import SeveralModelsSettings
from vla_rl.cli._classes import UserSection
from vla_rl.cli._commands import Command
from vla_rl.cli._data import merge_data
from vla_rl.cli._interpolation import evaluate_expressions
from vla_rl.cli._keys import DATA_SECTIONS
from vla_rl.cli._layers import NAME, Layer, head, overlay
from vla_rl.cli._models import merge_model, merge_models, names_a_model
from vla_rl.cli._parts import TARGET, Config, Group
from vla_rl.cli._sections import check_class_name, merge_section, plan_section


def merge(command: Command, layers: Sequence[Layer]) -> Config:
    """Return every setting of the command. An unknown key is refused, but no value is checked yet."""
    defaults = command.defaults
    groups = [group.name for group in command.groups]
    usual = [(group, choice) for group in command.groups for choice in group.choices[:1]]
    suggestions = [f"{group.name}.{key}" for group, choice in usual for key in choice.defaults]
    for layer in layers:
        layer.check_keys([*defaults, *groups], suggestions=[*suggestions, "config", "recipe"])

    config: Config = {}
    for group in command.groups:
        inside = [layer.under(group.name) for layer in layers]
        if group.name == "reward":
            section = _merge_reward(group, inside)
        else:
            section = merge_section(group, inside, f"{group.name}.")
        if section is not None:
            config[group.name] = section

    sections = [*groups, "policy", "model", *DATA_SECTIONS]
    config.update(overlay([Layer(defaults), *(layer.without(sections) for layer in layers)]))
    for key in defaults.keys() & DATA_SECTIONS:
        config[key] = merge_data(key, layers)
    if "model" in defaults:
        inside = [layer.under("model") for layer in layers]
        several = SeveralModelsSettings in command.settings
        config["model"] = merge_models(inside) if several else merge_model(inside, "model")
    if "policy" in defaults:
        _merge_policy(config, [layer.under("policy") for layer in layers])
    evaluate_expressions(config)
    if str(config.get("device")).isdecimal():  # torch's short form
        config["device"] = f"cuda:{config['device']}"
    return config


def _merge_reward(group: Group, layers: Sequence[Layer]) -> Config | None:
    plan = plan_section(group, layers, "reward.")
    if plan is None:
        return None
    choice, user_class = plan.selection
    model_layers = [layer.under("model") for layer in plan.layers]
    if user_class:
        replaces_one_with_a_model = choice is not None and "model" in choice.defaults
        is_given = any(value is not None for layer in model_layers for value in layer.values.values())
        has_model = names_a_model(model_layers) or (replaces_one_with_a_model and is_given)
    else:
        has_model = any(layer.values for layer in model_layers)
    if not has_model:
        return plan.section(overlay(plan.layers, "reward."))
    values = overlay([layer.without(["model"]) for layer in plan.layers], "reward.")
    return plan.section({"model": merge_model(model_layers, "reward.model"), **values})


def _merge_policy(config: Config, layers: Sequence[Layer]) -> None:
    """`policy=` is where the weights come from. The keys beneath it go into `policy_settings`."""
    default = config["policy"]
    target = None
    kept: list[Layer] = []
    own_keys: set[str] = set()
    for layer in layers:
        config["policy"] = layer.values.get(NAME, config["policy"])
        if TARGET in layer.values:
            check_class_name(layer.values[TARGET], "policy.")
            if target not in (None, layer.values[TARGET]):  # what came before was meant for another class
                kept.clear()
            target = layer.values[TARGET]
        kept.append(layer.without([NAME, TARGET]))
        if target:
            own_keys.update(map(head, kept[-1].values))

    values = overlay(kept, "policy.")
    if target is None:
        config["policy_settings"] = values
        return
    config["policy_settings"] = UserSection({TARGET: target, **values}, values.keys() - own_keys, {})
    if config["policy"] == default:  # the class takes the place of mini, or of the scripted expert
        config["policy"] = None
