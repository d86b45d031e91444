"""The experiments on demonstrations: the expert that makes them, and the progress models that judge them."""

from pathlib import Path

import numpy as np

from vla_rl._benchmarks._stages import STANDARD_SUITES, TASK, Result, stage
from vla_rl._support.stats import tally

_PROGRESS_TASKS = [TASK, "libero_spatial/2", "libero_goal/0", "libero_goal/1", "libero_goal/7"]


def expert(out: Path, seed: int) -> Result:
    """Score the scripted expert. It is deterministic and the starts are fixed, so the seed plays no part."""
    arms = {}
    for suite in STANDARD_SUITES:
        arms.update(stage(out / suite, "eval", "policy=scripted", f"env.tasks={suite}")["tasks"])
    return {"arms": arms}


def progress(out: Path, seed: int) -> Result:
    """Fit a progress model on five tasks, and audit it on placements that it has not seen."""
    seeded = f"seed={seed}"
    stage(out / "demos", "demos", f"env.tasks={','.join(_PROGRESS_TASKS)}", "episodes=20", "mistakes=20", seeded)
    stage(out / "critic", "progress fit", f"data={out / 'demos'}", "held_out=0", seeded)
    audit = stage(out / "audit", "progress audit", f"model={out / 'critic'}", "episodes=5", seeded)
    arms = {kind: tally(np.arange(count["clips"]) < count["called_done"]) for kind, count in audit["kinds"].items()}
    return {"arms": arms, "note": "Each line counts the clips that the model called done.", "checks": audit["checks"]}


def curation(out: Path, seed: int) -> Result:
    """Clone a spoiled data set with and without curation. The progress model is fitted on other episodes."""
    task = f"env.tasks={TASK}"
    spoiled = f"data={out / 'spoiled'}"
    seeded = f"seed={seed}"
    stage(out / "trusted", "demos", task, "episodes=5", "mistakes=8", f"seed={2 * seed + 1}")
    stage(out / "spoiled", "demos", task, "episodes=12", "mistakes=36", f"seed={2 * seed}")
    stage(out / "critic", "progress fit", f"data={out / 'trusted'}", "held_out=0", seeded)
    stage(out / "curation", "progress curate", spoiled, f"model={out / 'critic'}", "frames=24")
    stage(out / "plain", "sft", spoiled, "steps=1000", seeded)
    stage(out / "curated", "sft", spoiled, f"curation={out / 'curation'}", "steps=1000", seeded)
    curated = stage(out / "scores", "eval", f"policy={out / 'curated'}", f"compare={out / 'plain'}")
    plain = curated.pop("compared")
    gain = plain.pop("paired")
    return {"arms": {"plain": plain, "curated": curated}, "gain": gain}
