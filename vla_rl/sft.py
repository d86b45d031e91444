"""Clone demonstrations: into a new `mini`, into a VLM with a new head, or into a policy that exists."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._nn.noise import seeded
from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker, check_trackers
from vla_rl._support.console import progress, say
from vla_rl._support.errors import UserError, check_choice, check_count, check_number
from vla_rl.algorithms._imitation import clone
from vla_rl.data import Layout, Recording, decoded, find_layout, read_curation, read_episodes
from vla_rl.policies import SETTINGS, BasePolicy, Headed, Mini, VlmPolicy, open_pretrained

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
    policy: str | os.PathLike = "mini",
    policy_settings: Mapping[str, Any] | None = None,
    steps: int = 3000,
    batch_size: int = 64,
    microbatch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: str = "auto",
    trackers: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the policy to `out`/checkpoint. `policy` is mini, or the folder or hub id of a VLM or a policy.

    `curation` filters the episodes and weights their steps. `cameras` and `image_size` default to the data's.
    `actions` and `orientation` declare the conventions of data that do not record them: see docs/data.md.
    """
    out, target = Path(out), checkpoint.resolve_device(device)
    check_unused(out, CONFIG)
    check_count("steps", steps)
    check_count("batch_size", batch_size, 1, 65_536)
    check_count("seed", seed, 0, 2**32 - 1)
    check_count("microbatch_size", batch_size if microbatch_size is None else microbatch_size)
    check_number("learning_rate", learning_rate or 0)
    check_trackers(trackers)
    if not isinstance(curation, str | os.PathLike | None):
        raise UserError(f"curation must be the path of a curation.json, not {curation!r}.")
    episodes = read_episodes(data)
    weights = {} if curation is None else read_curation(Path(curation).expanduser(), episodes)
    kept = [episode for episode in episodes if curation is None or episode.name in weights]
    model, layout, new = _model(
        str(policy), dict(policy_settings or {}), kept, (cameras, image_size, actions, orientation), seed, target
    )

    losses: list[float] = []
    with decoded(kept, layout, weights, out) as frames:
        if failures := sum(episode.success is False for episode in frames.used):
            hint = " `vla-rl progress curate` and curation= can leave them out." * (curation is None)
            say(f"{failures} of the {len(frames.used)} episodes to clone are marked as failures.{hint}")
        if new and isinstance(model, Headed):
            model.fit_scaling(frames.state, frames.actions)
        model.trained_on = layout.scene or model.trained_on
        model.prepare_training()
        learning_rate = _usual_rate(model) if learning_rate is None else learning_rate
        with closing(Tracker(out, trackers)) as tracker, progress("Cloning", steps) as advance, seeded(seed):
            try:
                for loss in clone(model, frames, steps, batch_size, microbatch_size, learning_rate, seed):
                    losses.append(loss)
                    advance(f"loss {loss:.3f}")
                    if len(losses) % _LOG_EVERY == 0 or len(losses) == steps:
                        tracker.log({"loss": float(np.mean(losses[-_LOG_EVERY:]))}, len(losses))
            finally:
                if losses:  # after Ctrl-C too
                    checkpoint.save_policy(model, out / "checkpoint")
    result = {"loss": tracker.rows[-1]["loss"], "steps": steps, "frames": len(frames.state)}
    result |= {"episodes": len(frames.used), "failures": failures, "dropped": len(episodes) - len(kept)}
    result["parameters"] = sum(parameter.numel() for parameter in model.parameters())
    result["learning_rate"] = learning_rate
    _write_report(out, result, tracker.rows, frames.unusable)
    if frames.unusable:
        say(f"Warning: {len(frames.unusable)} of {len(kept)} episodes were unusable. result.json lists them.")
    say(f"Cloned {len(frames.state)} frames into {out / 'checkpoint'}; final loss {result['loss']:.3f}")
    unusable = [{"name": name, "cause": cause} for name, cause in frames.unusable.items()]
    return write_result(out, "sft", result | {"unusable": unusable})


def _model(
    name: str, settings: dict[str, Any], episodes: list[Recording], asked: tuple, seed: int, device: torch.device
) -> tuple[BasePolicy, Layout, bool]:
    """The policy, how it will see the data, and whether it is new. `asked` holds the arguments of `find_layout`."""
    vlm = None if name == "mini" else checkpoint.find_vlm(name)
    if name != "mini" and vlm is None:
        policy = checkpoint.load_policy(name, str(device), **settings)
        layout = find_layout(episodes, asked[0] or policy.cameras, asked[1] or policy.image_size, *asked[2:])
        policy.action_spec.check(layout.action_spec, theirs="data's", remedy="Give data of the same robot.")
        if (set(layout.cameras), layout.image_size) != (set(policy.cameras), policy.image_size):
            raise UserError(
                f"The policy needs {policy.image_size} px frames named {', '.join(policy.cameras)}. Leave out "
                "image_size, and map the data's cameras to those names with cameras=."
            )
        return policy, layout, False
    layout = find_layout(episodes, *asked)
    seen: dict[str, Any] = {"cameras": list(layout.cameras), "image_size": layout.image_size}
    seen["state_size"] = layout.state_size
    if vlm:
        settings["_layout"] = seen | {"action_spec": asdict(layout.action_spec)}
        return open_pretrained(VlmPolicy, vlm, device, settings, seed), layout, True
    for key in settings:
        check_choice("key", f"policy.{key}", [f"policy.{name}" for name in SETTINGS])
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        instructions = list(dict.fromkeys(episode.instruction for episode in episodes))
        return Mini(instructions, action_spec=layout.action_spec, **seen, **settings).to(device), layout, True


def _usual_rate(policy: BasePolicy) -> float:
    """Pretrained weights bear far smaller steps than new ones."""
    if policy.family == "mini" or (policy.family == "vlm" and policy.encodes_once):
        return 1e-3
    return 2e-4 if policy.config["settings"]["lora"] else 2e-5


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
