"""The `vla-rl progress` commands, as functions. Each writes result.json and report.html into `out`."""

from vla_rl.assess._audit import audit
from vla_rl.assess._bench import bench
from vla_rl.assess._curate import curate
from vla_rl.assess._fit import fit
from vla_rl.assess._score import score

__all__ = ["audit", "bench", "curate", "fit", "score"]
