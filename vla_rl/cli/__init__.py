"""The command line: `vla-rl COMMAND key=value ...`."""

from vla_rl.cli._main import main

__all__ = ["main"]
