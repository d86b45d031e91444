"""The entry point: find the command, and turn what ends it into a message and an exit status."""

import sys

from vla_rl import __version__
from vla_rl._support import ranks
from vla_rl._support.console import console, say
from vla_rl._support.errors import UserError, check_choice
from vla_rl._support.files import explain
from vla_rl._support.signals import sigterm_as_ctrl_c
from vla_rl.cli._commands import COMMANDS
from vla_rl.cli._config import prepare
from vla_rl.cli._help import command_help, overview
from vla_rl.cli._launch import launch

_HELP_FLAGS = ("--help", "-h")
_SWEEP_FLAGS = ("--multirun", "-m")
_FAMILIES = ("progress", "preferences")  # of commands with two words
_REFUSED = 2
_STOPPED = 130


def main(argv: list[str] | None = None) -> int:
    """Run `vla-rl` with these arguments, or with the process's own, and return its exit status."""
    try:
        with sigterm_as_ctrl_c():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except (UserError, OSError) as error:
        cause = explain(error) if isinstance(error, OSError) else error
        console.print(f"Error: {cause}")  # not `say`, since any rank may be the one that is refused
        return _REFUSED
    except KeyboardInterrupt as stop:
        say(" ".join(["Stopped.", *vars(stop).get("__notes__", ())]))
        return _STOPPED


def _dispatch(arguments: list[str]) -> int:
    is_sweep = any(flag in arguments for flag in _SWEEP_FLAGS)
    name, *words = [word for word in arguments if word not in _SWEEP_FLAGS] or ["--help"]
    if name == "--version":
        print(__version__)
        return 0
    if name in _FAMILIES and words and words[0] not in _HELP_FLAGS:
        name = f"{name} {words.pop(0)}"
    if name == "critic" and words[:1] == ["audit"]:
        name = f"critic {words.pop(0)}"
    if name in (*_HELP_FLAGS, "help", *_FAMILIES):
        print(overview(name if name in _FAMILIES else ""))
        return 0

    check_choice("command", name, COMMANDS)
    command = COMMANDS[name]
    if any(flag in words for flag in _HELP_FLAGS):
        print(command_help(command))
        return 0
    if ranks.size() > 1 and not command.uses_ranks:
        raise UserError("Only sft, train and eval use several ranks. Run this command without torchrun.")
    if is_sweep:
        from vla_rl.cli._sweep import sweep

        return sweep(command, words)
    return launch(command, prepare(name, words))
