"""The command: read the data, train, save and report."""

import os
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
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
from vla_rl._nn.snapshots import Snapshots
from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._output.tracking import Tracker, check_trackers
from vla_rl._settings.data import Data
from vla_rl._settings.sft import SftSettings
from vla_rl._support import ranks
from vla_rl._support.console import progress, say
from vla_rl._support.errors import UserError
from vla_rl.data import Frames, decoded, read_curation, read_episodes
from vla_rl.protocols import Actor
from vla_rl.sft._lessons import Lessons, open_lessons
from vla_rl.sft._student import make_student, usual_learning_rate

_LOG_EVERY = 50
_HELD_OUT_POINTS = 20  # on the curve
_EPISODES_PER_HELD_OUT = 100
# On resuming. What the paths lead to is compared in their place.
_MAY_CHANGE = ("resume", "data", "curation", "policy", "microbatch_size", "device", "trackers", "teacher")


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
    held_out: int | None = SftSettings.held_out,
    teacher: str | os.PathLike | Actor | None = SftSettings.teacher,
    teacher_episodes: int = SftSettings.teacher_episodes,
    seed: int = SftSettings.seed,
    device: str = SftSettings.device,
    trackers: Sequence[str] = SftSettings.trackers,
    resume: bool = SftSettings.resume,
) -> dict[str, Any]:
    """Clone the demonstrations in `data`, write the policy to `out`/checkpoint, and return the result.

    `policy` is "mini", the folder or hub id of a VLM or of a policy, or a `torch.nn.Module` of your own that is an
    `Actor` with an `imitation_loss`. That one is trained in place, and moved only if `device` is not "auto".

    `curation` filters the episodes and weights their steps. `cameras` and `image_size` default to the data's.
    `actions` and `orientation` declare the conventions of data that do not record them: see docs/data.md.
    `framing` says how a camera's frame becomes the policy's input. The checkpoint keeps it for every other command.
    `teacher` is "scripted", a checkpoint or an `Actor`. The policy then plays `teacher_episodes` as it learns, in the
    LIBERO scene that the data were recorded in, and also clones what the teacher would have done there.
    With `resume`, a run in `out` goes on.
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
        held_out=held_out,
        teacher=teacher,
        teacher_episodes=teacher_episodes,
        seed=seed,
        device=str(device),
        trackers=trackers,
        resume=resume,
    )
    resolve_device(settings.device)
    check_trackers(trackers)
    fixed = {name: value for name, value in vars(settings).items() if name not in _MAY_CHANGE}
    with long_run(out, "sft", resume, **fixed) as journal:
        finished = journal.result()
        collective.gather()  # no rank writes before the first has looked at `out`
        return finished or _clone(data, settings, dict(policy_settings or {}), journal)


def _clone(data: Data, settings: SftSettings, policy_settings: dict[str, Any], journal: Journal) -> dict[str, Any]:
    out = journal.out
    curation = settings.curation
    episodes = read_episodes(data)
    weights = {} if curation is None else read_curation(Path(curation).expanduser(), episodes)
    kept = [episode for episode in episodes if curation is None or episode.name in weights]
    resources = Resources(out)
    with resources.timing("loading the policy"):
        model, layout, is_new = make_student(kept, settings, policy_settings)
    learner = imitator(model)
    learning_rate = usual_learning_rate(model) if settings.learning_rate is None else settings.learning_rate

    with ExitStack() as stack:
        lessons = None
        if settings.teacher is not None:
            lessons = stack.enter_context(open_lessons(model, layout, settings, journal))
        with resources.timing("decoding"):
            frames = stack.enter_context(decoded(kept, layout, weights, out))
        frames = replace(frames, held_out=_held_out(len(frames.used), settings))
        journal.check_same(data=_describe(frames))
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
        # The ranks work on different frames, so each needs noise of its own.
        with seeded(settings.seed) if ranks.leads() else seeded(settings.seed, ranks.rank()):
            cloner = Cloner(learner, frames, settings, learning_rate, resources, journal)
            rows = _train(cloner, lessons, model, settings, resources, journal)

    summary = {
        "loss": rows[-1]["loss"],
        "steps": settings.steps,
        "frames": len(frames.state),
        "episodes": len(frames.used),
        "failures": failures,
        "dropped": len(episodes) - len(kept),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "learning_rate": learning_rate,
    }
    if frames.held_out:
        summary |= {"held_out": len(frames.held_out), "held_out_loss": rows[-1]["held_out_loss"]}
    if lessons:
        summary["teacher_episodes"] = settings.teacher_episodes
    resources.write()
    if frames.unusable:
        say(f"Warning: {len(frames.unusable)} of {len(kept)} episodes were unusable. result.json lists them.")
    say(resources.summary())
    say(f"Cloned {len(frames.state)} frames into {out / 'checkpoint'}; final loss {summary['loss']:.3f}")
    if frames.held_out:
        say(f"On the {len(frames.held_out)} episodes that were held out, the loss is {summary['held_out_loss']:.3f}")
    unusable = [{"name": name, "cause": cause} for name, cause in frames.unusable.items()]
    result = {**summary, "unusable": unusable}
    return journal.finish(result, lambda: _write_report(out, summary, rows, frames.unusable, resources))


def _held_out(episodes: int, settings: SftSettings) -> list[int]:
    count = episodes // _EPISODES_PER_HELD_OUT if settings.held_out is None else settings.held_out
    if count >= episodes:
        raise UserError(f"held_out={count} would leave none of the {episodes} episodes to clone. Lower it.")
    return np.random.default_rng(settings.seed).choice(episodes, count, replace=False).tolist()


def _describe(frames: Frames) -> str:
    checksum = zlib.crc32(frames.actions.tobytes() + frames.weight.tobytes())
    return f"{len(frames.state)} frames (checksum {checksum:08x})"


def _train(
    cloner: Cloner,
    lessons: Lessons | None,
    policy: Actor,
    settings: SftSettings,
    resources: Resources,
    journal: Journal,
) -> list[dict[str, Any]]:
    """Take the steps that are left, save the policy unless it has diverged, and return the metrics."""
    steps = settings.steps
    snapshots = Snapshots(journal, cloner.state)
    earlier = snapshots.restore()
    step = earlier.get("step", 0)
    losses = deque(earlier.get("losses", ()), maxlen=_LOG_EVERY)
    first = step + 1

    def save() -> None:
        with resources.timing("saving"):
            cloner.check_acts()
            partial = f"{step} of {steps} steps" if step < steps else None
            checkpoint.write(policy, journal.out / "checkpoint", {}, None, partial)

    def metrics() -> dict[str, float]:
        row = {"loss": float(np.mean(losses))}
        logs_between_points = max(steps // (_LOG_EVERY * _HELD_OUT_POINTS), 1)
        if cloner.holds_out and (step % (_LOG_EVERY * logs_between_points) == 0 or step == steps):
            row["held_out_loss"] = cloner.held_out_loss()
        if lessons and lessons.solved_alone is not None:
            row["solved_alone"] = lessons.solved_alone
        return row

    def announce() -> None:
        resources.begin(policy, lambda: cloner.microbatch.size, "frames")

    try:
        with (
            closing(Tracker(journal.out, settings.trackers, earlier.get("rows", ()))) as tracker,
            progress("Cloning", steps, step) as advance,
            snapshots.saving(lambda: {"step": step, "losses": list(losses), "rows": tracker.rows}) as after_step,
        ):
            while step < steps:
                while lessons and lessons.is_due(step):
                    with resources.timing("playing for the teacher"):
                        cloner.learn_from(lessons.next_round())
                with resources.timing("updating"):
                    losses.append(cloner.step())
                step += 1
                if step == first:  # which has shown how many frames fit in a pass
                    announce()
                advance(f"loss {losses[-1]:.3f}")
                if step % _LOG_EVERY == 0 or step == steps:
                    tracker.log(metrics(), step)
                with resources.timing("saving"):
                    after_step()
    except (KeyboardInterrupt, SystemExit, OSError):
        if step >= first and ranks.size() == 1:  # ranks save together, and the others may have stopped anywhere
            save()
        raise
    if first > steps:
        announce()
    save()
    return tracker.rows


def _write_report(
    out: Path, summary: dict[str, Any], rows: list[dict[str, Any]], unusable: dict[str, str], resources: Resources
) -> None:
    report = Report("Cloning")
    cells = [f"{value:,.4g}" if isinstance(value, float) else f"{value:,}" for value in summary.values()]
    report.table(list(summary), [cells])
    report.paragraph(resources.summary())
    report.heading("Curves")
    curves = {"Imitation loss": ["loss", "held_out_loss"], "Solved with no help from the teacher": ["solved_alone"]}
    report.curves(rows, curves, x="step")
    if unusable:
        report.heading("Unusable episodes")
        report.table(["Episode", "Cause"], list(unusable.items()))
    report.write(out)
