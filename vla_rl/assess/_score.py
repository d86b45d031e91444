"""`progress score`: a curve for every episode."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._settings.assess import ScoreSettings
from vla_rl._settings.data import Data, data_in_words
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.assess._answers import Answers, check_same_data, check_same_model
from vla_rl.assess._format import describe_estimate, json_number, table_cell
from vla_rl.assess._metrics import bootstrap, voc
from vla_rl.assess._seen import Sighting, count_seen, describe_seen
from vla_rl.progress import ClipReader, Judge, even_frames
from vla_rl.protocols import ProgressModel

_MAX_TABLE_ROWS = 1000
_MAX_WARNINGS = 10
_COLUMNS = {
    "name": "Episode",
    "instruction": "Instruction",
    "outcome": "Labelled a success",
    "voc": "VOC",
    "success": "Success score",
    "seen": "Fitted on",
}


@dataclass
class EpisodeScore:
    """One episode's entry in the result."""

    name: str
    instruction: str
    outcome: bool | None  # the data's own label
    length: int | None = None
    frames: list[int] = field(default_factory=list)  # those that were scored
    progress: list[float | None] = field(default_factory=list)  # for each of `frames`
    voc: float | None = None
    success: float | None = None  # the model's success score
    problem: str | None = None
    seen: bool | None = None  # the model was fitted on it; None if the model does not say


@checked(ScoreSettings)
def score(
    model: ProgressModel,
    data: Data,
    out: PathLike,
    *,
    instruction: str | None = ScoreSettings.instruction,
    cameras: Sequence[str] | None = ScoreSettings.cameras,
    orientation: str | None = ScoreSettings.orientation,
    examples: PathLike | None = ScoreSettings.examples,
    frames: int | None = ScoreSettings.frames,
    videos: int = ScoreSettings.videos,
    seed: int = ScoreSettings.seed,
    resume: bool = ScoreSettings.resume,
) -> dict[str, Any]:
    """Score `frames` evenly spaced frames of each episode, and return the result.

    An episode that cannot be scored is listed with its `problem`. With `resume`, a run in `out` goes on.
    """
    judge = Judge(model)
    read_as = {"instruction": instruction, "cameras": cameras, "orientation": orientation, "seed": seed}
    with long_run(Path(out), "progress score", resume, frames=frames, **read_as) as journal:
        check_same_model(journal, judge)
        finished = journal.result()
        if finished:
            return finished
        reader = ClipReader(data, instruction, cameras, examples, seed, orientation)
        scores, usage = score_episodes(judge, reader, frames, journal)

        mean_voc = bootstrap([episode.voc for episode in scores if episode.voc is not None])
        scored = [episode for episode in scores if episode.progress]
        summary = f"Scored {len(scored)} of {len(scores)} episodes. Mean VOC: {describe_estimate(mean_voc)}."
        seen = seen_among(judge, scores)
        summary += describe_seen(seen)
        say(summary)
        entries = [asdict(episode) for episode in scores]

        def write_report() -> None:
            report = Report("Progress")
            add_clips(report, judge, reader, scores, videos)
            report.heading("Episodes")
            report.paragraph(summary)
            add_episode_table(report, entries)
            report.write(journal.out)

        result = {"data": data_in_words(data), "voc": mean_voc, "seen": seen, "usage": usage, "episodes": entries}
        return journal.finish(result, write_report)


def score_episodes(
    judge: Judge, reader: ClipReader, frames: int | None, journal: Journal
) -> tuple[list[EpisodeScore], Counter[str]]:
    """Return the score of every recording, and the queries and tokens that they took. One must have a curve."""
    check_same_data(journal, reader)
    answers = Answers(judge, journal)

    def score_one(index: int) -> dict[str, Any]:
        return asdict(score_episode(judge, reader, frames or judge.max_frames, index))

    scores = []
    warnings = 0
    with progress("Scoring", len(reader.recordings)) as advance:
        for _, answer in answers.map(score_one, range(len(reader.recordings))):
            episode = EpisodeScore(**answer)
            scores.append(episode)
            if episode.problem and warnings < _MAX_WARNINGS:
                warnings += 1
                prefix = "" if episode.name in episode.problem else f"{episode.name}: "
                say(f"Warning: {prefix}{episode.problem}")
            advance()
    if not any(episode.progress for episode in scores):
        journal.abandon()
        raise UserError(f"No episode can be scored. {scores[0].problem}")
    return scores, answers.usage


def seen_among(judge: Judge, scores: list[EpisodeScore]) -> dict[str, Any] | None:
    """Return the result's `seen`, of the episodes that have a curve."""
    scored = [episode for episode in scores if episode.progress]
    return count_seen(Sighting(each.instruction, each.seen, judge.has_seen_task(each.instruction)) for each in scored)


def add_clips(
    report: Report,
    judge: Judge,
    reader: ClipReader,
    scores: list[EpisodeScore],
    videos: int,
    prefix: Callable[[EpisodeScore], str] = lambda episode: "",
) -> None:
    """Add the first `videos` episodes that have a curve to the report. Their frames are read again."""
    scored = [pair for pair in zip(reader.recordings, scores, strict=True) if pair[1].progress]
    for recording, episode in scored[:videos]:
        clip = reader.read(recording, np.array(episode.frames), judge)
        caption = f"{prefix(episode)}{episode.name}: {episode.instruction}. VOC {table_cell(episode.voc)}"
        report.clip(clip.frames, {"progress": np.array(episode.progress, float)}, caption)


def add_episode_table(report: Report, entries: Sequence[dict[str, Any]], more_keys: Sequence[str] = ()) -> None:
    """Add a row to the report for each of the result's entries."""
    columns = dict(_COLUMNS)
    for key in (*more_keys, "problem"):
        columns[key] = key.capitalize()
    rows = [[table_cell(entry[key]) for key in columns] for entry in entries[:_MAX_TABLE_ROWS]]
    report.table(list(columns.values()), rows)
    if len(entries) > _MAX_TABLE_ROWS:
        report.paragraph(f"result.json has the other {len(entries) - _MAX_TABLE_ROWS}.")


def score_episode(judge: Judge, reader: ClipReader, count: int, index: int) -> EpisodeScore:
    """Return the score of recording `index`, on `count` evenly spaced frames."""
    recording = reader.recordings[index]
    episode = EpisodeScore(recording.name, recording.instruction, recording.success)
    try:
        episode.length = recording.length
        reader.check(recording)
        episode.instruction = reader.instruction(recording)
        frames = even_frames(recording.length, count)
        clip = reader.read_with_examples(index, frames, judge)
        curve = judge.progress(clip, episode.instruction)
    except Unusable as error:
        episode.problem = str(error)
        return episode
    episode.frames = frames.tolist()
    episode.seen = judge.has_seen(recording)
    episode.progress = [json_number(value) for value in curve]
    episode.voc = voc(curve)
    episode.success = json_number(judge.success(clip, episode.instruction, curve))
    missing = int(np.isnan(curve).sum())
    doubt = judge.doubt(recording, frames, clip, episode.instruction)
    if missing:
        episode.problem = f"The model gave no usable value for {missing} of {len(curve)} frames."
    elif doubt:
        episode.problem = doubt if episode.voc is not None else f"{doubt} Its curve is flat."
    elif episode.voc is None:
        episode.problem = "The curve is flat, so its VOC is undefined."
    return episode
