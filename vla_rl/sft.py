"""Clone demonstrations into a new `mini` policy."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._console import progress, say
from vla_rl._errors import UserError, check_count, check_number
from vla_rl._report import Report
from vla_rl._runs import CONFIG, check_unused, write_result
from vla_rl._tracking import Tracker, check_trackers
from vla_rl.algorithms._sft import clone
from vla_rl.data import read_episodes
from vla_rl.data._curation import read_curation
from vla_rl.data._frames import Frames, decoded
from vla_rl.data._layout import Layout, find_layout
from vla_rl.policies import Mini

__all__ = ["sft"]

_LOG_EVERY = 50


def sft(
    data: str | os.PathLike,
    out: str | os.PathLike,
    *,
    curation: str | os.PathLike | None = None,
    cameras: Sequence[str] | Mapping[str, str] | None = None,
    image_size: int | None = None,
    actions: str | Mapping[str, Any] | None = None,
    orientation: str | None = None,
    mini: dict[str, Any] | None = None,
    steps: int = 3000,
    batch_size: int = 64,
    learning_rate: float = 1e-3,
    seed: int = 0,
    device: str = "auto",
    trackers: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the policy to `out`/checkpoint. `mini` holds arguments of `Mini`.

    `curation` filters the episodes and weights their steps. `cameras` and `image_size` default to the data's.
    `actions` and `orientation` declare the conventions of data that do not record them: see docs/data.md.
    """
    out, target = Path(out), checkpoint.resolve_device(device)
    check_unused(out, CONFIG)
    check_count("steps", steps)
    check_count("batch_size", batch_size, 1, 65_536)
    check_count("seed", seed, 0, 2**32 - 1)
    check_number("learning_rate", learning_rate)
    check_trackers(trackers)
    if not isinstance(curation, str | os.PathLike | None):
        raise UserError(f"curation must be the path of a curation.json, not {curation!r}.")
    episodes = read_episodes(data)
    weights = {} if curation is None else read_curation(Path(curation).expanduser(), episodes)
    kept = [episode for episode in episodes if curation is None or episode.name in weights]
    layout = find_layout(kept, cameras, image_size, actions, orientation)

    losses: list[float] = []
    with decoded(kept, layout, weights, out) as frames:
        if failures := sum(episode.success is False for episode in frames.used):
            hint = " `vla-rl progress curate` and curation= can leave them out." * (curation is None)
            say(f"{failures} of the {len(frames.used)} episodes to clone are marked as failures.{hint}")
        policy = _new_policy(frames, layout, mini or {}, seed, target)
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
    result = {"loss": tracker.rows[-1]["loss"], "steps": steps, "frames": len(frames.state)}
    result |= {"episodes": len(frames.used), "failures": failures, "dropped": len(episodes) - len(kept)}
    result["parameters"] = sum(parameter.numel() for parameter in policy.parameters())
    _write_report(out, result, tracker.rows, frames.unusable)
    if frames.unusable:
        say(f"Warning: {len(frames.unusable)} of {len(kept)} episodes were unusable. result.json lists them.")
    say(f"Cloned {len(frames.state)} frames into {out / 'checkpoint'}; final loss {result['loss']:.3f}")
    unusable = [{"name": name, "cause": cause} for name, cause in frames.unusable.items()]
    return write_result(out, "sft", result | {"unusable": unusable})


def _new_policy(frames: Frames, layout: Layout, mini: dict[str, Any], seed: int, device: torch.device) -> Mini:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        policy = Mini(
            list(dict.fromkeys(episode.instruction for episode in frames.used)),
            cameras=list(layout.cameras),
            image_size=layout.image_size,
            state_size=layout.state_size,
            action_spec=layout.action_spec,
            **mini,
        )
    policy.to(device)._fit_scaling(frames.state, frames.actions)
    policy.trained_on = layout.scene
    return policy


def _write_report(out: Path, result: dict[str, Any], rows: list[dict[str, Any]], unusable: dict[str, str]) -> None:
    report = Report("Cloning")
    report.table(
        list(result), [[f"{value:,.4g}" if isinstance(value, float) else f"{value:,}" for value in result.values()]]
    )
    report.heading("Curves")
    report.curves(rows, {"Imitation loss": ["loss"]}, x="step")
    if unusable:
        report.heading("Unusable episodes")
        report.table(["Episode", "Cause"], [list(row) for row in unusable.items()])
    report.write(out)
