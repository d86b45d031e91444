"""The episodes that `progress fit` only scores."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from vla_rl._support.console import progress
from vla_rl.assess._format import describe_estimate
from vla_rl.assess._metrics import auroc_of_pairs, bootstrap
from vla_rl.assess._score import score_episode
from vla_rl.progress import ClipReader, Judge

if TYPE_CHECKING:
    from vla_rl.data import Recording

_MAX_OF_AN_OUTCOME = 100  # more would narrow the intervals little, and are better fitted on


def hold_out(reader: ClipReader, recordings: list[Recording], share: float) -> list[Recording]:
    """Return that share of the successes and of the failures, drawn at random. Every task keeps a success."""
    order = np.random.default_rng([reader.seed, len(recordings)]).permutation(len(recordings))
    shuffled = [recordings[index] for index in order]
    failures = [recording for recording in shuffled if recording.success is False]
    successes = [recording for recording in shuffled if recording.success is not False]

    left = Counter(map(reader.instruction, successes))
    spare = []
    for recording in successes:
        left[reader.instruction(recording)] -= 1
        if left[reader.instruction(recording)]:
            spare.append(recording)

    def count(episodes: list[Recording]) -> int:
        return min(int(share * len(episodes)), _MAX_OF_AN_OUTCOME)

    return spare[: count(successes)] + failures[: count(failures)]


def score_held_out(judge: Judge, reader: ClipReader, recordings: list[Recording], frames: int) -> dict[str, Any]:
    """Return the result's `held_out`."""
    places = {recording.name: index for index, recording in enumerate(reader.recordings)}
    scores = []
    with progress("Scoring held-out episodes", len(recordings)) as advance:
        for recording in recordings:
            scores.append(score_episode(judge, reader, frames, places[recording.name]))
            advance()
    scored = [episode for episode in scores if episode.progress]
    judged = [(episode.success, episode.outcome is not False) for episode in scored if episode.success is not None]
    return {
        "episodes": [episode.name for episode in scored],
        "voc": bootstrap([episode.voc or 0.0 for episode in scored if episode.outcome is not False]),  # flat is wrong
        "auroc": bootstrap(judged, auroc_of_pairs),
    }


def describe_held_out(held_out: dict[str, Any]) -> str:
    """Return `score_held_out` in words."""
    if not held_out["episodes"]:
        return "No episode was held out, so there is no score. Judge the model on other episodes than these."
    voc = held_out["voc"]
    return (
        f"Held-out episodes: {len(held_out['episodes'])}. VOC {describe_estimate(voc)}, on {voc['episodes']}. "
        f"Success AUROC {describe_estimate(held_out['auroc'])}."
    )
