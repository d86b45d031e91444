"""Metrics as JSON lines, and in TensorBoard or Weights & Biases if asked."""

import json
import math
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from vla_rl._settings.train import TRACKERS
from vla_rl._support.errors import UserError, check_choice, require
from vla_rl._support.files import write_text
from vla_rl._support.ranks import leads


def check_trackers(names: Sequence[str] | None) -> list[str]:
    """Return the names as a list, after checking that each is a tracker that is installed."""
    if names is None:
        return []
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Collection):
        raise UserError(f"trackers must be a list of names, as in [{TRACKERS[0]}], not {names!r}.")
    for name in names:
        check_choice("tracker", name, TRACKERS)
        require(name, name)
    return list(names)


class Tracker:
    """Logs metrics to `out`/metrics.jsonl and to `trackers`, on the first rank, and keeps them in `rows` on all.

    The argument `rows` holds those of a resumed run. They replace the file, which may have run ahead of the checkpoint.
    """

    def __init__(self, out: Path, trackers: Sequence[str] = (), rows: Sequence[dict[str, Any]] = ()) -> None:
        names = check_trackers(trackers)
        self.rows = list(rows)
        self._path = out / "metrics.jsonl"
        self._tensorboard: Any = None
        self._wandb: Any = None
        if not leads():
            return
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
        if "tensorboard" in names:
            self._tensorboard = _open_tensorboard(out, rows[-1]["step"] + 1 if rows else None)
        if "wandb" in names:
            self._wandb = _open_wandb(out)

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Add a row. Values that are not finite are left out."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        row = {"step": step} | finite
        self.rows.append(row)
        if not leads():
            return
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self._tensorboard:
            for name, value in finite.items():
                self._tensorboard.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(finite, step=step)

    def close(self) -> None:
        """Flush and close the trackers."""
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.finish()


def _open_tensorboard(out: Path, first_step: int | None) -> Any:
    """What an earlier attempt logged from `first_step` on is hidden."""
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(out / "tensorboard"), purge_step=first_step)


def _open_wandb(out: Path) -> Any:
    """The run's id is kept in its folder, so that resuming goes on in the same W&B run."""
    import wandb

    id_file = out / "wandb" / "run-id"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex[:12])
    return wandb.init(project="vla-rl", name=out.name, dir=out, id=id_file.read_text(), resume="allow")
