"""`vla-rl COMMAND key=value ...`. Heavy modules are imported only by the commands that need them."""

import functools
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from vla_rl import __version__, _config
from vla_rl._console import say
from vla_rl._errors import UserError, check_choice, check_flag, check_number, unknown
from vla_rl._files import explain, write_text

__all__ = ["main"]

Config = dict[str, Any]
_CONFIG = "config.yaml"
_FREE_ON_RESUME = ("iterations", "audit", "device", "trackers", "env.threads", "env.num_envs")


def main(argv: list[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(__version__)
        return 0
    if command == "progress" and words and words[0] not in ("--help", "-h"):
        command = f"progress {words.pop(0)}"
    if command in ("--help", "-h", "help", "progress"):
        names = [name for name in _COMMANDS if command != "progress" or name.startswith(command)]
        lines = [f"  {name:17}{_help(name).splitlines()[0]}" for name in names]
        print(
            "Usage: vla-rl COMMAND key=value ...\n",
            *lines,
            "\n`vla-rl COMMAND --help` shows an example and every key.",
            sep="\n",
        )
        return 0
    out = None
    try:
        check_choice("command", command, _COMMANDS)
        if {"--help", "-h"} & set(words):
            print(_help(command))
            return 0
        config = _config.parse(command, words)
        check_flag("resume", config.get("resume", False))
        if config.get("resume"):
            config = _resumed(config, words)
        out = _claim(config, command)
        return _COMMANDS[command](config, out) or 0
    except (UserError, OSError) as error:
        say(f"Error: {explain(error) if isinstance(error, OSError) else error}")
        return 2
    except KeyboardInterrupt:
        say(
            "Stopped." + (f" To go on: vla-rl train resume=true {shlex.quote(f'out={out}')}" if _resumable(out) else "")
        )
        return 130
    finally:
        if out:
            _release(out)


def _help(command: str) -> str:
    """A command's config file is its help: the comment at the top, then every key with its remark."""

    def text(name: str) -> str:
        return files("vla_rl.configs").joinpath(f"{name}.yaml").read_text()

    head, _, keys = text(command.replace(" ", "_")).partition("\n\n")
    blocks = [block for block in keys.split("\n\n") if not block.startswith("defaults:")]
    if "- env: libero" in keys:
        blocks.append("env:\n" + "".join(f"  {line}\n" for line in text("env/libero").splitlines()))
    for group in {"train": ("algorithm", "reward", "curriculum"), "progress score": ("model",)}.get(command, ()):
        for name in _config.choices(group):
            lines = [line for line in text(f"{group}/{name}").splitlines() if not line.startswith("_target_")]
            blocks.append(f"{group}={name}:\n" + "".join(f"  {line}\n" for line in lines))
    return "\n".join(line[2:] for line in head.splitlines()) + "\n\nKeys and defaults:\n\n" + "\n".join(blocks)


def _claim(config: Config, command: str) -> Path | None:
    """Make sure that the output folder is new and writable before any long work."""
    if command == "doctor" and not config["out"]:
        return None
    from vla_rl._runs import check_unused

    config["out"] = config["out"] or f"runs/{command.replace(' ', '-')}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    out = Path(config["out"]).expanduser()
    if not config.get("resume"):
        check_unused(out)
        write_text(out / _CONFIG, _config.dump(config))
    return out


def _resumable(out: Path | None) -> bool:
    return out is not None and any(out.glob("latest/[!.]*"))  # a hidden file is a save that did not finish


def _release(out: Path) -> None:
    """A refused run leaves nothing behind, so that the mended command can use the same folder."""
    left = [entry for entry in out.iterdir() if not entry.name.startswith(".")] if out.is_dir() else []
    if [entry.name for entry in left] == [_CONFIG]:
        left[0].unlink()
        if not any(out.iterdir()):
            out.rmdir()
    elif (out / "report.html").exists():
        say(f"Report: {out / 'report.html'}")


def _resumed(given: Config, words: list[str]) -> Config:
    """The stored config of the run. Settings that would make it another run may be repeated, but not changed."""
    if not given["out"]:
        raise UserError("resume=true needs out=, the folder of the run.")
    config = _config.load(Path(given["out"]).expanduser() / _CONFIG)
    stored, named = dict(_config.flatten(config)), {word.partition("=")[0].lstrip("+") for word in words}
    for key, value in _config.flatten(given):
        named |= {key} if key.startswith("reward.model.") and "reward.model" in named else set()
        if key in named & {*_FREE_ON_RESUME, "out", "resume"}:
            _config.assign(config, key, value)
        elif key.removesuffix("._target_") in named and key != "policy" and value != stored.get(key):
            raise UserError(f"This run has {key}={stored.get(key)}, which cannot change on resuming. Start a new run.")
    return config


def _actor(source: str | None, device: str) -> Any:
    if not source:
        raise UserError("Give policy=PATH, the folder that `vla-rl sft` or `vla-rl train` wrote.")
    if source.lower() == "scripted":
        from vla_rl.sim.expert import ScriptedExpert

        return ScriptedExpert()
    if source == "mini":
        raise UserError("A new mini policy knows nothing. Clone one with `vla-rl sft`, and give its folder as policy=.")
    # Torch's threads would spin between calls, and take the cores from the simulator's.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from vla_rl.checkpoint import load_policy

    return load_policy(source, device)


def _sampler(config: Config, samples: bool, remedy: str) -> Any:
    """The policy, at the temperature asked for."""
    actor, temperature = _actor(config["policy"], config.get("device", "cpu")), config["temperature"]
    check_number("temperature", temperature, 1e-6)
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
    defaults["num_envs"] = min(os.cpu_count() or 1, 4) if env["engine"] == "official" else 16
    env.update({key: value for key, value in defaults.items() if env[key] is None})
    if env["tasks"] is None:
        raise UserError("Name the tasks, as in env.tasks=[libero_object/0].")
    write_text(out / _CONFIG, _config.dump(config | ({"resume": False} if "resume" in config else {})))
    return _config.build(env, "env")


def _rest(config: Config, *used: str) -> Config:
    return {key: value for key, value in config.items() if key not in ("out", "env", "policy", "temperature", *used)}


def _data(config: Config) -> str:
    if not config["data"]:
        raise UserError("Give data=PATH: the folder that `vla-rl demos` wrote, another data set, or videos.")
    return config["data"]


def _demos(config: Config, out: Path) -> None:
    from vla_rl.demos import record_demos

    expert = _sampler(config, config["rollouts"], "Add rollouts=true.")
    if not expert.cameras:
        filming = {"cameras": ["agentview", "wrist"], "image_size": 64}
        config["env"] |= {key: value for key, value in filming.items() if config["env"][key] is None}
    record_demos(expert, _env_maker(config, out, [expert], ("shift", "perturb")), out, **_rest(config))


def _sft(config: Config, out: Path) -> None:
    check_choice("policy to clone into", config["policy"], ["mini"])
    data = _data(config)
    from vla_rl.sft import sft

    sft(data, out, **_rest(config, "data"))


def _train(config: Config, out: Path) -> None:
    policy = _actor(str(out / "latest") if _resumable(out) else config["policy"], config["device"])
    if not hasattr(policy, "score"):
        raise UserError(
            "The scripted expert cannot learn. Clone it with `vla-rl demos` and `vla-rl sft`, and train that."
        )
    from vla_rl.train import train

    parts = {
        name: _config.build(config[name], name)() for name in ("algorithm", "curriculum", "reward") if name in config
    }
    train(
        policy, _env_maker(config, out, [policy], ("shift", "perturb")), out, **parts, **_rest(config, "device", *parts)
    )


def _critic(config: Config, out: Path) -> None:
    data, policy = _data(config), _sampler(config, config["method"] == "calql", "Only method=calql does.")
    if not hasattr(policy, "score"):
        raise UserError("A critic reads the scene through a policy's backbone. Give a checkpoint as policy=.")
    from vla_rl.critic import train_critic

    train_critic(policy, data, out, **_rest(config, "data", "device"))


def _eval(config: Config, out: Path) -> None:
    if config["setting"] not in ("official", "trained"):
        raise unknown("setting", config["setting"], ("official", "trained"))
    actors = [_sampler(config, bool(config["steering"]) or not config["greedy"], "Add greedy=false, or steering=.")]
    actors += [_actor(config["compare"], config["device"])] if config["compare"] else []
    if config["steering"]:
        from vla_rl.critics import QCritic
        from vla_rl.steering import Steered

        critic = None if config["steering"].lower() == "random" else QCritic.load(config["steering"], config["device"])
        actors[0] = Steered(actors[0], critic, config["candidates"], config["beta"])
    elif (config["candidates"], config["beta"]) != (16, 0):
        raise UserError("candidates and beta apply to steering. Give steering=PATH, a run of `vla-rl critic`.")
    from vla_rl.evaluate import evaluate

    make_env = _env_maker(config, out, actors, ("shift", "perturb") if config["setting"] == "trained" else ())
    labels = {key: config[key] for key in ("policy", "compare", "setting", "steering", "temperature")}
    evaluate(
        actors[0],
        make_env,
        out,
        compare=actors[1] if actors[1:] else None,
        labels=labels,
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
    from vla_rl._bench import bench

    bench(out, tasks=config["env"]["tasks"], renderer=config["env"]["renderer"], **_rest(config))


def _doctor(config: Config, out: Path | None) -> int:
    from vla_rl._doctor import doctor

    return 0 if doctor(out) else 1


_COMMANDS: dict[str, Callable[..., int | None]] = {
    "demos": _demos,
    "sft": _sft,
    "train": _train,
    "eval": _eval,
    "critic": _critic,
    **{f"progress {name}": functools.partial(_progress, name) for name in ("score", "fit", "bench", "audit", "curate")},
    "bench": _bench,
    "doctor": _doctor,
}
