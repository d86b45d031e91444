"""Metrics as JSON lines, and in TensorBoard or Weights & Biases if asked."""

import json
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl._support.errors import check_choice, require
from vla_rl._support.files import write_text
from vla_rl._support.ranks import leads

TRACKERS = ("tensorboard", "wandb")


def check_trackers(names: Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else list(names or ())
    for name in names:
        check_choice("tracker", name, TRACKERS)
        require(name, name)
    return names


class Tracker:
    """`rows` are those of a resumed run. They replace the file, which may have run ahead of the checkpoint."""

    def __init__(self, out: Path, trackers: Sequence[str] = (), rows: Sequence[dict[str, Any]] = ()) -> None:
        names, self.rows, self._path = check_trackers(trackers), list(rows), out / "metrics.jsonl"
        self._board: Any = None
        self._wandb: Any = None
        if not leads():
            return
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
        if "tensorboard" in names:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(out / "tensorboard"), purge_step=rows[-1]["step"] + 1 if rows else None)
        if "wandb" in names:
            import wandb

            marker = out / "wandb" / "run-id"
            if not marker.exists():
                write_text(marker, uuid.uuid4().hex[:12])
            self._wandb = wandb.init(project="vla-rl", name=out.name, dir=out, id=marker.read_text(), resume="allow")

    def log(self, metrics: dict[str, float], step: int) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.rows.append({"step": step} | finite)
        if not leads():
            return
        with self._path.open("a") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        for name, value in finite.items() if self._board else ():
            self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(finite, step=step)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
