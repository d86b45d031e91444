"""The command: read the data, train, save and report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl import checkpoint
from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.imitation import imitator
from vla_rl._distributed import collective
from vla_rl._imitation import Cloner
from vla_rl._nn.devices import resolve_device
from vla_rl._nn.noise import seeded
from vla_rl._nn.resources import Resources
from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker, check_trackers
from vla_rl._settings.data import Data
from vla_rl._settings.sft import SftSettings
from vla_rl._support import ranks
from vla_rl._support.console import progress, say
from vla_rl.data import decoded, read_curation, read_episodes
from vla_rl.protocols import Actor
from vla_rl.sft._student import make_student, usual_learning_rate

_LOG_EVERY = 50


def sft(
    data: Data,
    out: str | os.PathLike,
    *,
    curation: str | os.PathLike | None = SftSettings.curation,
    cameras: Sequence[str] | Mapping[str, str] | None = SftSettings.cameras,
    image_size: int | None = SftSettings.image_size,
    actions: str | Mapping[str, Any] | None = SftSettings.actions,
    orientation: str | None = SftSettings.orientation,
    framing: Mapping[str, Any] | None = SftSettings.framing,
    policy: str | os.PathLike | Actor = SftSettings.policy,
    policy_settings: Mapping[str, Any] | None = None,
    steps: int = SftSettings.steps,
    batch_size: int = SftSettings.batch_size,
    microbatch_size: int | None = SftSettings.microbatch_size,
    learning_rate: float | None = SftSettings.learning_rate,
    seed: int = SftSettings.seed,
    device: str = SftSettings.device,
    trackers: Sequence[str] = SftSettings.trackers,
) -> dict[str, Any]:
    """Clone the demonstrations in `data`, write the policy to `out`/checkpoint, and return the result.

    `policy` is "mini", the folder or hub id of a VLM or of a policy, or a `torch.nn.Module` of your own that is an
    `Actor` with an `imitation_loss`. That one is trained in place, and moved only if `device` is not "auto".

    `curation` filters the episodes and weights their steps. `cameras` and `image_size` default to the data's.
    `actions` and `orientation` declare the conventions of data that do not record them: see docs/data.md.
    `framing` says how a camera's frame becomes the policy's input. The checkpoint keeps it for every other command.
    """
    out = Path(out)
    settings = SftSettings(
        curation=curation,
        cameras=cameras,
        image_size=image_size,
        actions=actions,
        orientation=orientation,
        framing=framing,
        policy=policy,
        steps=steps,
        batch_size=batch_size,
        microbatch_size=microbatch_size,
        learning_rate=learning_rate,
        seed=seed,
        device=str(device),
        trackers=trackers,
    )
    resolve_device(settings.device)
    check_trackers(trackers)
    check_unused(out, CONFIG)
    collective.gather()  # no rank writes before the first has found `out` unused

    episodes = read_episodes(data)
    weights = {} if curation is None else read_curation(Path(curation).expanduser(), episodes)
    kept = [episode for episode in episodes if curation is None or episode.name in weights]
    resources = Resources(out)
    with resources.timing("loading the policy"):
        model, layout, is_new = make_student(kept, settings, dict(policy_settings or {}))
    learner = imitator(model)
    if learning_rate is None:
        learning_rate = usual_learning_rate(model)

    with ExitStack() as stack:
        with resources.timing("decoding"):
            frames = stack.enter_context(decoded(kept, layout, weights, out))
        failures = sum(episode.success is False for episode in frames.used)
        if failures:
            hint = "" if curation else " `vla-rl progress curate` and curation= can leave them out."
            say(f"{failures} of the {len(frames.used)} episodes to clone are marked as failures.{hint}")
        if is_new:
            model.fit_scaling(frames.state, frames.actions)
        model.trained_on = layout.scene or actor_traits(model).trained_on
        if layout.cameras:
            model.framing = layout.framing.to_json()
        learner.prepare_training()
        tracker = stack.enter_context(closing(Tracker(out, trackers)))
        # The ranks work on different frames, so each needs noise of its own.
        with seeded(seed) if ranks.leads() else seeded(seed, ranks.rank()):
            cloner = Cloner(learner, frames, settings, learning_rate, resources)
            _train(cloner, model, steps, tracker, resources, out / "checkpoint")

    summary = {
        "loss": tracker.rows[-1]["loss"],
        "steps": steps,
        "frames": len(frames.state),
        "episodes": len(frames.used),
        "failures": failures,
        "dropped": len(episodes) - len(kept),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "learning_rate": learning_rate,
    }
    resources.write()
    _write_report(out, summary, tracker.rows, frames.unusable, resources)
    if frames.unusable:
        say(f"Warning: {len(frames.unusable)} of {len(kept)} episodes were unusable. result.json lists them.")
    say(resources.summary())
    say(f"Cloned {len(frames.state)} frames into {out / 'checkpoint'}; final loss {summary['loss']:.3f}")
    unusable = [{"name": name, "cause": cause} for name, cause in frames.unusable.items()]
    return write_result(out, "sft", {**summary, "unusable": unusable})


def _train(cloner: Cloner, policy: Actor, steps: int, tracker: Tracker, resources: Resources, folder: Path) -> None:
    """Take the steps, and save the policy in `folder` unless it has diverged."""

    def save() -> None:
        with resources.timing("saving"):
            cloner.check_acts()
            checkpoint.save_policy(policy, folder)

    losses: list[float] = []
    try:
        with progress("Cloning", steps) as advance:
            for step in range(1, steps + 1):
                with resources.timing("updating"):
                    losses.append(cloner.step())
                if step == 1:
                    resources.begin(policy, lambda: cloner.microbatch.size, "frames")
                advance(f"loss {losses[-1]:.3f}")
                if step % _LOG_EVERY == 0 or step == steps:
                    tracker.log({"loss": float(np.mean(losses[-_LOG_EVERY:]))}, step)
    except (KeyboardInterrupt, SystemExit, OSError):
        if losses and ranks.size() == 1:  # ranks save together, and the others may have stopped anywhere
            save()
        raise
    save()


def _write_report(
    out: Path, summary: dict[str, Any], rows: list[dict[str, Any]], unusable: dict[str, str], resources: Resources
) -> None:
    if not ranks.leads():
        return
    report = Report("Cloning")
    cells = [f"{value:,.4g}" if isinstance(value, float) else f"{value:,}" for value in summary.values()]
    report.table(list(summary), [cells])
    report.paragraph(resources.summary())
    report.heading("Curves")
    report.curves(rows, {"Imitation loss": ["loss"]}, x="step")
    if unusable:
        report.heading("Unusable episodes")
        report.table(["Episode", "Cause"], list(unusable.items()))
    report.write(out)
