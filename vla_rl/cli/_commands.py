"""From each command's config to the function that does its work. Heavy modules are imported only where needed."""

import functools
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_number, check_settings, require, unknown
from vla_rl._support.files import write_text
from vla_rl.cli import _config

Config = dict[str, Any]
CONFIG = "config.yaml"
opened = ExitStack()  # connections to policy servers and the like, for the length of a command


def resumable(out: Path | None) -> bool:
    return out is not None and (out / "latest" / "policy.safetensors").exists()


def _actor(source: str | None, device: str, settings: Config) -> Any:
    if not source:
        raise UserError("Give policy=PATH, the folder that `vla-rl sft` or `vla-rl train` wrote.")
    if source.lower().startswith(("ws://", "wss://")):
        from vla_rl.remote import RemotePolicy

        check_settings(RemotePolicy, settings)
        return opened.enter_context(closing(RemotePolicy(source, **settings)))
    if source.lower() == "scripted":
        if settings:
            raise UserError(f"The scripted expert takes no settings. Leave out policy.{min(settings)}.")
        from vla_rl.sim.expert import ScriptedExpert

        return ScriptedExpert()
    if source == "mini":
        raise UserError("A new mini policy knows nothing. Clone one with `vla-rl sft`, and give its folder as policy=.")
    # Torch's threads would spin between calls, and take the cores from the simulator's.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from vla_rl.checkpoint import load_policy

    return load_policy(source, device, **settings)


def _sampler(config: Config, samples: bool, remedy: str) -> Any:
    """The policy, at the temperature asked for."""
    check_number("temperature", temperature := config["temperature"], 1e-6)
    actor = _actor(config["policy"], config.get("device", "cpu"), config["policy_settings"])
    if temperature != 1:
        if not (samples and hasattr(actor, "temperature")):
            raise UserError(f"temperature applies to a checkpoint that samples. {remedy}")
        actor.temperature = temperature
    return actor


def _env_maker(config: Config, out: Path, actors: list[Any], inherit: tuple[str, ...]) -> Callable[..., Any]:
    """Fill the environment's open settings from the policy, and record them."""
    env, trained_on = config["env"], getattr(actors[0], "trained_on", {})
    defaults = {key: trained_on.get(key) for key in ("tasks", *inherit)}
    defaults["cameras"] = list(dict.fromkeys(camera for actor in actors for camera in actor.cameras))
    defaults["image_size"] = next((actor.image_size for actor in actors if hasattr(actor, "image_size")), 256)
    defaults["num_envs"] = {"official": min(os.cpu_count() or 1, 4), "warp": 64}.get(env.get("engine"), 16)
    env.update({key: value for key, value in defaults.items() if key in env and env[key] is None})
    if env["tasks"] is None:
        raise UserError(f"Name the tasks, as in env.tasks={'NAME' if 'simulator' in env else '[libero_object/0]'}.")
    if ranks.leads():
        write_text(out / CONFIG, _config.dump(config | ({"resume": False} if "resume" in config else {})))
    return _config.build(env, "env")


def _rest(config: Config, *used: str) -> Config:
    handled = ("out", "env", "policy", "policy_settings", "temperature", *used)
    return {key: value for key, value in config.items() if key not in handled}


def _data(config: Config) -> str:
    if not config["data"]:
        raise UserError("Give data=PATH: the folder that `vla-rl demos` wrote, another data set, or videos.")
    return config["data"]


def _demos(config: Config, out: Path) -> None:
    from vla_rl.demos import record_demos

    expert = _sampler(config, config["rollouts"], "Add rollouts=true.")
    if not expert.cameras and "simulator" not in config["env"]:
        filming = {"cameras": ["agentview", "wrist"], "image_size": 64}
        config["env"] |= {key: value for key, value in filming.items() if config["env"][key] is None}
    record_demos(expert, _env_maker(config, out, [expert], ("shift", "perturb")), out, **_rest(config))


def _sft(config: Config, out: Path) -> None:
    data = _data(config)
    from vla_rl.sft import sft

    sft(
        data, out, policy=config["policy"] or "mini", policy_settings=config["policy_settings"], **_rest(config, "data")
    )


def _trainable(source: str | None, config: Config) -> Any:
    policy = _actor(source, config["device"], config["policy_settings"])
    if not hasattr(policy, "score"):
        raise UserError(
            "The scripted expert and remote policies cannot learn. Give a checkpoint, or clone one with `vla-rl demos` "
            "and `vla-rl sft`."
        )
    return policy


def _train(config: Config, out: Path) -> None:
    if config["policy"] == "mini" and "simulator" in config["env"] and not resumable(out):
        policy, make_env = _from_nothing(config, out)
    else:
        policy = _trainable(str(out / "latest") if resumable(out) else config["policy"], config)
        make_env = _env_maker(config, out, [policy], ("shift", "perturb"))
    from vla_rl.train import train

    parts = {
        name: _config.build(config[name], name)() for name in ("algorithm", "curriculum", "reward") if name in config
    }
    train(policy, make_env, out, **parts, **_rest(config, "device", *parts))


def _from_nothing(config: Config, out: Path) -> tuple[Any, Callable[..., Any]]:
    """A new `mini` that fits the environment, which is made only once: Isaac cannot start twice."""
    from vla_rl.train import untrained_mini

    views = config["env"]["views"]
    blank = SimpleNamespace(cameras=list(views) if isinstance(views, dict) else [], image_size=64)
    env = opened.enter_context(closing(_env_maker(config, out, [blank], ())()))
    return untrained_mini(env, config["policy_settings"], config["seed"], config["device"]), lambda: env


def _critic(config: Config, out: Path) -> None:
    data, policy = _data(config), _sampler(config, config["method"] == "calql", "Only method=calql does.")
    from vla_rl.critic import train_critic

    train_critic(policy, data, out, **_rest(config, "data", "device"))


def _steered(config: Config) -> Any:
    """The policy, steered if that is asked for."""
    if not config["steering"] and (config["candidates"], config["beta"]) != (16, 0):
        raise UserError("candidates and beta apply to steering. Give steering=PATH, a run of `vla-rl critic`.")
    actor = _sampler(config, bool(config["steering"]) or not config["greedy"], "Add greedy=false, or steering=.")
    if not config["steering"]:
        return actor
    from vla_rl.critics import QCritic
    from vla_rl.steering import Steered

    critic = None if config["steering"].lower() == "random" else QCritic.load(config["steering"], config["device"])
    return Steered(actor, critic, config["candidates"], config["beta"])


def _serve(config: Config, out: None) -> None:
    actor = _steered(config)
    from vla_rl.serve import serve

    serve(actor, **_rest(config, "steering", "candidates", "beta", "device"))


def _deploy(config: Config, out: Path) -> None:
    for module in ("cyclonedds", "rosbags"):
        require(module, "ros")
    from vla_rl.real._profile import load_profile

    for source in config["robot"] or ():  # before a policy's gigabytes are loaded
        load_profile(source)
    if (config["policy"] or "").lower() == "scripted":
        raise UserError("The scripted expert needs the simulator's state. Try `vla-rl rehearse operator=scripted`.")
    if "algorithm" in config and config["temperature"] != 1:
        raise UserError("A policy that learns takes algorithm.temperature. Leave out temperature.")
    actor = None if (config["policy"] or "").lower() == "operator" else _steered(config)
    from vla_rl.deploy import deploy

    parts = {name: _config.build(config[name], name)() for name in ("algorithm", "reward") if name in config}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the arm is stopped, and the episode kept
    rest = _rest(config, "robot", "steering", "candidates", "beta", "device", *parts)
    deploy(actor, config["robot"] or (), out, **parts, **rest)


def _guard(config: Config, out: Path) -> None:
    if not config["robot"]:
        raise UserError("Give robot=, the profile of an arm. docs/arm.md shows one.")
    from vla_rl._output.runs import write_result
    from vla_rl.real._guard_app import write_guard
    from vla_rl.real._profile import load_profile

    write_guard(profile := load_profile(config["robot"]), out / "guard.pyz")
    write_result(out, "guard", {"profile": profile.values, "digest": profile.digest})
    say(f"Copy {out / 'guard.pyz'} to the robot's computer, source ROS 2 there, and run: python3 guard.pyz")


def _rehearse(config: Config, out: None) -> None:
    for module in ("cyclonedds", "rosbags"):
        require(module, "ros")
    from vla_rl.deploy._rehearsal import rehearse
    from vla_rl.real._profile import load_profile
    from vla_rl.sim.env import LiberoEnv

    profile = load_profile(config["robot"] or "simulated")
    rehearse(
        profile, functools.partial(LiberoEnv, **config["env"], image_size=profile.image_size), **_rest(config, "robot")
    )


def _inspect(config: Config, out: Path | None) -> None:
    if not config["policy"]:
        raise UserError("Give policy=PATH: a checkpoint's folder, or a hub id.")
    from vla_rl.cli._inspect import inspect

    inspect(config["policy"], config["policy_settings"], out, config["gpus"])


def _export(config: Config, out: Path) -> None:
    policy = _actor(config["policy"], "cpu", config["policy_settings"])
    from vla_rl._output.runs import write_result
    from vla_rl.checkpoint import export_policy

    export_policy(policy, out / "checkpoint")
    write_result(out, "export", {"policy": config["policy"], "base": policy.config["base"]})
    say(f"Exported to {out / 'checkpoint'}, in the layout of {policy.config['base']}.")


def _eval(config: Config, out: Path) -> None:
    if config["setting"] not in ("official", "trained"):
        raise unknown("setting", config["setting"], ("official", "trained"))
    actors = [_steered(config)] + ([_actor(config["compare"], config["device"], {})] if config["compare"] else [])
    from vla_rl.evaluate import evaluate

    make_env = _env_maker(config, out, actors, ("shift", "perturb") if config["setting"] == "trained" else ())
    labels = {key: config[key] for key in ("policy", "compare", "setting", "steering", "temperature")}
    evaluate(
        actors[0],
        make_env,
        out,
        compare=actors[1] if actors[1:] else None,
        labels=labels | {"policy_settings": getattr(actors[0], "resolved_settings", config["policy_settings"])},
        **_rest(config, "device", "candidates", "beta", *labels),
    )


class _Models(Mapping[str, Any]):
    """Each is built when it is asked for, so that several VLMs need not fit in memory together."""

    def __init__(self, sections: dict[str, Config]) -> None:
        self._builders = {name: _config.build(section, "model") for name, section in sections.items()}

    def __getitem__(self, name: str) -> Any:
        return self._builders[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._builders)

    def __len__(self) -> int:
        return len(self._builders)


def _progress(name: str, config: Config, out: Path) -> None:
    arguments = _rest(config, "model")
    if name != "audit" or config["data"]:
        from vla_rl.data import read_episodes

        read_episodes(_data(config))  # a wrong path is found before a model's gigabytes are loaded
    from vla_rl import assess

    if name == "bench":
        arguments["models"] = _Models(config["model"])
    elif name != "fit":
        arguments["model"] = _config.build(config["model"], "model")()
    if name == "audit" and (config["env"]["tasks"] or not config["data"]):
        from vla_rl.sim.env import LiberoEnv

        trained_on = getattr(arguments["model"], "trained_on", {})
        scene: Config = {"tasks": ["libero_object/0"]} | ({} if config["env"]["tasks"] else trained_on)
        scene |= {key: value for key, value in config["env"].items() if value is not None}
        arguments["make_env"] = functools.partial(LiberoEnv, **scene)
    elif name == "audit" and any(config["env"].values()):
        raise UserError("env.shift and env.perturb apply to simulated episodes. Give env.tasks as well.")
    getattr(assess, name)(out=out, **arguments)


def _bench(config: Config, out: Path) -> None:
    from vla_rl._benchmarks._speed import SUITES_FIRST_TASKS, bench, bench_policy, bench_warp

    if config["policy"]:
        policy = _trainable(config["policy"], config)
        make_env = _env_maker(config, out, [policy], ())
        bench_policy(out, policy, make_env, config["repeats"], config["microbatch_size"])
        return
    env, usual = config["env"], _config.parse("bench", [])["env"]
    own = ("engine", "num_envs", "image_size", "max_contacts") if env["engine"] == "warp" else ("renderer",)
    if changed := [key for key in env if key not in ("tasks", *own) and env[key] != usual.get(key)]:
        raise UserError(f"env.{changed[0]} applies when a policy is timed. Give policy=, or leave it out.")
    if env["engine"] == "warp":
        settings = {key: env[key] for key in own[1:] if env[key] is not None}
        bench_warp(out, env["tasks"] or SUITES_FIRST_TASKS, settings, config["repeats"])
    else:
        bench(out, env["tasks"] or SUITES_FIRST_TASKS, env["renderer"], config["repeats"], config["scaling"])


def _doctor(config: Config, out: Path | None) -> int:
    from vla_rl.cli._doctor import doctor

    return 0 if doctor(out) else 1


COMMANDS: dict[str, Callable[..., int | None]] = {
    "demos": _demos,
    "sft": _sft,
    "train": _train,
    "eval": _eval,
    "critic": _critic,
    "serve": _serve,
    "deploy": _deploy,
    "guard": _guard,
    "rehearse": _rehearse,
    "inspect": _inspect,
    "export": _export,
    **{f"progress {name}": functools.partial(_progress, name) for name in ("score", "fit", "bench", "audit", "curate")},
    "bench": _bench,
    "doctor": _doctor,
}
