"""`progress curate`: which episodes to clone, and how much each of their steps should count."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.journal import long_run
from vla_rl._output.report import Report
from vla_rl._settings.assess import CurateSettings
from vla_rl._settings.data import Data, data_in_words
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import say
from vla_rl._support.files import write_json
from vla_rl.assess._answers import check_same_model
from vla_rl.assess._score import EpisodeScore, add_clips, add_episode_table, score_episodes, seen_among
from vla_rl.assess._seen import describe_seen
from vla_rl.progress import ClipReader, Judge
from vla_rl.protocols import ProgressModel

_MAX_WEIGHT = 5.0
_PASS_MARK = 0.5  # of both VOC and the success score, where no share to keep is given


@dataclass
class _Choice:
    episode: EpisodeScore
    quality: float | None = None  # the mean of VOC and the success score
    keep: bool = False


@checked(CurateSettings)
def curate(
    model: ProgressModel,
    data: Data,
    out: PathLike,
    *,
    keep: float | None = CurateSettings.keep,
    sharpness: float = CurateSettings.sharpness,
    instruction: str | None = CurateSettings.instruction,
    cameras: Sequence[str] | None = CurateSettings.cameras,
    orientation: str | None = CurateSettings.orientation,
    examples: PathLike | None = CurateSettings.examples,
    frames: int | None = CurateSettings.frames,
    videos: int = CurateSettings.videos,
    seed: int = CurateSettings.seed,
    resume: bool = CurateSettings.resume,
) -> dict[str, Any]:
    """Write `out`/curation.json for `sft`, and return the result.

    `keep` is the best share of each task's episodes; None keeps those whose VOC and success score both reach 0.5.
    Only the model judges: the data's own outcomes are merely compared with its choice.
    With `resume`, a run in `out` goes on.
    """
    judge = Judge(model)
    read_as = {"instruction": instruction, "cameras": cameras, "orientation": orientation, "seed": seed}
    with long_run(Path(out), "progress curate", resume, frames=frames, **read_as) as journal:
        journal.check_same(keep=keep, sharpness=sharpness)
        check_same_model(journal, judge)
        finished = journal.result()
        if finished:
            return finished
        reader = ClipReader(data, instruction, cameras, examples, seed, orientation)
        scores, _ = score_episodes(judge, reader, frames, journal)
        choices = _choose(scores, keep)
        _write_curation(journal.out, data, choices, sharpness)
        result, summary = _summarise(data, choices)
        result["seen"] = seen_among(judge, scores)
        summary += f".{describe_seen(result['seen'])}"
        if any(episode.seen for episode in scores):
            summary += " It was told how those end, so they are not counted against their labels."
        advice = f"Give sft curation={out}" if result["kept"] else "To keep the better half, add keep=0.5."
        say(f"{summary} {advice}")

        def write_report() -> None:
            verdicts = {choice.episode.name: "Kept. " if choice.keep else "Dropped. " for choice in choices}
            report = Report("Curation")
            add_clips(report, judge, reader, scores, videos, prefix=lambda episode: verdicts[episode.name])
            report.heading("Best first")
            report.paragraph(summary)
            add_episode_table(report, result["episodes"], more_keys=("quality", "keep"))
            report.write(journal.out)

        return journal.finish(result, write_report)


def gap_weights(progress: np.ndarray, sharpness: float) -> np.ndarray:
    """Return GVL's imitation weight for each gap between frames. A gap with an unknown end gets 1."""
    return np.exp(sharpness * np.nan_to_num(np.diff(progress)))


def _choose(scores: list[EpisodeScore], share: float | None) -> list[_Choice]:
    """Best first. An episode that lacks a VOC or a success score comes last, and is never kept."""
    choices = []
    for episode in scores:
        if episode.voc is None or episode.success is None:
            choices.append(_Choice(episode))
        else:
            passes = min(episode.voc, episode.success) >= _PASS_MARK
            choices.append(_Choice(episode, quality=(episode.voc + episode.success) / 2, keep=passes))
    choices.sort(key=lambda choice: math.inf if choice.quality is None else -choice.quality)
    if share is None:
        return choices

    by_task = defaultdict(list)
    for choice in choices:
        if choice.quality is not None:
            by_task[choice.episode.instruction].append(choice)
    for ranked in by_task.values():
        for rank, choice in enumerate(ranked):
            choice.keep = rank < share * len(ranked)
    return choices


def _summarise(data: Data, choices: list[_Choice]) -> tuple[dict[str, Any], str]:
    """The result, and its counts in words."""
    kept = sum(choice.keep for choice in choices)
    result: dict[str, Any] = {"data": data_in_words(data), "kept": kept}
    summary = f"Kept {kept} of {len(choices)} episodes"
    unseen = [choice for choice in choices if not choice.episode.seen]
    for outcome, name in ((True, "successes"), (False, "failures")):
        labelled = [choice.keep for choice in unseen if choice.episode.outcome is outcome]
        if labelled:
            result[f"labelled_{name}"] = {"kept": sum(labelled), "episodes": len(labelled)}
            summary += f"; {sum(labelled)} of the {len(labelled)} labelled as {name}"
    result["episodes"] = [{**asdict(each.episode), "quality": each.quality, "keep": each.keep} for each in choices]
    return result, summary


def _write_curation(out: Path, data: Data, choices: list[_Choice], sharpness: float) -> None:
    from vla_rl.data import CURATION_FORMAT  # slow, and the audit needs no reader

    stored = [_curation_entry(choice, sharpness) for choice in choices]
    write_json(
        out / "curation.json", {"format": CURATION_FORMAT, "data": data_in_words(data), "episodes": stored}, indent=None
    )


def _curation_entry(choice: _Choice, sharpness: float) -> dict[str, Any]:
    episode = choice.episode
    weights = _step_weights(episode, sharpness) if choice.keep else None
    return {"name": episode.name, "length": episode.length, "keep": choice.keep, "weights": weights}


def _step_weights(episode: EpisodeScore, sharpness: float) -> list[float]:
    """Each step takes the weight of the gap between scored frames that it falls in, and the last that of the last."""
    gaps = gap_weights(np.array(episode.progress, float), sharpness).clip(max=_MAX_WEIGHT)
    steps = gaps.repeat(np.diff(episode.frames))
    return np.append(steps, gaps[-1]).round(3).tolist()
