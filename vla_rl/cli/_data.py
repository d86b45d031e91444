"""`data=` and `demos=`: paths with commas between them, and the keys beneath them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vla_rl.cli._layers import NAME, Layer, overlay
from vla_rl.cli._words import split_names


def merge_data(key: str, layers: Sequence[Layer]) -> Any:
    """Return a path, a list of them, or, if any key beneath `key` is set, a mapping that has those as its `path`."""
    inside = [layer.under(key) for layer in layers]
    values = overlay([replace(layer, values=_with_path(layer.values)) for layer in inside], f"{key}.")
    path = values.pop("path", None)
    if isinstance(path, str):
        names = split_names(path)
        path = names[0] if names and len(names) == 1 else names
    given = {name: value for name, value in values.items() if value is not None}
    return {"path": path, **given} if given else path


def _with_path(values: dict[str, Any]) -> dict[str, Any]:
    return {"path" if name == NAME else name: value for name, value in values.items()}
