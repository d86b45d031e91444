"""What the pairwise model is taught about each frame, from nothing but the episode and its outcome."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from vla_rl._support.errors import Unusable
from vla_rl.types import Clip

if TYPE_CHECKING:
    from vla_rl.data import Recording

_SAME_MOMENT = 0.001  # a frame that differs from another in a smaller share of its pixels shows the same moment
_VISIBLE_CHANGE = 16  # of 255: a smaller change in a pixel is noise, or a codec's doing
_MOVING_PIXELS = 0.01  # VLAC's share: a frame in which fewer pixels change shows no movement
_NOT_DONE_BELOW = 0.8
_DONE_ABOVE = 0.95
_RESTING_SPEED = 0.2  # as a share of the median speed
_GRIPPER_CHANGE = 0.25  # as a share of the gripper's range
_MIN_KEYFRAME_GAP = 0.04  # as a share of the episode: keyframes nearer than this are one event


def progress_labels(recording: Recording, clip: Clip, frames: np.ndarray, kind: str) -> np.ndarray:
    """Return labels [T] from 0 to 1 for `clip`, which holds these `frames` of the recording.

    `kind` is "time", "keyframes" or "truth". A failure has no keyframes, so it is then labelled by time.
    """
    if kind == "truth":
        if clip.truth is None:
            raise Unusable(f"{recording.name} holds no true progress. Leave out labels=truth.")
        return (clip.truth - clip.truth[0]) / max(1 - clip.truth[0], 1e-6)
    by_time = time_labels(list(clip.views.values()), frames)
    if kind == "time" or recording.success is False:
        return by_time
    keyframes = list(recording.keyframes)
    if not keyframes:
        gripper = recording.column("gripper")
        if gripper is not None:
            keyframes = find_keyframes(gripper, recording.column("state"))
    keyframe_times = np.interp(keyframes, frames, by_time)
    return keyframe_labels(keyframe_times.tolist(), by_time)


def changed_share(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the share of pixels that visibly differ between uint8 frames [..., h, w, 3]."""
    difference = np.abs(first.astype(np.int16) - second).max(-1)
    return (difference > _VISIBLE_CHANGE).mean((-1, -2))


def shows_another_moment(clip: Clip) -> np.ndarray:
    """Return bool [T]: whether each frame visibly differs from the first, in any camera."""
    return np.max([changed_share(frames, frames[0]) for frames in clip.views.values()], 0) >= _SAME_MOMENT


def is_frozen(clip: Clip) -> bool:
    """Return whether every frame shows the same moment."""
    return not shows_another_moment(clip).any()


def time_labels(views: Sequence[np.ndarray], times: np.ndarray) -> np.ndarray:
    """Return labels that rise from 0 to 1 with `times`, but stand still while no camera sees anything move."""
    steps = np.zeros(len(times))
    last_moved = 0
    for frame in range(1, len(times)):
        change = max(changed_share(frames[frame], frames[last_moved]) for frames in views)
        if change >= _MOVING_PIXELS:
            steps[frame] = times[frame] - times[frame - 1]
            last_moved = frame
    if np.count_nonzero(steps) < len(times) / 4:  # the camera is too far away to tell, so all time counts
        steps = np.diff(times, prepend=times[0])
    return steps.cumsum() / steps.sum()


def find_keyframes(gripper: np.ndarray, state: np.ndarray | None) -> list[int]:
    """Return VLA-RL's milestones: the frames where the gripper's opening changes markedly, or the arm comes to rest."""
    events = _gripper_changes(gripper)
    if state is not None:
        events += _rests(state)
    gap = _MIN_KEYFRAME_GAP * len(gripper)
    keyframes = []
    previous = 0
    for frame in sorted(events):
        if previous + gap < frame < len(gripper) - 1 - gap:
            keyframes.append(frame)
            previous = frame
    return keyframes


def keyframe_labels(keyframes: Sequence[float], times: np.ndarray) -> np.ndarray:
    """Return labels in which each part between keyframes is an equal share of the task, however long it takes."""
    inner = sorted({keyframe for keyframe in keyframes if times[0] < keyframe < times[-1]})
    edges = [times[0], *inner, times[-1]]
    return np.interp(times, edges, np.linspace(0, 1, len(edges)))


def done_labels(progress: np.ndarray) -> np.ndarray:
    """Return 1 where the task is done, 0 where it is not, and NaN where it may be either."""
    labels = np.full(progress.shape, np.nan)
    labels[progress < _NOT_DONE_BELOW] = 0.0
    labels[progress > _DONE_ABOVE] = 1.0
    return labels


def _gripper_changes(gripper: np.ndarray) -> list[int]:
    threshold = _GRIPPER_CHANGE * np.ptp(gripper)
    changes = []
    settled = gripper[0]
    for frame, opening in enumerate(gripper):
        if abs(opening - settled) > threshold:
            changes.append(frame)
            settled = opening
    return changes


def _rests(state: np.ndarray) -> list[int]:
    speed = np.linalg.norm(np.diff(state, axis=0), axis=1)
    resting = speed < _RESTING_SPEED * np.median(speed)
    just_stopped = resting[1:] & ~resting[:-1]
    return (np.flatnonzero(just_stopped) + 1).tolist()
