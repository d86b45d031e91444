"""Which keys hold paths or free text. Those bypass Hydra's grammar, which gives commas and brackets a meaning."""

import os

from vla_rl.cli._parts import TARGET

_MODEL_PATHS = ("source", "vlm", "encoder", "processor", "template", "goal", "videos")
_MODEL_TEXTS = ("endpoint", "api_key_env")
DATA_SECTIONS = ("data", "demos")
_MODEL_SECTIONS = ("model", "reward.model")

PATH_KEYS = {
    *("policy", "compare", "data", "curation", "examples", "demos", "steering", "robot", "encoder", "vlm"),
    *("result", "results", "teacher", "env.tasks", "reward.examples", "reward.plan", "reward.vlm"),
    *("algorithm.videos", "algorithm.vlm", "store", "test", "borrow"),
    *(f"{section}.{key}" for section in DATA_SECTIONS for key in ("path", "robot")),
    *("policy.base", "policy.text_encoder", "policy.tokenizer", "policy.backbone"),
    *(f"{section}.{key}" for section in _MODEL_SECTIONS for key in _MODEL_PATHS),
}
_TEXT_KEYS = {
    *PATH_KEYS,
    *("out", "config", "recipe", "instruction", "device", "api_key_env"),
    *("env.instruction", "policy.statistics", "policy.api_key_env"),
    *(f"{section}.{key}" for section in DATA_SECTIONS for key in ("instruction", "split", "success_column")),
    *_MODEL_SECTIONS,
    *("endpoint", *(f"{section}.{key}" for section in ("algorithm", "reward") for key in _MODEL_TEXTS)),
    *(f"{section}.{key}" for section in _MODEL_SECTIONS for key in _MODEL_TEXTS),
}
# These mean what they say, even beside a folder of the same name.
RESERVED_NAMES = ("mini", "mini-libero", "scripted", "operator", "random", "simulated")


def is_text(key: str) -> bool:
    """Return whether the key's value is taken as it is typed."""
    return key in _TEXT_KEYS or key.endswith(f".{TARGET}")


def is_server(policy: str | None) -> bool:
    """Return whether `policy=` is the address of a policy server."""
    return (policy or "").lower().startswith(("ws://", "wss://"))


def exists(text: str) -> bool:
    """Return whether the text is the path of a file or folder."""
    return os.path.exists(os.path.expanduser(text))


def task_names_code(task: object) -> bool:
    """Return whether another simulator might import or evaluate something for this task, as for `package:Name-v0`."""
    return ":" in str(task) or "$" in str(task)  # Isaac Gym reads a task's name through Hydra
