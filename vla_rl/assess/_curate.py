"""`progress curate`: which episodes to clone, and how much each of their steps should count."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._support.console import say
from vla_rl._support.errors import check_number
from vla_rl._support.files import write_json
from vla_rl.assess._score import Entry, list_episodes, score_all
from vla_rl.data import FORMAT
from vla_rl.progress._clips import Episodes, Source
from vla_rl.progress._judge import Judge
from vla_rl.progress._metrics import step_weights
from vla_rl.protocols import ProgressModel

_MAX_WEIGHT = 5.0


def curate(
    model: ProgressModel,
    data: Source,
    out: Source,
    *,
    keep: float | None = None,
    sharpness: float = 5.0,
    instruction: str | None = None,
    cameras: Sequence[str] | None = None,
    examples: Source | None = None,
    frames: int | None = None,
    videos: int = 50,
    seed: int = 0,
) -> dict[str, Any]:
    """Write `out`/curation.json for `sft`. Only the model judges: the data's own outcomes are merely compared.

    `keep` is the best share of each task's episodes; None keeps those whose VOC and success score both reach 0.5.
    """
    out = Path(out)
    check_unused(out, CONFIG)
    check_number("sharpness", sharpness, 0, 100)
    if keep is not None:
        check_number("keep", keep, 0.001, 1)
    report, episodes = Report("Curation"), Episodes(data, instruction, cameras, examples, seed)
    entries = list(score_all(Judge(model), episodes, frames, videos, report))
    tasks: dict[str, list[Entry]] = {}
    for entry in entries:
        judged = entry["voc"] is not None and entry["success"] is not None
        entry |= {"quality": (entry["voc"] + entry["success"]) / 2 if judged else None, "keep": False}
    entries.sort(key=lambda entry: math.inf if entry["quality"] is None else -entry["quality"])
    for entry in (entry for entry in entries if entry["quality"] is not None):
        tasks.setdefault(entry["instruction"], []).append(entry)
    for ranked in tasks.values():
        for rank, entry in enumerate(ranked):
            entry["keep"] = rank < keep * len(ranked) if keep else min(entry["voc"], entry["success"]) >= 0.5

    chosen = [
        {key: entry[key] for key in ("name", "length", "keep")} | {"weights": _weights(entry, sharpness)}
        for entry in entries
    ]
    write_json(out / "curation.json", {"format": FORMAT, "data": str(data), "episodes": chosen}, indent=None)
    result: dict[str, Any] = {"data": str(data), "kept": sum(entry["keep"] for entry in entries)}
    line = f"Kept {result['kept']} of {len(entries)} episodes"
    for outcome, name in ((True, "successes"), (False, "failures")):
        if labelled := [entry["keep"] for entry in entries if entry["outcome"] is outcome]:
            result[f"labelled_{name}"] = {"kept": sum(labelled), "episodes": len(labelled)}
            line += f"; {sum(labelled)} of the {len(labelled)} labelled as {name}"
    say(f"{line}. " + (f"Give sft curation={out}" if result["kept"] else "To keep the better half, add keep=0.5."))
    report.heading("Best first")
    report.paragraph(f"{line}.")
    list_episodes(report, entries, "quality", "keep")
    report.write(out)
    return write_result(out, "progress curate", result | {"episodes": entries})


def _weights(entry: Entry, sharpness: float) -> list[float] | None:
    """Each step takes the weight of the gap between scored frames that it falls in."""
    if not entry["keep"]:
        return None
    gaps = step_weights(np.array(entry["progress"], float), sharpness).clip(max=_MAX_WEIGHT)
    return np.r_[gaps.repeat(np.diff(entry["frames"])), gaps[-1]].round(3).tolist()
