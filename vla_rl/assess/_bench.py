"""`progress bench`: models side by side, on the same frames, under OpenGVL's protocol."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError, check_choice, check_count, check_number
from vla_rl.assess._score import Entry, cell, plain
from vla_rl.progress._clips import Episodes, Source, check_frames
from vla_rl.progress._judge import Judge
from vla_rl.progress._metrics import auroc, bootstrap, mean, negative_rate, show, voc, voc_f1
from vla_rl.progress._sampling import evenly, spread
from vla_rl.protocols import ProgressModel

_IMAGE_SIZE = 244  # OpenGVL's, for a model that has no size of its own
_VIDEOS = 12
_COLUMNS = {"voc": "VOC", "vroc": "VROC", "voc_f1": "VOC-F1", "negative_rate": "NR", "auroc": "Success AUROC"}
_COLUMNS |= {"accuracy": "Success accuracy"}


def bench(
    models: Mapping[str, ProgressModel],
    data: Source,
    out: Source,
    *,
    episodes: int = 50,
    frames: int = 15,
    sampling: str = "random",
    price: Sequence[float] | None = None,
    instruction: str | None = None,
    cameras: Sequence[str] | None = None,
    examples: Source | None = None,
    seed: int = 42,
) -> dict[str, Any]:
    """Score the first `episodes` with each model. `price` is for a million prompt and completion tokens."""
    out = Path(out)
    check_unused(out, CONFIG)
    check_count("episodes", episodes)
    check_frames(frames)
    check_choice("sampling", sampling, ("random", "even"))
    if price is not None and (not isinstance(price, Sequence) or len(price) != 2):
        raise UserError("price is two numbers, for a million prompt and completion tokens: price=[1.25,10].")
    for amount in price or ():
        check_number("price", amount)
    source = Episodes(data, instruction, cameras, examples, seed, main_only=not cameras)
    count = min(episodes, len(source.recordings))
    detects = {True, False} <= {recording.success for recording in source.recordings[:count]}

    results: dict[str, dict[str, Any]] = {}
    failed: dict[str, str] = {}
    for name in models:
        try:  # `models` may build each on demand, so that one VLM at a time is in memory
            results[name] = _run(name, Judge(models[name]), (source, frames, sampling, detects), count, price)
        except UserError as error:  # the other models' results, perhaps paid for, are not thrown away
            failed[name] = str(error)
            if len(failed) == len(models):
                raise
            say(f"Warning: {name} is left out. {error}")

    verdict = _verdict(results) + f" Could not be run: {', '.join(failed)}." * bool(failed)
    for name, result in results.items():
        figures = [f"{title} {show(result[key])}" for key, title in _COLUMNS.items() if result[key]["episodes"]]
        say(f"{name}: {', '.join(figures) or 'nothing was scored'}")
    say(verdict)
    _report(results, verdict, source).write(out)
    protocol = {"episodes": count, "frames": frames, "sampling": sampling, "seed": seed, "cameras": cameras or "main"}
    return write_result(
        out,
        "progress bench",
        {"data": str(data), "protocol": protocol, "verdict": verdict, "models": results, "failed": failed},
    )


def sample_frames(length: int, count: int, sampling: str, seed: int) -> np.ndarray:
    """The first frame, as the anchor, and `count` of the others."""
    if sampling == "even" or length <= count + 1:
        return evenly(length, count + 1)
    return np.r_[0, np.sort(np.random.default_rng(seed).choice(np.arange(1, length), count, replace=False))]


def _run(name: str, judge: Judge, protocol: tuple, count: int, price: Sequence[float] | None) -> dict[str, Any]:
    before, started, entries = judge.usage, time.monotonic(), []
    with progress(name, count) as advance:
        for entry in judge.map(partial(_score, judge, *protocol), range(count)):
            entries.append(entry)
            advance()
    cost = _cost(judge.usage - before, time.monotonic() - started, price)
    return _summary(entries) | cost | {"episodes": entries}


def _score(judge: Judge, source: Episodes, frames: int, sampling: str, detects: bool, index: int) -> Entry:
    recording = source.recordings[index]
    entry: Entry = {"name": recording.name, "outcome": recording.success, "frames": [], "progress": []}
    entry |= dict.fromkeys(("voc", "vroc", "negative_rate", "success", "problem"))
    try:
        text = source.instruction(recording)
        chosen = sample_frames(recording.length, frames, sampling, source.seed + index)
        clip = source.clip(index, chosen, judge, _IMAGE_SIZE)
        entry["frames"] = chosen.tolist()
        curve = judge.progress(clip, text)
    except Unusable as error:
        return entry | {"problem": str(error)}
    # The anchor's 0 is given, not predicted, so it earns no credit.
    entry |= {"progress": list(map(plain, curve)), "voc": voc(curve[1:]), "negative_rate": negative_rate(curve)}
    with suppress(Unusable):
        if recording.success is not False:
            entry["vroc"] = voc(judge.backward(clip, text)[:-1])
    with suppress(Unusable):
        if detects:  # on a clip that reaches the end, and is as long as every other
            whole = spread(recording.length, frames + 1)
            if not np.array_equal(whole, chosen):
                clip = source.clip(index, whole, judge, _IMAGE_SIZE)
                curve = judge.progress(clip, text)
            entry["success"] = plain(judge.success(clip, text, curve))
    return entry


def _summary(entries: list[Entry]) -> dict[str, Any]:
    """Order is judged only where progress should rise: not on episodes that are known to fail."""
    rising = [entry for entry in entries if entry["outcome"] is not False and entry["frames"]]
    known = {
        key: [entry[key] for entry in rising if entry[key] is not None] for key in ("voc", "vroc", "negative_rate")
    }
    both = [(entry["voc"], entry["vroc"]) for entry in rising if None not in (entry["voc"], entry["vroc"])]
    judged = [
        (entry["success"], entry["outcome"]) for entry in entries if None not in (entry["success"], entry["outcome"])
    ]
    return {key: bootstrap(values) for key, values in known.items()} | {
        "voc_f1": bootstrap(both, lambda pairs: voc_f1(*np.mean(pairs, 0).tolist())),
        "auroc": bootstrap(judged, lambda pairs: auroc(*np.array(pairs).T)),
        "accuracy": bootstrap([(value > 0.5) == outcome for value, outcome in judged]),
        "opengvl_voc": mean([entry["voc"] or 0.0 for entry in entries if entry["frames"]]),  # it counts undefined as 0
        "undefined_voc": len(rising) - len(known["voc"]),
        "unreadable": sum(not entry["frames"] for entry in entries),
    }


def _cost(usage: Counter[str], seconds: float, price: Sequence[float] | None) -> dict[str, Any]:
    spent = None if price is None else (usage["prompt_tokens"] * price[0] + usage["completion_tokens"] * price[1]) / 1e6
    return {
        "parse_failure_rate": usage["unparsed"] / usage["queries"] if usage["queries"] else None,
        "cost": {"seconds": seconds, "money": spent, **usage},
    }


def _verdict(results: dict[str, dict[str, Any]]) -> str:
    ranked = sorted(
        (name for name, result in results.items() if result["voc_f1"]["value"]),
        key=lambda name: -results[name]["voc_f1"]["value"],
    )
    if not ranked:
        return "No model orders the frames both forwards and backwards."
    best = results[ranked[0]]["voc_f1"]
    low = best["interval"][0] if best["interval"] else -1
    close = [name for name in ranked[1:] if (results[name]["voc_f1"]["interval"] or [1, 1])[1] >= low]
    tie = f", though its interval overlaps that of {', '.join(close)}" if close else ""
    return (
        f"The best VOC-F1 is that of {ranked[0]}{tie}. Order is not enough for a reward: run `vla-rl progress audit`."
    )


def _report(results: dict[str, dict[str, Any]], verdict: str, source: Episodes) -> Report:
    report = Report("Progress models side by side")
    report.paragraph(f"{verdict} Intervals are 95%, by bootstrap over episodes.")
    rows = []
    for name, result in results.items():
        cost, figures = result["cost"], [show(result[key]) for key in _COLUMNS]
        tokens = cost.get("prompt_tokens", 0) + cost.get("completion_tokens", 0)
        rest = (result["undefined_voc"], result["parse_failure_rate"], round(cost["seconds"]), tokens, cost["money"])
        rows.append([name, *figures, *map(cell, rest)])
    report.table(["Model", *_COLUMNS.values(), "No VOC", "Unparsed", "Seconds", "Tokens", "Money"], rows)
    report.heading("The first episodes")
    by_episode = list(zip(*(result["episodes"] for result in results.values()), strict=True))
    for recording, entries in zip(source.recordings, by_episode[:_VIDEOS], strict=False):
        scored = {name: entry for name, entry in zip(results, entries, strict=True) if entry["progress"]}
        if scored:
            pixels = recording.frames(recording.cameras[0], next(iter(scored.values()))["frames"], _IMAGE_SIZE)
            curves = {name: np.array(entry["progress"], float) for name, entry in scored.items()}
            report.clip(pixels, curves, f"{recording.name}: {source.instruction(recording)}")
    rows = [
        [name, entry["name"], entry["problem"]]
        for name, result in results.items()
        for entry in result["episodes"]
        if entry["problem"]
    ]
    if rows:
        report.heading("Problems")
        report.table(["Model", "Episode", "Cause"], rows)
    return report
