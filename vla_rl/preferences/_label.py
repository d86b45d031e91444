"""`preferences label`: cut episodes into clips, and have pairs of them compared."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.journal import long_run
from vla_rl._output.report import Report
from vla_rl._settings.data import Data
from vla_rl._settings.fields import PathLike
from vla_rl._settings.preferences import LabelSettings
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.preferences._labellers import Labeller
from vla_rl.preferences._page import ask_a_person
from vla_rl.preferences._store import CLIPS, Clips, Label, Store
from vla_rl.progress import ClipReader

_LENGTH = 8  # frames in a clip
_IMAGE_SIZE = 128
_MAX_EPISODES = 100  # drawn from the data
_CLIPS_AN_EPISODE = 5
_SHOWN = 8


def label(data: Data, out: PathLike, **keys: Any) -> dict[str, Any]:
    """Write a store of compared clips to `out`, and return the result. `keys` are those of the command."""
    settings = LabelSettings(data=data, **keys)
    asked = {name: getattr(settings, name) for name in ("labeller", "labels", "stride", "same_time", "seed", "wrong")}
    with long_run(Path(out), "preferences label", settings.resume, **asked) as journal:
        finished = journal.result()
        if finished:
            return finished
        if not (journal.out / CLIPS).exists():
            clips = _cut(ClipReader(data, settings.instruction), settings)
            if settings.labeller == "truth" and np.isnan(clips.truth).any():
                raise UserError("labeller=truth needs episodes from the simulator. Use labeller=person or vlm.")
            journal.begin()
            Store.create(journal.out, clips)
        store = Store(journal.out)
        unparsed = 0
        if settings.labeller == "person":
            ask_a_person(store, settings.port)
        else:
            unparsed = _ask(store, settings)
        summary = f"{len(store.answered)} of {len(store.labels)} pairs have a label, in {journal.out}."
        say(summary + (f" {unparsed} answers did not parse." if unparsed else ""))
        result = {"pairs": len(store.labels), "labels": len(store.answered), "unparsed": unparsed}
        return journal.finish(result, lambda: _report(store, summary).write(journal.out))


def _ask(store: Store, settings: LabelSettings) -> int:
    labeller = Labeller(settings)
    clips = store.clips
    with progress("Comparing", len(clips.pairs), len(store.labels)) as advance:
        for number in range(len(store.labels), len(clips.pairs)):
            first, second = clips.pairs[number].tolist()
            rng = np.random.default_rng([settings.seed, number])
            verdict = labeller.compare(clips.segment(first), clips.segment(second), clips.instructions[first], rng)
            store.add(Label(first, second, verdict.preference, settings.labeller, verdict.confidence, verdict.comment))
            advance()
    return labeller.unparsed


def _cut(reader: ClipReader, settings: LabelSettings) -> Clips:
    rng = np.random.default_rng(settings.seed)
    chosen = rng.permutation(len(reader.recordings))[:_MAX_EPISODES]
    rows = []
    episodes = []
    with progress("Cutting clips", len(chosen)) as advance:
        for index in chosen:
            try:
                own = _clips_of(reader, index, settings.stride, rng)
            except Unusable as error:
                say(f"Warning: {error}")
                own = []
            rows += own
            episodes += [index] * len(own)
            advance()
    if len({row["actions"].shape for row in rows}) > 1:
        raise UserError("These episodes have actions of different sizes. Give those of one robot.")
    columns = {name: np.array([row[name] for row in rows]) for name in Clips._fields[:-1]}
    return Clips(**columns, pairs=_pairs(columns["instructions"], columns["starts"], episodes, settings, rng))


def _clips_of(reader: ClipReader, index: int, stride: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    recording = reader.recordings[index]
    reader.check(recording)
    span = stride * (_LENGTH - 1)
    last_start = recording.length - 1 - span
    if last_start < 0:
        raise Unusable(f"{recording.name} is shorter than a clip, which takes {span + 1} steps. Lower stride.")
    # Starts lie on a grid, so that other episodes have clips of the same time. The episode's end is always kept.
    grid = rng.permutation(np.arange(0, last_start, stride * _LENGTH // 2))
    starts = np.append(grid[: _CLIPS_AN_EPISODE - 1], last_start)
    moments = starts[:, None] + stride * np.arange(_LENGTH)
    clip = reader.read_cameras(recording, recording.cameras[:1], moments.ravel(), _IMAGE_SIZE)
    truth = np.full(moments.shape, np.nan) if clip.truth is None else clip.truth.reshape(moments.shape)
    actions = recording.column("action")
    state = recording.column("state")
    if actions is None:
        actions = np.empty((recording.length, 0))
    if state is None or clip.truth is None:  # only the simulator's state is known to begin with the hand's position
        state = np.zeros((recording.length, 3))
    return [
        {
            "frames": clip.frames[_LENGTH * number : _LENGTH * (number + 1)],
            "hand": state[moments[number], :3],
            "truth": truth[number],
            "actions": actions[moments[number, :-1, None] + np.arange(stride)].mean(1, np.float32),
            "instructions": reader.instruction(recording),
            "starts": start,
            "is_goal": bool(recording.success) and start == last_start,
        }
        for number, start in enumerate(starts)
    ]


def _pairs(
    instructions: np.ndarray, starts: np.ndarray, episodes: list[int], settings: LabelSettings, rng: np.random.Generator
) -> np.ndarray:
    """Distinct pairs, each of one task and two episodes."""
    by_timing = defaultdict(list)
    for second in range(len(episodes)):
        for first in range(second):
            if instructions[first] == instructions[second] and episodes[first] != episodes[second]:
                by_timing[bool(starts[first] == starts[second])].append((first, second))
    at_same_time = round(settings.same_time * settings.labels)
    pairs = []
    for timing, count in ((True, at_same_time), (False, settings.labels - at_same_time)):
        pairs += [by_timing[timing][index] for index in rng.permutation(len(by_timing[timing]))[:count]]
    if not pairs:
        raise UserError("No two usable episodes have the same task. Give more episodes, or lower stride.")
    return rng.permuted(rng.permutation(pairs), axis=1)


def _report(store: Store, summary: str) -> Report:
    report = Report("Compared clips")
    report.paragraph(summary)
    words = {1.0: "the upper is better", 0.0: "the lower is better", 0.5: "they are alike"}
    for each in store.answered[:_SHOWN]:
        strips = np.vstack([np.hstack(list(store.clips.frames[number])) for number in each[:2]])
        report.still(strips, f"{store.clips.instructions[each.first]}: {words.get(each.preference or 0.0, 'unsure')}")
    return report
