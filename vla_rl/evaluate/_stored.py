"""What an evaluation leaves in its folder, to be replayed or compared later."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._settings.fields import PathLike
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, read_json
from vla_rl._support.ranks import leads
from vla_rl.types import Episode, EpisodeSpec

FORMAT = 1
_FILE = "actions.npz"
_SPEC_FIELDS = ("task", "seed", "placement", "start", "draw", "scene_seed")
_NONE = -1


def read_result(source: PathLike) -> tuple[Path, dict[str, Any]]:
    """Return the folder and the result of a finished `eval`, given that folder or its result.json."""
    path = Path(source).expanduser()
    if not path.is_file():
        path = path / "result.json"
    if not path.exists():
        raise UserError(f"{source} has no result.json. Give the folder that a finished `vla-rl eval` wrote.")
    result = read_json(path, "Evaluate again.")
    if result.get("command") != "eval" or not {"tasks", "protocol"} <= set(result):
        raise UserError(f"{path} is not a result of `vla-rl eval`. Give the folder that such a run wrote.")
    return path.parent, result


def write_actions(out: Path, episodes: Sequence[Episode]) -> None:
    """Store each episode's start, and the actions that ran."""
    if not leads():
        return
    specs = [[_number(vars(episode.spec)[name]) for name in _SPEC_FIELDS] for episode in episodes]
    with atomic(out / _FILE) as scratch:
        np.savez_compressed(
            scratch,
            format=FORMAT,
            specs=np.array(specs, np.int64),
            lengths=np.array([episode.steps.sum() for episode in episodes]),
            actions=np.concatenate([episode.executed for episode in episodes]),
        )


def read_actions(folder: Path) -> list[tuple[EpisodeSpec, np.ndarray]]:
    """Return each episode's start and its actions [steps, A], task after task."""
    path = folder / _FILE
    if not path.exists():
        raise UserError(f"{folder} has no {_FILE}, which release 0.1.0 did not store. Evaluate again.")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["format"] > FORMAT:
                raise UserError(f"{path} was written by a later vla-rl. Upgrade this one.")
            specs = [_spec(numbers) for numbers in stored["specs"].tolist()]
            actions = np.split(stored["actions"], np.cumsum(stored["lengths"])[:-1])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is damaged ({error}). Evaluate again.") from None
    return list(zip(specs, actions, strict=True))


def _number(value: int | None) -> int:
    return _NONE if value is None else value


def _spec(numbers: list[int]) -> EpisodeSpec:
    given: dict[str, Any] = {name: value for name, value in zip(_SPEC_FIELDS, numbers, strict=True) if value != _NONE}
    return EpisodeSpec(**given)
