"""The text of `--help`, from the settings classes."""

import math
import textwrap
from collections.abc import Iterable

from vla_rl._settings.data import DataSource
from vla_rl._settings.fields import Rule, Settings, rules
from vla_rl.cli._commands import COMMANDS, Command
from vla_rl.cli._keys import DATA_SECTIONS
from vla_rl.cli._layers import recipe_names
from vla_rl.cli._parts import MODEL, POLICY_SETTINGS, Choice, Config, Group, defaults_of
from vla_rl.cli._yaml import dump_value

_COMMENT_COLUMN = 28


def overview(prefix: str = "") -> str:
    """Return a line for each command whose name starts with `prefix`."""
    lines = ["Usage: vla-rl COMMAND key=value ...", ""]
    for name, command in COMMANDS.items():
        if name.startswith(prefix):
            lines.append(f"  {name:19}{_description(command).splitlines()[0]}")
    return "\n".join([*lines, "", "`vla-rl COMMAND --help` shows an example and every key."])


def command_help(command: Command) -> str:
    """Return the command's description and examples, and every key as `key: default`, with its help."""
    own = [line for settings in command.settings for line in _lines(settings, defaults_of(settings))]
    blocks = [_description(command), "Keys and defaults:", "\n".join([*own, *_common_lines(command)])]
    for group in command.groups:
        blocks += _group_blocks(group)
    for key in command.defaults.keys() & DATA_SECTIONS:
        beneath = {name: value for name, value in defaults_of(DataSource).items() if name != "path"}
        blocks.append(_block(f"{key}.KEY=, for each data set in {key}=A,B", _lines(DataSource, beneath)))
    if "model" in command.defaults or command.name == "train":
        blocks += _group_blocks(MODEL)
    if "policy" in command.defaults:
        for family, settings in POLICY_SETTINGS.items():
            blocks.append(_block(f"policy.KEY=, for {family}", _lines(settings, defaults_of(settings))))
    blocks.append(_footer(command))
    return "\n\n".join(blocks)


def _description(command: Command) -> str:
    return textwrap.dedent(command.description).strip()


def _common_lines(command: Command) -> list[str]:
    lines = []
    for group in command.groups:
        if not group.fixed and len(group.choices) > 1:
            lines.append(_line(group.name, group.default, f"one of {', '.join(group.by_name)}"))
    built_in = f"; or {', '.join(recipe_names())}" if command.name == "train" else ""
    lines.append(_line("recipe", None, f"one or more YAML files of keys{built_in}"))
    lines.append(_line("config", None, "a YAML file of keys, such as an earlier run's config.yaml"))
    return lines


def _group_blocks(group: Group) -> list[str]:
    blocks = []
    for index, choice in enumerate(group.choices):
        title = group.name if len(group.choices) == 1 else f"{group.name}={choice.name}"
        base = _earlier_variant(group.choices[:index], choice)
        shown = choice.defaults
        if base:
            title += f", as {group.name}={base.name} but for"
            shown = {key: value for key, value in shown.items() if value != base.defaults[key]}
        blocks.append(_block(title, _lines(choice.settings, shown) or ["(no keys)"]))
    return blocks


def _earlier_variant(earlier: Iterable[Choice], choice: Choice) -> Choice | None:
    """The first choice that differs from this one only in values."""
    for other in earlier:
        if other.target == choice.target and other.defaults.keys() == choice.defaults.keys():
            return other
    return None


def _footer(command: Command) -> str:
    sections = [group.name for group in command.groups if not group.fixed]
    sections += [key for key in ("policy", "model") if key in command.defaults]
    lines = []
    if sections:
        lines.append(f"For a class of your own as {', '.join(sections)}: {sections[-1]}._target_=my_module.MyClass.")
    if "out" in command.defaults:
        lines.append("With -m, commas sweep: `-m KEY=a,b` runs once for each value.")
    return "\n".join([*lines, "docs/commands.md explains config files, recipes, sweeps and resuming."])


def _block(title: str, lines: list[str]) -> str:
    return "\n".join([f"{title}:", *(f"  {line}" for line in lines)])


def _lines(settings: type[Settings], values: Config) -> list[str]:
    declared = rules(settings)
    return [_line(key, value, _help_with_limits(declared[key][1], value)) for key, value in values.items()]


def _line(key: str, value: object, text: str) -> str:
    return f"{f'{key}: {dump_value(value)}':{_COMMENT_COLUMN}}  # {text}"


def _help_with_limits(rule: Rule, default: object) -> str:
    if rule.choices and any(choice not in f"{default} {rule.help}" for choice in rule.choices):
        return f"{rule.help} ({', '.join(rule.choices)})"
    if rule.high != math.inf:
        return f"{rule.help} ({rule.low:,.12g} to {rule.high:,.12g})"
    return rule.help
