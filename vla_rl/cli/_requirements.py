"""What a command needs of its config, beyond each value being valid."""

from vla_rl._settings.commands import InspectSettings
from vla_rl._support.errors import UserError
from vla_rl.cli._parts import LIBERO, TARGET, Config
from vla_rl.cli._run.tools import WARP_BENCH_KEYS


def policy(config: Config) -> None:
    """Refuse a config with neither a policy nor a class to make one from."""
    if not config["policy"] and TARGET not in config["policy_settings"]:
        raise UserError("Give policy=PATH, the folder that `vla-rl sft` or `vla-rl train` wrote.")


def checkpoint_or_data(config: Config) -> None:
    """Refuse a config that has not just one of the two, or has keys that only the other takes."""
    if bool(config["policy"]) == bool(config["data"]):
        raise UserError("Give policy=PATH, a checkpoint's folder or a hub id, or else data=PATH, a data set.")
    if config["policy"]:
        for key in ("episodes", "fps", "redraw"):
            if config.get(key) is not None:
                raise UserError(f"{key} applies to data=. Leave it out.")
    elif config["policy_settings"] or config.get("gpus", InspectSettings.gpus) != InspectSettings.gpus:
        raise UserError("gpus and the keys under policy apply to policy=. Leave them out.")


def critic(config: Config) -> None:
    """Refuse a config with no critic."""
    if not config["steering"]:
        raise UserError("Give steering=PATH, the folder that `vla-rl critic` wrote.")


def data(config: Config) -> None:
    """Refuse a config with no data."""
    if not config["data"]:
        raise UserError("Give data=PATH: the folder that `vla-rl demos` wrote, another data set, or videos.")


def results(config: Config) -> None:
    """Refuse a config with no results."""
    if not config["results"]:
        raise UserError("Give results=A,B: folders that `vla-rl eval` wrote.")


def result(config: Config) -> None:
    """Refuse a config with no result."""
    if not config["result"]:
        raise UserError("Give result=PATH, the folder that `vla-rl eval` wrote.")


def robot(config: Config) -> None:
    """Refuse a config with no arm."""
    if not config["robot"]:
        raise UserError("Give robot=, the profile of an arm. docs/arm.md shows one.")


def fit_for_an_arm(config: Config) -> None:
    """Refuse what only a simulator can do, and a temperature that would have no effect."""
    if (config["policy"] or "").lower() == "scripted":
        raise UserError("The scripted expert needs the simulator's state. Try `vla-rl rehearse operator=scripted`.")
    if "algorithm" in config and config["temperature"] != 1:
        raise UserError("A policy that learns takes algorithm.temperature. Leave out temperature.")


def audit_scene(config: Config) -> None:
    """Refuse a scene's settings where nothing is simulated."""
    env = config["env"]
    if config["data"] and not env["tasks"] and any(env.values()):
        raise UserError("env.shift and env.perturb apply to simulated episodes. Give env.tasks as well.")


def bench_keys(config: Config) -> None:
    """Refuse settings that have no effect unless a policy is timed."""
    if config["policy"] or TARGET in config["policy_settings"]:
        return
    env = config["env"]
    used = ("tasks", "engine", *WARP_BENCH_KEYS) if env.get("engine") == "warp" else ("tasks", "renderer")
    usual = {TARGET: LIBERO.target, **LIBERO.defaults}
    for key, value in env.items():
        if key not in used and value != usual.get(key):
            raise UserError(f"env.{key} applies when a policy is timed. Give policy=, or leave it out.")
