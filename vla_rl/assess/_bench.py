"""`progress bench`: models side by side, on the same frames, under OpenGVL's protocol."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.journal import Journal, long_run
from vla_rl._output.report import Report
from vla_rl._settings.assess import ProgressBenchSettings
from vla_rl._settings.data import Data, data_in_words
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl._support.files import DiskFull
from vla_rl.assess._answers import Answers, check_same_data
from vla_rl.assess._format import describe_estimate, json_number, table_cell
from vla_rl.assess._metrics import (
    auroc_of_pairs,
    bootstrap,
    correlation,
    kendall_tau,
    mean_or_none,
    negative_rate,
    voc,
    voc_f1,
)
from vla_rl.assess._seen import Sighting, count_seen, describe_seen
from vla_rl.progress import ClipReader, Judge, even_frames, resampled_frames
from vla_rl.protocols import ProgressModel

ModelResult = dict[str, Any]  # one model's part of the result

_IMAGE_SIZE = 244  # OpenGVL's, for a model that has no size of its own
_VIDEOS = 12
_METRICS = {
    "voc": "VOC",
    "vroc": "VROC",
    "voc_f1": "VOC-F1",
    "negative_rate": "NR",
    "auroc": "Success AUROC",
    "accuracy": "Success accuracy",
    "truth_correlation": "Correlation with the truth",
    "kendall_tau": "Kendall's tau",
}


@dataclass(frozen=True)
class _Protocol:
    """What every model is shown."""

    reader: ClipReader
    episodes: int
    frames: int  # besides the first
    sampling: str
    has_both_outcomes: bool  # so that success detection can be measured


@dataclass
class _Entry:
    """One model's scores on one episode."""

    name: str
    outcome: bool | None  # the data's own label
    frames: list[int] = field(default_factory=list)  # empty if the episode could not be read
    progress: list[float | None] = field(default_factory=list)
    voc: float | None = None
    vroc: float | None = None
    negative_rate: float | None = None
    success: float | None = None  # the model's success score
    problem: str | None = None
    seen: bool | None = None  # the model was fitted on it; None if the model does not say
    instruction: str = ""
    truth: list[float] | None = None  # for each of `frames`
    final_progress: float | None = None  # the model's, at the episode's end
    quality: float | None = None  # the true progress there, or else the outcome


@checked(ProgressBenchSettings)
def bench(
    models: Mapping[str, ProgressModel],
    data: Data,
    out: PathLike,
    *,
    episodes: int = ProgressBenchSettings.episodes,
    frames: int = ProgressBenchSettings.frames,
    sampling: str = ProgressBenchSettings.sampling,
    price: Sequence[float] | None = ProgressBenchSettings.price,
    instruction: str | None = ProgressBenchSettings.instruction,
    cameras: Sequence[str] | None = ProgressBenchSettings.cameras,
    orientation: str | None = ProgressBenchSettings.orientation,
    examples: PathLike | None = ProgressBenchSettings.examples,
    seed: int = ProgressBenchSettings.seed,
    resume: bool = ProgressBenchSettings.resume,
) -> dict[str, Any]:
    """Score the first `episodes` with each model, and return the result.

    `price` is for a million prompt and completion tokens. A model that cannot be run is listed as `failed`.
    With `resume`, a run in `out` goes on.
    """
    read_as = {"instruction": instruction, "cameras": cameras, "orientation": orientation, "seed": seed}
    with long_run(Path(out), "progress bench", resume, models=list(models), price=price, **read_as) as journal:
        journal.check_same(episodes=episodes, frames=frames, sampling=sampling)
        finished = journal.result()
        if finished:
            return finished
        reader = ClipReader(data, instruction, cameras, examples, seed, orientation, main_only=not cameras)
        check_same_data(journal, reader)
        episodes = min(episodes, len(reader.recordings))
        outcomes = {recording.success for recording in reader.recordings[:episodes]}
        protocol = _Protocol(reader, episodes, frames, sampling, has_both_outcomes=outcomes >= {True, False})
        results, failed = _run_models(models, protocol, price, journal)

        verdict = _judge_on_unseen(results)
        verdict += "".join(describe_seen(result["seen"], name) for name, result in results.items())
        if failed:
            verdict += f" Could not be run: {', '.join(failed)}."
        for name, result in results.items():
            measured = [key for key in _METRICS if result[key]["episodes"]]
            figures = [f"{_METRICS[key]} {_with_count(result, key)}" for key in measured]
            say(f"{name}: {', '.join(figures) or 'nothing was scored'}")
        say(verdict)
        shown = {
            "episodes": episodes,
            "frames": frames,
            "sampling": sampling,
            "seed": seed,
            "cameras": cameras or "main",
        }
        return journal.finish(
            {"data": data_in_words(data), "protocol": shown, "verdict": verdict, "models": results, "failed": failed},
            lambda: _report(results, verdict, reader).write(journal.out),
        )


def sample_frames(length: int, count: int, sampling: str, seed: int) -> np.ndarray:
    """Return the first frame's number, as the anchor, and `count` of the others, in order."""
    if sampling == "even" or length <= count + 1:
        return even_frames(length, count + 1)
    others = np.random.default_rng(seed).choice(np.arange(1, length), count, replace=False)
    return np.append(0, np.sort(others))


def _run_models(
    models: Mapping[str, ProgressModel], protocol: _Protocol, price: Sequence[float] | None, journal: Journal
) -> tuple[dict[str, ModelResult], dict[str, str]]:
    """The result of each model that ran, and the reason for each that did not."""

    def run(name: str, key: str) -> ModelResult:
        judge = Judge(models[name])  # `models` may build each on demand, so that one VLM at a time is in memory
        return _run_model(name, judge, Answers(judge, journal, key), protocol, price)

    results: dict[str, ModelResult] = {}
    failed: dict[str, str] = {}
    for number, name in enumerate(models):
        key = f"model{number}"
        try:
            results[name] = journal.remember(key, partial(run, name, key))
        except UserError as error:  # the other models' results, perhaps paid for, are not thrown away
            if isinstance(error, DiskFull) or len(failed) + 1 == len(models):
                raise
            failed[name] = str(error)
            say(f"Warning: {name} is left out. {error}")
    entries = [entry for result in results.values() for entry in result["episodes"]]
    if not any(entry["progress"] for entry in entries):
        journal.abandon()
        raise UserError(f"No episode can be scored. {entries[0]['problem']}")
    return results, failed


def _run_model(
    name: str, judge: Judge, answers: Answers, protocol: _Protocol, price: Sequence[float] | None
) -> ModelResult:
    episodes = []
    with progress(name, protocol.episodes) as advance:
        for _, entry in answers.map(
            lambda index: asdict(_score_episode(judge, protocol, index)), range(protocol.episodes)
        ):
            episodes.append(entry)
            advance()
    problems = [entry for entry in episodes if entry["problem"]]
    if problems:
        first = f"{problems[0]['name']}: {problems[0]['problem']}"
        say(f"Warning: {name} has a problem with {len(problems)} of {len(episodes)} episodes, such as {first}")
    cost = _cost(+answers.usage, answers.seconds, price)
    sightings = [
        Sighting(instruction, entry["seen"], judge.has_seen_task(instruction))
        for instruction, entry in zip(
            map(protocol.reader.instruction, protocol.reader.recordings), episodes, strict=False
        )
        if entry["frames"]
    ]
    return {**cost, "seen": count_seen(sightings), "episodes": episodes}


def _score_episode(judge: Judge, protocol: _Protocol, index: int) -> _Entry:
    reader = protocol.reader
    recording = reader.recordings[index]
    instruction = reader.instruction(recording)
    entry = _Entry(recording.name, recording.success, instruction=instruction)
    try:
        reader.check(recording)
        frames = sample_frames(recording.length, protocol.frames, protocol.sampling, reader.seed + index)
        clip = reader.read_with_examples(index, frames, judge, _IMAGE_SIZE)
        entry.frames = frames.tolist()
        entry.seen = judge.has_seen(recording)
        curve = judge.progress(clip, instruction)
    except Unusable as error:
        entry.problem = str(error)
        return entry
    entry.progress = [json_number(value) for value in curve]
    entry.problem = judge.doubt(recording, frames, clip, instruction)
    entry.truth = None if clip.truth is None else clip.truth.tolist()
    entry.voc = voc(curve[1:])  # the anchor's 0 is given, not predicted, so it earns no credit
    entry.negative_rate = negative_rate(curve)

    if protocol.has_both_outcomes:
        # Success is judged on a clip that reaches the end, and is as long as every other.
        to_the_end = resampled_frames(recording.length, protocol.frames + 1)
        whole = clip
        with suppress(Unusable):
            if not np.array_equal(to_the_end, frames):
                whole = reader.read_with_examples(index, to_the_end, judge, _IMAGE_SIZE)
                curve = judge.progress(whole, instruction)
            entry.success = json_number(judge.success(whole, instruction, curve))
            entry.final_progress = json_number(curve[-1])
            entry.quality = recording.success if whole.truth is None else float(whole.truth[-1])
    if recording.success is not False:  # last, since a model may keep its work on the latest clip
        with suppress(Unusable):
            entry.vroc = voc(judge.backward_progress(clip, instruction)[:-1])
    return entry


def _judge_on_unseen(results: dict[str, ModelResult]) -> str:
    """Add each model's metrics, and return the verdict. An episode that one model was fitted on counts for none."""
    by_episode = list(zip(*(result["episodes"] for result in results.values()), strict=True))
    seen = {index for index, entries in enumerate(by_episode) if any(entry["seen"] for entry in entries)}
    read = {index for index, entries in enumerate(by_episode) if any(entry["frames"] for entry in entries)}
    left_out = seen if read - seen else set()
    for result in results.values():
        counted = [_Entry(**entry) for index, entry in enumerate(result["episodes"]) if index not in left_out]
        result.update(_summary(counted))
    if left_out:
        return f"{_verdict(results)} Episodes that a model was fitted on are left out of every score."
    if seen:
        return "No verdict: these are a model's own training episodes, and they flatter it. Give other episodes."
    return _verdict(results)


def _summary(entries: list[_Entry]) -> ModelResult:
    read = [entry for entry in entries if entry.frames]
    # Order is judged only where progress should rise: not on episodes that are known to fail.
    rising = [entry for entry in read if entry.outcome is not False]
    vocs = [entry.voc for entry in rising if entry.voc is not None]
    both_ways = [(entry.voc, entry.vroc) for entry in rising if entry.voc is not None and entry.vroc is not None]
    judged = [(each.success, each.outcome) for each in read if each.success is not None and each.outcome is not None]
    return {
        "voc": bootstrap(vocs),
        "vroc": bootstrap([entry.vroc for entry in rising if entry.vroc is not None]),
        "negative_rate": bootstrap([entry.negative_rate for entry in rising if entry.negative_rate is not None]),
        "voc_f1": bootstrap(both_ways, _f1_of_means),
        "auroc": bootstrap(judged, auroc_of_pairs),
        "accuracy": bootstrap([(score > 0.5) == outcome for score, outcome in judged]),
        "truth_correlation": bootstrap([each for each in read if each.truth and each.progress], _truth_correlation),
        "kendall_tau": bootstrap(_taus_by_task(read)),
        "opengvl_voc": mean_or_none([entry.voc or 0.0 for entry in read]),  # OpenGVL counts undefined as 0
        "undefined_voc": len(rising) - len(vocs),
        "unreadable": len(entries) - len(read),
    }


def _truth_correlation(entries: list[_Entry]) -> float:
    """Over all frames of all episodes. A flat curve follows nothing, so it scores 0."""
    curves = np.concatenate([np.array(entry.progress, float) for entry in entries])
    return correlation(curves, np.concatenate([np.asarray(entry.truth) for entry in entries])) or 0.0


def _taus_by_task(entries: list[_Entry]) -> list[float]:
    by_task = defaultdict(list)
    for entry in entries:
        if entry.final_progress is not None and entry.quality is not None:
            by_task[entry.instruction].append((entry.final_progress, float(entry.quality)))
    return [tau for tau in map(kendall_tau, by_task.values()) if tau is not None]


def _f1_of_means(pairs: list[tuple[float, float]]) -> float | None:
    mean_voc, mean_vroc = np.mean(pairs, 0).tolist()
    return voc_f1(mean_voc, mean_vroc)


def _cost(usage: Counter[str], seconds: float, price: Sequence[float] | None) -> ModelResult:
    money = None
    if price is not None:
        prompt_price, completion_price = price
        money = (usage["prompt_tokens"] * prompt_price + usage["completion_tokens"] * completion_price) / 1e6
    return {
        "parse_failure_rate": usage["unparsed"] / usage["queries"] if usage["queries"] else None,
        "cost": {"seconds": seconds, "money": money, **usage},
    }


def _verdict(results: dict[str, ModelResult]) -> str:
    scores = {name: result["voc_f1"] for name, result in results.items() if result["voc_f1"]["value"]}
    if not scores:
        return "No model orders the frames both forwards and backwards."
    best, *others = sorted(scores, key=lambda name: -scores[name]["value"])
    # A score from a single episode has no interval, and could be anything.
    lowest_of_best, _ = scores[best]["interval"] or (-1, 1)
    overlapping = []
    for name in others:
        _, highest = scores[name]["interval"] or (-1, 1)
        if highest >= lowest_of_best:
            overlapping.append(name)
    tie = f", though its interval overlaps that of {', '.join(overlapping)}" if overlapping else ""
    return f"The best VOC-F1 is that of {best}{tie}. Order is not enough for a reward: run `vla-rl progress audit`."


def _report(results: dict[str, ModelResult], verdict: str, reader: ClipReader) -> Report:
    report = Report("Progress models side by side")
    report.paragraph(f"{verdict} Intervals are 95%, by bootstrap over episodes.")
    header = ["Model", *_METRICS.values(), "No VOC", "Unparsed", "Seconds", "Tokens", "Money"]
    report.table(header, [_table_row(name, result) for name, result in results.items()])

    report.heading("The first episodes")
    by_episode = list(zip(*(result["episodes"] for result in results.values()), strict=True))
    for recording, entries in zip(reader.recordings, by_episode[:_VIDEOS], strict=False):
        scored = {name: entry for name, entry in zip(results, entries, strict=True) if entry["progress"]}
        if scored:
            frames = next(iter(scored.values()))["frames"]
            pixels = reader.read_cameras(recording, recording.cameras[:1], frames, _IMAGE_SIZE).frames
            curves = {name: np.full(len(frames), np.nan) for name in results}  # every model, so each keeps its colour
            curves.update({name: np.array(entry["progress"], float) for name, entry in scored.items()})
            report.clip(pixels, curves, f"{recording.name}: {reader.instruction(recording)}")

    problems = []
    for name, result in results.items():
        problems += [[name, entry["name"], entry["problem"]] for entry in result["episodes"] if entry["problem"]]
    if problems:
        report.heading("Problems")
        report.table(["Model", "Episode", "Cause"], problems)
    return report


def _with_count(result: ModelResult, key: str) -> str:
    """An episode without a value is left out, so a score may rest on few."""
    estimate = result[key]
    if not estimate["episodes"]:
        return describe_estimate(estimate)
    if key == "kendall_tau":
        return f"{describe_estimate(estimate)} on {estimate['episodes']} tasks"
    return f"{describe_estimate(estimate)} on {estimate['episodes']} of {len(result['episodes'])}"


def _table_row(name: str, result: ModelResult) -> list[str]:
    cost = result["cost"]
    tokens = cost.get("prompt_tokens", 0) + cost.get("completion_tokens", 0)
    estimates = [_with_count(result, key) for key in _METRICS]
    counts = [result["undefined_voc"], result["parse_failure_rate"], round(cost["seconds"]), tokens, cost["money"]]
    return [name, *estimates, *(table_cell(count) for count in counts)]
