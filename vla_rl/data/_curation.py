"""The episodes that `vla-rl progress curate` keeps, and the weights of their steps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import read_json
from vla_rl.data._recording import Recording

CURATION_FORMAT = 1
_REMEDY = "Run `vla-rl progress curate` on this data."


def read_curation(path: Path, episodes: Sequence[Recording]) -> dict[str, np.ndarray | None]:
    """Return the names to keep, each with its steps' weights if it has any. `path` is the file, or its folder."""
    if path.is_dir():
        path = path / "curation.json"
    curation = read_json(path, _REMEDY)
    try:
        if curation["format"] > CURATION_FORMAT:
            raise UserError(f"{path} was written by a newer vla-rl. Upgrade vla-rl.")
        rows = {row["name"]: row for row in curation["episodes"]}
        if len(rows) != len(curation["episodes"]):
            raise ValueError("an episode is listed twice")
        _check_same_data(path, rows, episodes)
        kept = {name: _weights(row) for name, row in rows.items() if _keep(row)}
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). {_REMEDY}") from None
    kept = {name: weights for name, weights in kept.items() if weights is None or weights.any()}
    if not kept:
        raise UserError(f"{path} keeps nothing. Curate less strictly, or leave curation out.")
    return kept


def _check_same_data(path: Path, rows: dict[str, Any], episodes: Sequence[Recording]) -> None:
    unmatched = rows.keys() ^ {episode.name for episode in episodes}
    if unmatched:
        raise UserError(f"{path} is of other data: only one of the two has {min(unmatched)}. {_REMEDY}")
    for episode in episodes:
        row = rows[episode.name]
        stated = [row["length"]]
        if row.get("weights") is not None:
            stated.append(len(row["weights"]))
        try:
            length = episode.length
        except Unusable:  # it is listed when it is read
            continue
        for count in stated:
            if count not in (None, length):
                raise UserError(f"{path} is of other data: {episode.name} has {length} frames, not {count}. {_REMEDY}")


def _keep(row: dict) -> bool:
    if not isinstance(row["keep"], bool):
        raise ValueError(f"keep of {row['name']} must be true or false")
    return row["keep"]


def _weights(row: dict) -> np.ndarray | None:
    if row.get("weights") is None:
        return None
    weights = np.array(row["weights"], np.float64)
    if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"the weights of {row['name']} must be numbers of at least 0")
    return weights
