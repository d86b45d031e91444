"""From a command's words to its checked config."""

import os
from collections.abc import Sequence

from vla_rl.cli._checks import check_inputs, check_values
from vla_rl.cli._classes import settle_classes
from vla_rl.cli._commands import COMMANDS
from vla_rl.cli._layers import Layer, last_value, user_layers
from vla_rl.cli._merge import merge
from vla_rl.cli._parts import Config
from vla_rl.cli._resume import resumed_config, resumes


def parse(name: str, words: Sequence[str]) -> Config:
    """Return the config that the words give, with its values checked. No class is imported, and no run is read."""
    command = COMMANDS[name]
    config = merge(command, _with_length(name, user_layers(name, words, command.name_lists)))
    check_values(command, config)
    return config


def prepare(name: str, words: Sequence[str]) -> Config:
    """Return the config to run: that of the words, or that of the run which they resume. Nothing is written."""
    command = COMMANDS[name]
    if command.shares_cores:
        # Torch's threads would spin between calls, and take the cores. A user's class may be the first to import it.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    layers = user_layers(name, words, command.name_lists)
    if "resume" in command.defaults and resumes(layers):
        config = resumed_config(command, layers)
        check_inputs(command, config)
        return config
    config = merge(command, _with_length(name, layers))
    if "resume" in config:
        config["resume"] = False
    check_values(command, config)
    check_inputs(command, config)
    return settle_classes(config)


def _with_length(name: str, layers: list[Layer]) -> list[Layer]:
    """The default number of iterations would cut short a run that is given its length in episodes."""
    if name == "train" and last_value(layers, "max_episodes", None):
        return [Layer({"iterations": None}), *layers]
    return layers
