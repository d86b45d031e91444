"""A run's folder never decides what code runs. Whatever in its record names code, the user must name again."""

import ast
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl.cli._commands import Command
from vla_rl.cli._keys import task_names_code
from vla_rl.cli._layers import Layer, flatten, head
from vla_rl.cli._parts import LIBERO, MODEL, TARGET, Config
from vla_rl.cli._words import as_word

_MODEL_TARGET = f"reward.model.{TARGET}"
_PROGRAM_SETTINGS = ("python", "make")  # Isaac Gym's interpreter, and the function that makes its task


def check_code_is_named(command: Command, record: Layer, layers: Sequence[Layer], folder: Path) -> None:
    """Refuse to resume from a record that names code which the user's layers do not. Say which words to add."""
    given: Config = {}
    for layer in layers:
        given.update(layer.values)
    missing = {}
    for key, value in _code_in(command, record.values).items():
        named = _given_value(given, key)
        if named is None:
            missing[key] = value
        elif key.endswith(f".{TARGET}") and named != value:  # other values are compared before they are used
            raise cannot_change(key, value)
    # Importing the model runs its module, so this exception is looked at only if nothing else is amiss.
    if list(missing) == [_MODEL_TARGET] and _is_progress_model(missing[_MODEL_TARGET], folder):
        return
    if missing:
        words = " ".join(as_word(key, value) for key, value in missing.items())
        raise UserError(
            f"{record.origin} names code, which a run's folder may not choose. If you trust it, add: {words}"
        )


def words_to_resume(command: Command, config: Config) -> list[str]:
    """Return the words that name this run's code again."""
    return [as_word(key, value) for key, value in _code_in(command, flatten(config)).items()]


def cannot_change(key: str, stored: Any) -> UserError:
    """Return the error for a setting that would make the resumed run another run."""
    return UserError(f"This run has {as_word(key, stored)}, which cannot change on resuming. Start a new run.")


def _code_in(command: Command, values: Config) -> Config:
    """Return all in a record that could lead to code which is not built in, under the keys that would name it."""
    groups = {group.name: group for group in command.groups}
    groups["model"] = MODEL
    groups["reward.model"] = MODEL
    is_libero = values.get(f"env.{TARGET}") == LIBERO.target
    code = {}
    for key, value in _entries(values):
        section, _, name = key.rpartition(".")
        if name == TARGET:
            names_code = section not in groups or not groups[section].with_target(value)
        elif key.startswith("env.settings."):
            names_code = _setting_names_code(key.removeprefix("env.settings."), value)
        elif key.startswith("env.tasks") and not is_libero:
            names_code = task_names_code([key, value])
        else:
            names_code = False
        if names_code or _holds_target(value):
            code[key] = value
    return code


def _entries(values: Config) -> Iterator[tuple[str, Any]]:
    """Yield each key and value, with a mapping as its entries: as deep as a word can reach."""
    for key, value in values.items():
        if key == "model" and isinstance(value, dict):
            yield from _entries_of_models(value)
        elif isinstance(value, dict) and not key.endswith(f".{TARGET}"):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield key, value


def _entries_of_models(sections: Config) -> Iterator[tuple[str, Any]]:
    """`progress bench` has several. One alone is named as any model is; of more, all must be given again."""
    if len(sections) == 1 and isinstance(next(iter(sections.values())), dict):
        yield from ((f"model.{key}", value) for section in sections.values() for key, value in section.items())
    elif not all(map(_is_built_in_model, sections.values())):
        yield "model", sections


def _is_built_in_model(section: Any) -> bool:
    if not isinstance(section, dict):
        return False
    return bool(MODEL.with_target(section.get(TARGET))) and not _holds_target(list(section.values()))


def _holds_target(value: Any) -> bool:
    if isinstance(value, dict):
        return TARGET in value or any(map(_holds_target, value.values()))
    return isinstance(value, list) and any(map(_holds_target, value))


def _setting_names_code(name: str, value: Any) -> bool:
    """A simulator may do anything with its settings. Numbers and single words cannot name a module or a file."""
    if name in _PROGRAM_SETTINGS or "__" in name:
        return True
    if isinstance(value, dict):
        return any(_setting_names_code(str(inner), item) for inner, item in value.items())
    if isinstance(value, list):
        return any(_setting_names_code(name, item) for item in value)
    return isinstance(value, str) and not re.fullmatch(r"[\w-]*", value)


def _given_value(given: Config, key: str) -> Any:
    """What the user gave for this key: by itself or within a mapping. None if nothing."""
    if key in given:
        return given[key]
    for other, value in given.items():
        if key.startswith(f"{other}.") and isinstance(value, dict):
            return value.get(key.removeprefix(f"{other}."))
    return None


def _is_progress_model(target: Any, folder: Path) -> bool:
    """Version 0.1.0 resumed a run with the user's progress model unaided, so a class with a `progress` method may."""
    if not isinstance(target, str) or not re.fullmatch(r"(?!.*__)\w+(\.\w+)+", target):
        return False
    if head(target) in sys.stdlib_module_names:
        return False
    try:
        if not _source_may_define_model(target, folder):
            return False
        found = pkgutil.resolve_name(target)
    except Exception:  # whatever went wrong is shown once the user has named the class
        return False
    return isinstance(found, type) and callable(getattr(found, "progress", None))


def _source_may_define_model(target: str, folder: Path) -> bool:
    """Read the module before it is run, so that a record cannot have just any script imported."""
    package, *inner = target.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None:
        return False
    source = Path(spec.origin or "")
    places = [Path(place) for place in spec.submodule_search_locations or ()]
    while len(inner) > 1:
        files = [place / name for place in places for name in (f"{inner[0]}/__init__.py", f"{inner[0]}.py")]
        places = [place / inner[0] for place in places if (place / inner[0]).is_dir()]
        existing = [file for file in files if file.is_file()]
        if not existing and not places:
            return False
        source = existing[0] if existing else Path()
        inner.pop(0)
    if source.resolve().is_relative_to(folder.resolve()):
        return False
    return any(_may_be_model(node, inner[0]) for node in ast.walk(ast.parse(source.read_bytes())))


def _may_be_model(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.ImportFrom):  # a package offers a class of one of its modules
        return any((alias.asname or alias.name) == name for alias in node.names)
    if isinstance(node, ast.ClassDef) and node.name == name:
        methods = [member.name for member in node.body if isinstance(member, ast.FunctionDef)]
        return "progress" in methods or bool(node.bases)
    return False
