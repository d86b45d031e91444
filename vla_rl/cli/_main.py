"""`vla-rl COMMAND key=value ...`. Here the words are read, and the output folder is claimed or resumed."""

import os
import shlex
import sys
import time
from importlib.resources import files
from pathlib import Path

from vla_rl import __version__
from vla_rl._distributed import collective
from vla_rl._support import ranks
from vla_rl._support.console import console, say
from vla_rl._support.errors import UserError, check_choice, check_flag
from vla_rl._support.files import explain, write_text
from vla_rl.cli import _config
from vla_rl.cli._commands import COMMANDS, CONFIG, Config, opened, resumable

_FREE_ON_RESUME = {"iterations", "patience", "audit", "trackers", "policy.base"}
_FREE_ON_RESUME |= {"device", "shard", "policy.checkpointing", "algorithm.microbatch_size"}
_FREE_ON_RESUME |= {"env.threads", "env.num_envs", "env.overlap"}


def main(argv: list[str] | None = None) -> int:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command == "--version":
        print(__version__)
        return 0
    if command == "progress" and words and words[0] not in ("--help", "-h"):
        command = f"progress {words.pop(0)}"
    if command in ("--help", "-h", "help", "progress"):
        names = [name for name in COMMANDS if command != "progress" or name.startswith(command)]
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
        check_choice("command", command, COMMANDS)
        if {"--help", "-h"} & set(words):
            print(_help(command))
            return 0
        if ranks.size() > 1 and command not in ("train", "eval"):
            raise UserError("Only train and eval use several ranks. Run this command without torchrun.")
        config = _config.parse(command, words)
        check_flag("resume", config.get("resume", False))
        if config.get("resume"):
            config = _resumed(config, words)
        out = _claim(config, command)
        with opened:
            return COMMANDS[command](config, out) or 0
    except (UserError, OSError) as error:
        console.print(f"Error: {explain(error) if isinstance(error, OSError) else error}")  # on any rank
        return 2
    except KeyboardInterrupt:
        say("Stopped." + (f" To go on: vla-rl train resume=true {shlex.quote(f'out={out}')}" if resumable(out) else ""))
        return 130
    finally:
        if out and ranks.leads():
            _release(out)


def _help(command: str) -> str:
    """A command's config file is its help: the comment at the top, then every key with its remark."""

    def text(name: str) -> str:
        return files("vla_rl.configs").joinpath(f"{name}.yaml").read_text()

    head, _, keys = text(command.replace(" ", "_")).partition("\n\n")
    blocks = [block for block in keys.split("\n\n") if not block.startswith("defaults:")]
    if "- env: libero" in keys:
        blocks.append(_section("env", text("env/libero").splitlines()))
    if command in ("train", "eval"):
        others = ", ".join(name for name in _config.choices("env") if name != "libero")
        blocks.append(_section(f"env={others}", text("env/gymnasium").splitlines()))
    for group in {"train": ("algorithm", "reward", "curriculum"), "progress score": ("model",)}.get(command, ()):
        for name in _config.choices(group):
            lines = [line for line in text(f"{group}/{name}").splitlines() if not line.startswith("_target_")]
            blocks.append(_section(f"{group}={name}", lines))
    return "\n".join(line[2:] for line in head.splitlines()) + "\n\nKeys and defaults:\n\n" + "\n".join(blocks)


def _section(title: str, lines: list[str]) -> str:
    return f"{title}:\n" + "".join(f"  {line}\n" for line in lines)


def _claim(config: Config, command: str) -> Path | None:
    """Make sure that the output folder is new and writable before any long work."""
    if command in ("doctor", "inspect", "serve", "rehearse") and not config.get("out"):
        return None
    from vla_rl._output.runs import check_unused

    config["out"] = config["out"] or f"runs/{command.replace(' ', '-')}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    if not config.get("resume") and ranks.leads():
        check_unused(Path(config["out"]).expanduser())
        write_text(Path(config["out"]).expanduser() / CONFIG, _config.dump(config))
    config["out"] = collective.gather(config["out"])[0]
    return Path(config["out"]).expanduser()


def _release(out: Path) -> None:
    """A refused run leaves nothing behind, so that the mended command can use the same folder."""
    left = [entry for entry in out.iterdir() if not entry.name.startswith(".")] if out.is_dir() else []
    if [entry.name for entry in left] == [CONFIG]:
        left[0].unlink()
        if not any(out.iterdir()):
            out.rmdir()
    elif (out / "report.html").exists():
        say(f"Report: {out / 'report.html'}")


def _resumed(given: Config, words: list[str]) -> Config:
    """The stored config of the run. Settings that would make it another run may be repeated, but not changed."""
    if not given["out"]:
        raise UserError("resume=true needs out=, the folder of the run.")
    config = _config.load(Path(given["out"]).expanduser() / CONFIG)
    stored, named = dict(_config.flatten(config)), {word.partition("=")[0].lstrip("+") for word in words}
    for key, value in _config.flatten(given):
        named |= {key} if key.startswith("reward.model.") and "reward.model" in named else set()
        typed = key.replace("policy_settings.", "policy.")
        if typed in named & {*_FREE_ON_RESUME, "out", "resume"}:
            _config.assign(config, key, value)
        elif typed.removesuffix("._target_") in named and key != "policy" and value != stored.get(key):
            raise UserError(
                f"This run has {typed}={stored.get(key)}, which cannot change on resuming. Start a new run."
            )
    return config
