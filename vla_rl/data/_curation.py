"""The episodes that `vla-rl progress curate` keeps, and the weights of their steps."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import read_json
from vla_rl.data._recording import Recording

FORMAT = 1
_REMEDY = "Run `vla-rl progress curate` on this data."


def read_curation(path: Path, episodes: Sequence[Recording]) -> dict[str, np.ndarray | None]:
    """The names to keep, each with its steps' weights if it has any. `path` is the file, or the run that holds it."""
    path = path / "curation.json" if path.is_dir() else path
    curation = read_json(path, _REMEDY)
    try:
        if curation["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer vla-rl. Upgrade vla-rl.")
        rows = {row["name"]: row for row in curation["episodes"]}
        if len(rows) != len(curation["episodes"]):
            raise ValueError("an episode is listed twice")
        if odd := rows.keys() ^ {episode.name for episode in episodes}:
            raise UserError(f"{path} is of other data: only one of the two has {min(odd)}. {_REMEDY}")
        for episode in episodes:
            with suppress(Unusable):  # it is listed when it is read
                row = rows[episode.name]
                counts = (row["length"], None if row.get("weights") is None else len(row["weights"]))
                if other := [count for count in counts if count not in (None, episode.length)]:
                    cause = f"{episode.name} has {episode.length} frames, not {other[0]}"
                    raise UserError(f"{path} is of other data: {cause}. {_REMEDY}")
        kept = {name: _weights(row) for name, row in rows.items() if _keep(row)}
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). {_REMEDY}") from None
    kept = {name: weights for name, weights in kept.items() if weights is None or weights.any()}
    if not kept:
        raise UserError(f"{path} keeps nothing. Curate less strictly, or leave curation out.")
    return kept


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
