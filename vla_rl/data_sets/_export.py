"""`vla-rl export data=`: any data set that can be read, written out as LeRobot v3.0."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._settings.data import Data, data_in_words
from vla_rl._settings.data_sets import ExportDataSettings
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.data import Film, LeRobotWriter, Recording, Redrawn, read_episodes, read_instructions, stretch
from vla_rl.data_sets._episodes import say_first, with_name
from vla_rl.data_sets._plan import Plan, camera_name, make_plan, read_columns

_DATASET = "dataset"
_RATE_TOLERANCE = 0.05


@checked(ExportDataSettings)
def export_data(
    data: Data,
    out: PathLike,
    *,
    fps: int | None = ExportDataSettings.fps,
    redraw: Sequence[str] | None = ExportDataSettings.redraw,
    redraw_size: int = ExportDataSettings.redraw_size,
    resume: bool = ExportDataSettings.resume,
) -> dict[str, Any]:
    """Write the readable episodes of `data` to `out`/dataset as LeRobot v3.0, and return the result.

    `fps` is the rate that it states: no frame is added or dropped. `redraw` names cameras whose frames are drawn from
    the simulator's states, in place of the stored ones. With `resume`, a run in `out` goes on.
    """
    with long_run(Path(out), "export", resume, fps=fps) as journal:
        cameras = [redraw] if isinstance(redraw, str) else redraw
        return journal.result() or _export(data, fps, cameras, redraw_size, journal)


def _export(data: Data, fps: int | None, cameras: Sequence[str] | None, size: int, journal: Journal) -> dict[str, Any]:
    episodes = read_episodes(data)
    if cameras:
        episodes = [Redrawn(episode, cameras, size) for episode in episodes]
    plan = make_plan(episodes, fps)
    journal.check_same_episodes([episode.name for episode in episodes])
    journal.check_same(features=asdict(plan))
    journal.begin()
    # Until it is whole, the data set stays among the saved work, where nobody takes it for all of the data.
    root = journal.folder / _DATASET
    published = journal.out / _DATASET
    if published.exists():  # the run was stopped at its very end
        published.rename(root)
    writer = _writer(root, plan)

    unusable = []
    changes = []
    with progress("Writing", len(episodes)) as advance:
        for index, episode in enumerate(episodes):
            key = f"episode-{index}"
            if key not in journal:
                journal.save(key, _convert(episode, plan, writer))
            saved = journal.load(key)
            if "cause" in saved:
                unusable.append({"name": episode.name, "cause": saved["cause"]})
            else:
                films = {camera: Film(*film) for camera, film in saved["films"].items()}
                writer.add_filmed(saved["instructions"], saved["columns"], films, saved["notes"])
                changes += [{"name": episode.name, "change": change} for change in saved["changes"]]
            advance()
    if not writer.episodes:
        journal.abandon()
        raise UserError(f"No episode can be read. {unusable[0]['cause']}")
    writer.close()
    root.rename(published)

    result = {
        "data": data_in_words(data),
        "episodes": writer.episodes,
        "frames": writer.frames,
        "fps": plan.fps,
        "unusable": unusable,
        "changes": changes,
        "columns_left_out": plan.left_out,
    }
    report = _tell(result, published)
    return journal.finish(result, lambda: report.write(journal.out))


def _writer(root: Path, plan: Plan) -> LeRobotWriter:
    known = plan.conventions
    if known is None:
        return LeRobotWriter(root, None, {}, robot=None, fps=plan.fps)
    return LeRobotWriter(root, known.action_spec, known.scene, robot=None, framing=known.framing, fps=plan.fps)


def _convert(episode: Recording, plan: Plan, writer: LeRobotWriter) -> dict[str, Any]:
    """Write the episode's videos, and return all else that the writer needs, or the `cause` of its being left out."""
    try:
        columns = read_columns(episode, plan)
        instructions = read_instructions(episode).tolist()
        changes = _changes(episode, plan)
        films = writer.film({camera_name(camera): _frames(episode, camera, plan) for camera in plan.cameras})
    except Unusable as error:
        return {"cause": str(error)}
    notes = {"source": episode.name.encode(errors="backslashreplace").decode(), "success": episode.success}
    return {"columns": columns, "instructions": instructions, "films": films, "notes": notes, "changes": changes}


def _frames(episode: Recording, camera: str, plan: Plan) -> Iterator[np.ndarray]:
    return (stretch(frame, *plan.cameras[camera]) for frame in episode.stream(camera))


def _changes(episode: Recording, plan: Plan) -> list[str]:
    """Return how the episode must be changed to stand beside the others."""
    changes = [f"The camera {camera} is left out." for camera in episode.cameras if camera not in plan.cameras]
    for camera, (height, width) in plan.cameras.items():
        own_height, own_width = episode.frames(camera, [0]).shape[1:3]
        if (own_height, own_width) != (height, width):
            changes.append(f"{camera} is stretched from {own_width}x{own_height} to {width}x{height}.")
    if episode.fps and abs(episode.fps / plan.fps - 1) > _RATE_TOLERANCE:
        changes.append(f"Its {episode.fps:.4g} frames a second are stated as {plan.fps}.")
    return changes


def _tell(result: dict[str, Any], published: Path) -> Report:
    """Print what was written, and return it as a report."""
    report = Report("Export")
    sections = {
        "Episodes left out": [with_name(entry["name"], entry["cause"]) for entry in result["unusable"]],
        "Changes": [f"{entry['name']}: {entry['change']}" for entry in result["changes"]],
        "Columns left out, as too wide or not alike in all episodes": result["columns_left_out"],
    }
    listed = result["episodes"] + len(result["unusable"])
    summary = f"Wrote {result['episodes']:,} of {listed:,} episodes, {result['frames']:,} frames, to {published}"
    report.paragraph(summary)
    for heading, lines in sections.items():
        if lines:
            say(f"{heading}: {len(lines):,}")
            say_first(lines)
            report.table([heading], [[line] for line in lines])
    say(summary)
    return report
