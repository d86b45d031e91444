"""The command line: `vla-rl COMMAND key=value ...`. docs/commands.md is its manual.

Words (`_words`) and files (`_yaml`) become layers (`_layers`), which are merged over the defaults (`_merge`) into a
config, a plain dict. It is checked (`_checks`), the output folder is claimed (`_folder`), and the command runs
(`_run`). Until then nothing heavy is imported, so that bad input is refused at once.
"""

from vla_rl.cli._main import main
from vla_rl.cli._words import split_names as split_names
from vla_rl.cli._yaml import dump_config as dump_config

__all__ = ["main"]
