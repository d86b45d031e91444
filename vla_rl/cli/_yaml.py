"""Read and write config files. What is read is plain data: no tag builds an object, and nothing is evaluated."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vla_rl._support.errors import UserError
from vla_rl.cli._parts import Config

_MAX_BYTES = 1 << 18
_MAX_DEPTH = 32
_MAX_VALUES = 100_000  # aliases can make a short file hold billions


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, and reads a date as the text that it is."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)
for _resolver in (_Loader, _Dumper):  # YAML 1.1 takes 1e-4 for text
    _resolver.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
    )


def dump_config(config: Config) -> str:
    """Return the config as YAML."""
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def dump_value(value: Any) -> str:
    """Return one value as a line of YAML."""
    in_a_list = yaml.dump([value], Dumper=_Dumper, sort_keys=False, default_flow_style=True, width=10_000)
    return in_a_list.strip()[1:-1]


def read_config(path: Path, remedy: str) -> Config:
    """Return the mapping in a YAML file. `remedy` ends the message if there is none."""
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError("it is too large for a config")
        config = yaml.load(content, _Loader)
        if not isinstance(config, dict):
            raise ValueError("it holds no `key: value` lines")
        _check_plain(config)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UserError(f"Cannot read {path} ({where}{error.problem}). {remedy}") from None
    except yaml.YAMLError:
        raise UserError(f"Cannot read {path} (it is not text in UTF-8). {remedy}") from None
    except RecursionError:
        raise UserError(f"Cannot read {path} (it is nested too deeply). {remedy}") from None
    except (ValueError, KeyError) as error:  # PyYAML raises these too, for a value that its tag does not fit
        raise UserError(f"Cannot read {path} ({error}). {remedy}") from None
    return config


def _check_plain(config: Config) -> None:
    for count, value in enumerate(_values(config, depth=0)):
        if count > _MAX_VALUES:
            raise ValueError("it holds too many values")
        if not isinstance(value, dict | list | str | int | float | None):
            raise ValueError(f"it holds {type(value).__name__}, which is no plain value")
        if isinstance(value, str) and "\0" in value:
            raise ValueError("it holds a NUL character")


def _values(value: Any, depth: int) -> Iterator[Any]:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply, or contains itself")
    yield value
    if isinstance(value, dict | list):
        children = [*value, *value.values()] if isinstance(value, dict) else value
        for child in children:
            yield from _values(child, depth + 1)
