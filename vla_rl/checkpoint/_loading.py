"""Find a checkpoint, rebuild its policy, and put the weights back."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl._adapters.actor import actor_traits
from vla_rl._distributed import sharding
from vla_rl._nn import shipped
from vla_rl._nn.devices import resolve_device, weights_must_fit
from vla_rl._nn.storage import find_local
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.framing import check_framing, overridden
from vla_rl.checkpoint import _custom
from vla_rl.checkpoint._file import EDITOR, FILE, SHARD_FILE, Stored, read
from vla_rl.checkpoint._saving import stored_tensors
from vla_rl.policies import FAMILIES, Edited, Mini, Pretrained, Source, check_tensors, open_pretrained, recognise
from vla_rl.types import ActionSpec

_OTHER_CLASS = "Name the class that it was saved from, with the arguments that it had."


def load_policy(
    source: str | os.PathLike, device: str = "cpu", *, policy_class: type[nn.Module] | None = None, **settings: Any
) -> Any:
    """Return the policy in a checkpoint's folder or file, in the folder of the run that made it, or at a hub id.

    "mini-libero" is the policy that comes with the package.
    docs/policies.md lists each family's `settings`. A trained checkpoint remembers its own.
    What a class of your own saved needs that class as `policy_class`. `settings` then override its stored arguments.
    Every policy takes `framing`, whose keys override those that it stored.
    """
    framing = settings.pop("framing", {})
    check_framing(framing)
    target = resolve_device(device, allow_meta=True)
    found = _find(str(source))
    if isinstance(found, Source):
        _refuse_class(policy_class, found.name)
        family = recognise(found)
        published = open_pretrained(family, found, device, _settings_for(family.family, settings))
        _set_framing(published, {}, framing)
        return published

    header, tensors = read(found)
    _check_header(header, found)
    settings = _settings_for(header["policy"], settings)
    editor_tensors = tensors.under(EDITOR)
    tensors = tensors.without(EDITOR)
    policy: Any
    if header["policy"] in FAMILIES:
        _refuse_class(policy_class, found)
        policy = _open_pretrained(header, tensors, device, settings)
    elif policy_class is not None:
        policy = _open_class(policy_class, header, tensors, device, settings, found)
    else:
        policy = _open_mini(header, tensors, target, settings, found)
    restore(policy, tensors)
    policy.trained_on = _without_imports(header["trained_on"])
    _set_framing(policy, header.get("framing", {}), framing)
    return _with_editor(policy, header["editor"], editor_tensors, found) if "editor" in header else policy


@torch.no_grad()
def restore(policy: Any, tensors: Stored) -> None:
    """Copy a checkpoint's weights into `policy`, which may be sharded. They must all have a place in it."""
    if isinstance(policy, Edited):
        restore(policy.editor, tensors.under(EDITOR))
        restore(policy.base, tensors.without(EDITOR))
        return
    own = stored_tensors(policy)
    shapes = tensors.shapes()
    wanted = {name: tuple(tensor.shape) for name, tensor in own.items()}
    if isinstance(policy, Pretrained):  # it may have begun to train more than the checkpoint holds
        wanted = {name: shape for name, shape in wanted.items() if name in shapes}
    check_tensors(shapes, wanted, "the checkpoint", "Give the policy that it was saved from.", "this policy")

    if isinstance(policy, Pretrained) or sharding.is_sharded(policy):
        for name in shapes:
            own[name].copy_(sharding.place(tensors[name], own[name]))
    elif not any(tensor.is_meta for tensor in own.values()):
        policy.load_state_dict({name: tensors[name] for name in shapes}, strict=False)  # a user's hooks run too


def build(config: dict[str, Any], text_vectors: Tensor) -> Mini:
    """Return a `mini` of the stored shape, ready for its weights."""
    try:
        return Mini(**_mini_arguments(config, text_vectors))
    except (TypeError, KeyError) as error:
        raise UserError(f"The checkpoint's config is not that of a mini ({error}). Use another checkpoint.") from None


def saved_class(source: str | os.PathLike) -> str | None:
    """Return the dotted name of the user's class that saved a checkpoint, or None if it is of a built-in policy."""
    found = _find(str(source))
    if isinstance(found, Source):
        return None
    header, _ = read(found)
    _check_header(header, found)
    return header.get("class")


def find_vlm(name: str) -> Source | None:
    """Return the VLM in this folder or at this hub id, or None if it is a policy already."""
    found = _find(name)
    if isinstance(found, Path) or "config.json" not in found.files:
        return None
    if any(family.recognises_files(found) for family in FAMILIES.values()):
        return None
    return found


def fits_other_robots(name: str) -> bool:
    """Return whether this is a published checkpoint that `sft` may give another robot."""
    found = _find(name)
    return isinstance(found, Source) and recognise(found).fits_other_robots


def _find(name: str) -> Path | Source:
    """Return the file of a checkpoint of ours, or else the files of a published one."""
    if name == shipped.POLICY:
        return shipped.folder(name) / FILE
    local = find_local(name, FILE)
    if local:
        return local
    exported = Path(name).expanduser() / "checkpoint"
    is_export = any((exported / file).is_file() for file in ("config.json", "model.safetensors"))
    source = Source(str(exported) if is_export else name)
    if FILE not in source.files:
        return source
    for file in filter(SHARD_FILE.fullmatch, source.files):
        source.path(file)  # fetches it
    return source.path(FILE)


def _with_editor(policy: Any, arguments: Any, tensors: Stored, path: Path) -> Edited:
    try:
        with torch.device("meta"):  # the header's sizes are not trusted with memory until the tensors confirm them
            shapes = _shapes(Edited(policy, **arguments).editor)
    except (TypeError, ValueError, RuntimeError, KeyError):
        raise UserError(f"The header of {path} does not describe an editor. Use another checkpoint.") from None
    check_tensors(tensors.shapes(), shapes, str(path))
    with torch.random.fork_rng([]):
        edited = Edited(policy, **arguments)
    restore(edited.editor, tensors)
    return edited


def _set_framing(policy: Any, stored: dict[str, Any], changes: Mapping[str, Any]) -> None:
    if not (stored or changes):
        return
    check_framing(stored)
    policy.framing = overridden(stored, changes)
    framing = actor_traits(policy).framing
    assert framing
    framing.check_cameras(policy.cameras)


def _settings_for(family: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A mapping under a family's name applies to that family alone, so one recipe can serve several. Plain keys win."""
    sections = {key: value for key, value in settings.items() if key in FAMILIES and isinstance(value, Mapping)}
    plain = {key: value for key, value in settings.items() if key not in sections}
    return {**sections.get(family, {}), **plain}


def _open_mini(
    header: dict[str, Any], tensors: Stored, device: torch.device, settings: dict[str, Any], path: Path
) -> Mini:
    """Open a `mini`, or a subclass of it that adds no tensors, with no class named."""
    if header["policy"] != "mini":
        raise _class_needed(header, path)
    if settings and "class" in header:
        raise _class_needed(header, path)
    if settings:
        raise UserError(f"A mini checkpoint takes no settings. Leave out policy.{min(settings)}.")
    policy = build(header["config"], _text_vectors(tensors, path)).to(device)
    if "class" not in header:
        check_tensors(tensors.shapes(), _shapes(policy), str(path))
    elif tensors.shapes() != _shapes(policy):
        raise _class_needed(header, path)
    else:
        name = header["class"]
        say(f"Warning: {path} was saved by {name}, and opens as a plain Mini. For that class, {_how_to_name(name)}.")
    return policy


def _open_class(
    cls: type[nn.Module],
    header: dict[str, Any],
    tensors: Stored,
    device: str,
    changes: dict[str, Any],
    path: Path,
) -> nn.Module:
    _custom.check_class(cls)
    arguments = header.get("arguments", {}) | changes
    supplied = {}
    if header["policy"] == "mini" and issubclass(cls, Mini):
        supplied = _mini_arguments(header["config"], _text_vectors(tensors, path))
        supplied = {key: value for key, value in supplied.items() if _custom.accepts(cls, key)}
    if str(device) == "meta":  # a constructor may compute with its weights, so they must exist
        device = "cpu"
    policy = _custom.construct(cls, device, 0, arguments, supplied)
    check_tensors(tensors.shapes(), _shapes(policy), str(path), _OTHER_CLASS, cls.__name__)

    rounded = [name for name, own in stored_tensors(policy).items() if own.itemsize < tensors[name].itemsize]
    if rounded:
        say(f"Warning: {cls.__name__} holds {rounded[0]} in a lower precision than it was saved in, and rounds it.")

    # Modules are renamed and moved, so only the class's own name is compared.
    saved_by = header.get("class", "Mini")
    if saved_by.rpartition(".")[2] not in [base.__name__ for base in cls.__mro__]:
        say(f"Warning: {path} was saved by {saved_by}, and opens as {_custom.dotted_name(cls)}.")
    return policy


def _open_pretrained(header: dict[str, Any], tensors: Stored, device: str, changes: dict[str, Any]) -> Pretrained:
    config = header["config"]
    settings = config["settings"] | changes
    base = settings.pop("base", None)
    try:
        source = Source(base) if base else Source(config["base"], config["revision"])
    except UserError as error:
        raise UserError(
            f"{error} It is what this policy was trained from: say where it is with policy.base=."
        ) from None
    if str(device) != "meta" and source.fingerprint != header["base_fingerprint"]:
        raise UserError(f"{source.name} is not what this policy was trained from. Give that as policy.base=.")
    policy = open_pretrained(FAMILIES[header["policy"]], source, device, settings)
    with weights_must_fit(source.name):
        policy.expect_tensors(tensors.shapes(), header.get("trained", True))
    return policy


def _check_header(header: dict[str, Any], path: Path) -> None:
    """A checksum shows that a file is whole, and not that vla-rl wrote it."""
    config = header.get("config")
    name = header.get("class", "")
    valid = (
        header["policy"] in ["mini", "custom", *FAMILIES]
        and isinstance(config, dict)
        and isinstance(header.get("trained_on"), dict)
        and isinstance(header.get("arguments", {}), dict)
        and isinstance(header.get("framing", {}), dict)
        and isinstance(name, str)
        and re.fullmatch(r"[\w.<>-]*", name)  # it is quoted in words that the user will paste
        and not _names_a_class([config, header["trained_on"]])
    )
    if valid and header["policy"] == "custom":
        valid = bool(name)
    if valid and header["policy"] in FAMILIES:
        valid = _describes_base(header)
    if not valid:
        raise UserError(f"The header of {path} does not describe a policy that vla-rl knows. Use another checkpoint.")


def _describes_base(header: dict[str, Any]) -> bool:
    config = header["config"]
    revision = config.get("revision", "")
    return (
        isinstance(config.get("base"), str)
        and isinstance(config.get("settings"), dict)
        and (revision is None or re.fullmatch(r"\w+", str(revision)) is not None)
        and "base_fingerprint" in header
    )


def _names_a_class(value: Any) -> bool:
    """Commands take a checkpoint's values as defaults for their settings, where `_target_` would name a class."""
    if isinstance(value, dict):
        return "_target_" in value or _names_a_class(list(value.values()))
    return isinstance(value, list) and any(_names_a_class(entry) for entry in value)


def _without_imports(trained_on: dict[str, Any]) -> dict[str, Any]:
    """gymnasium imports the module in a task named `module:Env`, so the user must name such a task again."""
    if ":" in str(trained_on.get("tasks")):
        return {key: value for key, value in trained_on.items() if key != "tasks"}
    return trained_on


def _mini_arguments(config: dict[str, Any], text_vectors: Tensor) -> dict[str, Any]:
    return config | {"action_spec": ActionSpec.from_json(config["action_spec"]), "_text_vectors": text_vectors}


def _text_vectors(tensors: Stored, path: Path) -> Tensor:
    if "text_vectors" not in tensors:
        raise UserError(f"The checkpoint {path} lacks the tensor text_vectors. Use another.")
    return tensors["text_vectors"].clone()


def _shapes(policy: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in stored_tensors(policy).items()}


def _refuse_class(cls: type | None, where: object) -> None:
    if cls is not None:
        raise UserError(f"{where} was not saved by a class of your own. Leave out policy._target_, or policy_class.")


def _class_needed(header: dict[str, Any], path: Path) -> UserError:
    name = header["class"]
    return UserError(
        f"{path} was saved by the class {name}, and a checkpoint never decides what is imported. If you trust that "
        f"code, {_how_to_name(name)}."
    )


def _how_to_name(name: str) -> str:
    return f"add policy._target_={name}, or in Python policy_class={name.rpartition('.')[2]}"
