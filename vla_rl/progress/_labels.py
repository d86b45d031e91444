"""What the pairwise critic is taught about each frame, from nothing but the episode and its outcome."""

from collections.abc import Sequence

import numpy as np

LABELS = ("time", "keyframes")
_VISIBLE = 16  # of 255: a smaller change in a pixel is noise, or a codec's doing
_STAGNANT = 0.01  # VLAC's share of pixels
_NOT_DONE, _DONE = 0.8, 0.95
_SLOW, _GRIPPER_CHANGE = 0.2, 0.25  # as shares of the median speed, and of the gripper's range
_MIN_PART = 0.04  # of an episode: keyframes nearer than this are one event


def changed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The share of pixels that visibly differ between uint8 frames [..., h, w, 3]."""
    return (np.abs(first.astype(np.int16) - second).max(-1) > _VISIBLE).mean((-1, -2))


def time_labels(views: Sequence[np.ndarray], times: np.ndarray) -> np.ndarray:
    """From 0 to 1 in step with `times`, but standing still while no camera sees anything move."""
    steps, still_since = np.zeros(len(times)), 0
    for frame in range(1, len(times)):
        if max(changed(frames[frame], frames[still_since]) for frames in views) >= _STAGNANT:
            steps[frame], still_since = times[frame] - times[frame - 1], frame
    steps = steps if np.count_nonzero(steps) >= len(times) / 4 else np.diff(times, prepend=times[0])  # a far camera
    return steps.cumsum() / steps.sum()


def find_keyframes(gripper: np.ndarray, state: np.ndarray | None) -> list[int]:
    """VLA-RL's milestones: where the gripper's opening changes markedly, and where the arm comes to rest."""
    events, settled = [], gripper[0]
    for frame, opening in enumerate(gripper):
        if abs(opening - settled) > _GRIPPER_CHANGE * np.ptp(gripper):
            events.append(frame)
            settled = opening
    if state is not None:
        speed = np.linalg.norm(np.diff(state, axis=0), axis=1)
        slow = speed < _SLOW * np.median(speed)
        events += (np.flatnonzero(slow[1:] & ~slow[:-1]) + 1).tolist()
    keyframes, gap = [0], _MIN_PART * len(gripper)
    for frame in sorted(events):
        if keyframes[-1] + gap < frame < len(gripper) - 1 - gap:
            keyframes.append(frame)
    return keyframes[1:]


def keyframe_labels(keyframes: Sequence[float], times: np.ndarray) -> np.ndarray:
    """Each part between keyframes is an equal share of the task, however long it takes."""
    edges = [times[0], *sorted({frame for frame in keyframes if times[0] < frame < times[-1]}), times[-1]]
    return np.interp(times, edges, np.linspace(0, 1, len(edges)))


def done_labels(progress: np.ndarray) -> np.ndarray:
    """NaN where the task may or may not be done."""
    return np.where(progress < _NOT_DONE, 0.0, np.where(progress > _DONE, 1.0, np.nan))
