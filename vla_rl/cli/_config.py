"""From `key=value` words to a plain dict, through Hydra. Paths bypass its grammar, which breaks on commas."""

import copy
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.utils import get_object
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vla_rl._support.errors import UserError, check_choice, unknown

_LITERAL = ["out", "policy", "compare", "data", "curation", "examples", "instruction", "model", "encoder", "vlm"]
_LITERAL += ["env.tasks", "env.instruction", "steering", "demos", "robot", "reward.model", "reward.examples"]
_LITERAL_IN_MODEL = ("_target_", "vlm", "encoder", "endpoint", "api_key_env", "template", "goal")
_LITERAL_IN_POLICY = ("base", "text_encoder", "tokenizer", "backbone", "statistics", "api_key_env")
_GROUPS = {"train": ("env", "algorithm", "reward", "curriculum", "recipe"), "deploy": ("algorithm", "reward", "recipe")}
_GROUPS |= {"eval": ("env",), "demos": ("env",)}
_ARM_RECIPES = ("arm", "vlac")  # the others set keys of the simulator
_BUILT = ("env", "algorithm", "reward", "curriculum")  # these name a _target_, and +SECTION.key adds an argument for it
_OPEN = ("env.shift", "env.settings", "env.views", "env.actions")  # mappings: KEY.NAME= takes any name


def parse(command: str, words: list[str]) -> dict[str, Any]:
    pairs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise UserError(f"Arguments have the form key=value, and {word!r} does not. See `vla-rl {command} --help`.")
        pairs[key] = value
    groups = [f"{key}={pairs.pop(key)}" for key in _GROUPS.get(command, ()) if key in pairs]
    for group, _, choice in (word.partition("=") for word in groups):
        usable = [name for name in choices(group) if group != "recipe" or command == "train" or name in _ARM_RECIPES]
        check_choice(group, choice, usable)
    known = dict(flatten(_compose(command, groups)))
    model = next((key for key in ("model", "reward.model") if key in known), None)
    settings = {key: pairs.pop(key) for key in list(pairs) if model and key.lstrip("+").startswith(f"{model}.")}
    takes_policy = "policy" in known
    own = {key.lstrip("+"): pairs.pop(key) for key in list(pairs) if takes_policy and key.lstrip("+")[:7] == "policy."}
    for key in pairs:
        if (
            key not in known
            and not (key.startswith("+") and key[1:].rpartition(".")[0] in _BUILT)
            and not any(section in known and key.startswith(f"{section}.") for section in _OPEN)
        ):
            raise unknown("key", key, [*known, *_GROUPS.get(command, ())])
    literal = {key: pairs.pop(key) for key in _LITERAL if key in pairs}
    mappings = {  # Hydra would merge these into the default, and cannot merge a list with a mapping
        section: {
            key[len(section) + 1 :]: _value(key, pairs.pop(key))
            for key in list(pairs)
            if f"{key}.".startswith(f"{section}.")
        }
        for section in _OPEN
    }
    config = _compose(command, groups + [f"{key}={value}" for key, value in pairs.items()])
    for section, given in mappings.items():
        if given:
            assign(config, section, given.get("", given))
    for key, value in literal.items():
        is_list = key == "env.tasks" or (command, key) in (("critic", "data"), ("deploy", "robot"))
        assign(config, key, task_list(value) if is_list else _unquote(value))
    if takes_policy:
        config["policy_settings"] = config.get("policy_settings", {}) | {
            key[7:]: _unquote(text) if key[7:] in _LITERAL_IN_POLICY else _value(key, text) for key, text in own.items()
        }
        if (
            re.match(r"(?i)wss?://.*[@?]", config["policy"] or "")
            or not (config["policy_settings"].get("api_key_env") or "KEY").isidentifier()
        ):
            raise UserError("Put the key in an environment variable, and give only its name, as policy.api_key_env.")
    if model:
        named = task_list(literal.get(model, "")) if command == "progress bench" else [dict(flatten(config))[model]]
        sections = _models(named or [None], {key.partition("model.")[2]: text for key, text in settings.items()}, model)
        assign(config, model, sections if command == "progress bench" else next(iter(sections.values())))
    return config


def build(section: dict[str, Any], name: str) -> Callable[..., Any]:
    """The section's `_target_`, with the other keys as its arguments."""
    arguments = dict(section)
    if isinstance(arguments.get("model"), dict):
        arguments["model"] = build(arguments["model"], f"{name}.model")()
    try:
        target = get_object(arguments.pop("_target_"))
        inspect.signature(target).bind_partial(**arguments)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"Cannot build {name}._target_={section['_target_']}: {str(error).splitlines()[0]}") from None
    return functools.partial(target, **arguments)


def _models(names: Sequence[str | None], settings: dict[str, str], option: str) -> dict[str, dict[str, Any]]:
    """A section for each progress model. A setting goes to every one that has its key."""
    values = {
        key: _unquote(text) if key in _LITERAL_IN_MODEL else _value(f"model.{key}", text)
        for key, text in settings.items()
    }
    if re.search(r"@|\?", values.get("endpoint") or "") or not (values.get("api_key_env") or "KEY").isidentifier():
        # Refused here, since the config is stored before any model is built.
        raise UserError("Put the key in an environment variable, and give only its name, as model.api_key_env.")
    if "_target_" in values and list(names) == [None]:
        return {str(values["_target_"]): values}
    sections = {str(name): _model(name, option) for name in names}
    for key, value in values.items():
        takers = [section for section in sections.values() if key in section]
        if not takers:
            raise unknown(
                "key", f"model.{key}", {f"model.{key}": None for section in sections.values() for key in section}
            )
        for section in takers:
            section[key] = value
    return sections


def _model(name: str | None, option: str) -> dict[str, Any]:
    methods = choices("model")
    if not name:
        raise UserError(
            f"Give {option}=, the folder that `vla-rl progress fit` wrote, or one of: {', '.join(methods)}."
        )
    method, colon, base = name.partition(":")
    if method.lower() in methods and not os.path.isfile(f"{name}/checkpoint/progress.safetensors"):
        section = yaml.safe_load(files("vla_rl.configs").joinpath(f"model/{method.lower()}.yaml").read_text())
        if colon and not section.keys() & {"vlm", "encoder"}:
            raise UserError(f"{method} runs on no other model. Leave out :{base}.")
        return section | ({"vlm" if "vlm" in section else "encoder": base} if colon else {})
    if name.lower() == "pairwise":
        raise UserError(
            "A pairwise critic must be fitted first. Run `vla-rl progress fit`, and give its folder as model=."
        )
    if "/" not in name and not _exists(name):
        raise unknown("model", name, methods)
    return {"_target_": "vla_rl.progress.PairwiseCritic.load", "source": name, "device": "auto"}


def choices(group: str) -> list[str]:
    return sorted(entry.name.removesuffix(".yaml") for entry in files("vla_rl.configs").joinpath(group).iterdir())


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and f"{prefix}{key}" not in _OPEN:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def assign(config: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        config = config[parent]
    config[last] = copy.deepcopy(value)


def dump(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)


def load(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"There is no run to resume in {path.parent}. Check out=, or leave out resume=true.") from None
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict) or "algorithm" not in config:
        raise UserError(f"{path} is not the config of a training run. Check out=, or restore the file.")
    return config


def _compose(command: str, overrides: list[str]) -> dict[str, Any]:
    try:
        with initialize_config_module("vla_rl.configs", version_base="1.3"):
            config: Any = OmegaConf.to_container(compose(command.replace(" ", "_"), overrides), resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        cause, word = str(error).partition("\n")[0], getattr(error, "override", "the arguments")
        raise UserError(f"Cannot read {word}: {cause}. Write lists as [a,b] and quote them for the shell.") from None
    return config


def _value(key: str, text: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"value={text}").value()
    except HydraException:
        raise UserError(f"Cannot read {key}={text}. Write it as [0.0,0.05], in quotes for the shell.") from None


def _unquote(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and not _exists(text):
        return text[1:-1]
    return None if text in ("", "null") else text


def task_list(text: str) -> list[str] | None:
    """Commas separate tasks, except inside the path of a file or folder that exists."""
    text = _unquote(text) or ""
    parts = (
        [text] if _exists(text) else (text[1:-1] if text.startswith("[") and text.endswith("]") else text).split(",")
    )
    tasks = []
    while parts:
        joined = [_unquote(",".join(parts[:end]).strip()) or "" for end in range(1, len(parts) + 1)]
        count = next((index for index, name in enumerate(joined) if _exists(name)), 0) + 1
        tasks.append(joined[count - 1])
        parts = parts[count:]
    return [task for task in tasks if task] if text else None


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))
