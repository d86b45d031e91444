"""Clone demonstrations into a new `mini` policy."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._console import progress, say
from vla_rl._errors import check_count, check_number
from vla_rl._report import Report
from vla_rl._runs import CONFIG, check_unused, write_result
from vla_rl._tracking import Tracker, check_trackers
from vla_rl.algorithms._sft import clone
from vla_rl.data._lerobot import read_frames
from vla_rl.policies import Mini

__all__ = ["sft"]

_LOG_EVERY = 50


def sft(
    data: str | os.PathLike,
    out: str | os.PathLike,
    *,
    mini: dict[str, Any] | None = None,
    steps: int = 3000,
    batch_size: int = 64,
    learning_rate: float = 1e-3,
    seed: int = 0,
    device: str = "auto",
    trackers: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the policy to `out`/checkpoint. `mini` holds arguments of `Mini`; cameras and sizes are the data's."""
    out, target = Path(out), checkpoint.resolve_device(device)
    check_unused(out, CONFIG)
    check_count("steps", steps)
    check_count("batch_size", batch_size, 1, 65_536)
    check_count("seed", seed, 0, 2**32 - 1)
    check_number("learning_rate", learning_rate)
    check_trackers(trackers)
    frames = read_frames(Path(data))
    sizes: dict[str, Any] = {
        "image_size": next(iter(frames.images.values())).shape[1],
        "state_size": frames.state.shape[1],
    }
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        policy = Mini(
            frames.instructions, cameras=list(frames.images), action_spec=frames.action_spec, **sizes, **mini or {}
        )
    policy.to(target)._fit_scaling(frames.state, frames.actions)
    policy.trained_on = frames.scene

    losses: list[float] = []
    with closing(Tracker(out, trackers)) as tracker, progress("Cloning", steps) as advance:
        try:
            for loss in clone(policy, frames, steps, batch_size, learning_rate, seed):
                losses.append(loss)
                advance(f"loss {loss:.3f}")
                if len(losses) % _LOG_EVERY == 0 or len(losses) == steps:
                    tracker.log({"loss": float(np.mean(losses[-_LOG_EVERY:]))}, len(losses))
        finally:
            if losses:  # after Ctrl-C too
                checkpoint.save_policy(policy, out / "checkpoint")
    parameters = sum(parameter.numel() for parameter in policy.parameters())
    result = {"loss": tracker.rows[-1]["loss"], "steps": steps, "frames": len(frames.state), "parameters": parameters}
    report = Report("Cloning")
    report.table(
        list(result), [[f"{value:,.4g}" if isinstance(value, float) else f"{value:,}" for value in result.values()]]
    )
    report.heading("Curves")
    report.curves(tracker.rows, {"Imitation loss": ["loss"]}, x="step")
    report.write(out)
    say(f"Cloned {len(frames.state)} frames into {out / 'checkpoint'}; final loss {result['loss']:.3f}")
    return write_result(out, "sft", result)
