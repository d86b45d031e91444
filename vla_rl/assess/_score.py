"""`progress score`: a curve for every episode."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, check_count
from vla_rl.progress._clips import Episodes, Source, check_frames
from vla_rl.progress._judge import Judge
from vla_rl.progress._metrics import bootstrap, show, voc
from vla_rl.progress._sampling import evenly
from vla_rl.protocols import ProgressModel

Entry = dict[str, Any]
_TABLE_ROWS = 1000


def score(
    model: ProgressModel,
    data: Source,
    out: Source,
    *,
    instruction: str | None = None,
    cameras: Sequence[str] | None = None,
    examples: Source | None = None,
    frames: int | None = None,
    videos: int = 50,
    seed: int = 0,
) -> dict[str, Any]:
    """Score `frames` evenly spaced frames of each episode. One that cannot be scored is listed with its `problem`."""
    out, judge = Path(out), Judge(model)
    check_unused(out, CONFIG)
    report = Report("Progress")
    entries = list(score_all(judge, Episodes(data, instruction, cameras, examples, seed), frames, videos, report))
    summary = bootstrap([entry["voc"] for entry in entries if entry["voc"] is not None])
    scored = sum(bool(entry["progress"]) for entry in entries)
    line = f"Scored {scored} of {len(entries)} episodes. Mean VOC: {show(summary)}."
    say(line)
    report.heading("Episodes")
    report.paragraph(line)
    list_episodes(report, entries)
    report.write(out)
    return write_result(
        out, "progress score", {"data": str(data), "voc": summary, "usage": judge.usage, "episodes": entries}
    )


def score_all(judge: Judge, episodes: Episodes, frames: int | None, videos: int, report: Report) -> Iterator[Entry]:
    """The first `videos` scored episodes are also shown in the report."""
    check_frames(frames)
    check_count("videos", videos, 0, 1000)

    def work(index: int) -> tuple[Entry, np.ndarray | None]:
        recording = episodes.recordings[index]
        entry: Entry = {"name": recording.name, "instruction": recording.instruction, "outcome": recording.success}
        entry |= {"length": None, "frames": [], "progress": [], "voc": None, "success": None, "problem": None}
        try:
            entry["length"] = recording.length
            entry["instruction"] = text = episodes.instruction(recording)
            chosen = evenly(recording.length, frames or judge.max_frames)
            clip = episodes.clip(index, chosen, judge)
            curve = judge.progress(clip, text)
        except Unusable as error:
            return entry | {"problem": str(error)}, None
        entry |= {"frames": chosen.tolist(), "progress": [plain(value) for value in curve], "voc": voc(curve)}
        return entry | {"success": plain(judge.success(clip, text, curve)), "problem": _flaw(curve)}, clip.frames

    problems = 0
    with progress("Scoring", len(episodes.recordings)) as advance:
        for entry, pixels in judge.map(work, range(len(episodes.recordings))):
            if pixels is not None and (videos := videos - 1) >= 0:
                caption = f"{entry['name']}: {entry['instruction']}. VOC {cell(entry['voc'])}"
                report.clip(pixels, {"progress": np.array(entry["progress"], float)}, caption)
            if entry["problem"] and (problems := problems + 1) <= 10:
                named = entry["name"] in entry["problem"]
                say(f"Warning: {'' if named else entry['name'] + ': '}{entry['problem']}")
            advance()
            yield entry


def list_episodes(report: Report, entries: Sequence[Entry], *more: str) -> None:
    keys = ("name", "instruction", "outcome", "voc", "success", *more, "problem")
    header = ["Episode", "Instruction", "Labelled a success", "VOC", "Success score", *map(str.capitalize, keys[5:])]
    report.table(header, [[cell(entry[key]) for key in keys] for entry in entries[:_TABLE_ROWS]])
    if len(entries) > _TABLE_ROWS:
        report.paragraph(f"result.json has the other {len(entries) - _TABLE_ROWS}.")


def plain(value: float) -> float | None:
    """For JSON, which has no NaN."""
    return round(float(value), 6) if np.isfinite(value) else None


def cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "\N{EN DASH}" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def _flaw(curve: np.ndarray) -> str | None:
    if missing := int(np.isnan(curve).sum()):
        return f"The model gave no usable value for {missing} of {len(curve)} frames."
    return "The curve is flat, so its VOC is undefined." if voc(curve) is None else None
