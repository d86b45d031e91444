"""Read one episode from end to end, and note what it holds and what looks wrong in it."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vla_rl._support.errors import Unusable
from vla_rl.data import Recording, read_instructions
from vla_rl.data_sets._episodes import read_numbers

_LOOK_SIZE = 48  # frames are compared at this size, which averages a sensor's noise away
_CODEC_NOISE = 10  # of 255: the most by which the frames of a still picture differ
_DARK = 20  # of 255: the brightest pixel of a black frame
_FROZEN_SECONDS = 1
_MIN_FROZEN_FRAMES = 5
_USUAL_FPS = 10  # for data that state none
_MOVED_SHARE = 0.2  # of the state's range in the episode: a camera should have seen that
_GAP_STEPS = 1.75  # a step so many times the median has lost a frame
_RATE_TOLERANCE = 0.1
_TIME_COLUMNS = ("time", "timestamp")  # `deploy` keeps the clock's time beside LeRobot's nominal one


@dataclass
class Survey:
    """What one episode holds. It is plain data, so that a stopped run can keep it."""

    name: str
    unusable: str | None = None  # the cause, if it is damaged. The other fields then say nothing
    length: int = 0
    instructions: list[str] = field(default_factory=list)  # in order of appearance
    success: bool | None = None
    fps: float | None = None
    cameras: dict[str, str] = field(default_factory=dict)  # each one's size, as in 640x480
    ranges: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # of "action" and "state"
    digest: str = ""  # of its frames and numbers
    problems: list[dict[str, Any]] = field(default_factory=list)  # each a `kind` and a `text`

    def note(self, kind: str, text: str) -> None:
        """Add something that looks wrong."""
        self.problems.append({"kind": kind, "text": text})


@dataclass
class _Footage:
    """What one camera showed."""

    digest: str
    blank: list[int]  # the frames that are black, or of one colour
    is_black: bool  # whether all of those are black
    stills: list[range]  # stretches of two frames or more in which nothing changes


def survey(episode: Recording) -> Survey:
    """Return what the episode holds, or why it cannot be read."""
    try:
        return _survey(episode)
    except Unusable as error:
        return Survey(episode.name, unusable=str(error))


def _survey(episode: Recording) -> Survey:
    found = Survey(episode.name, length=episode.length, success=episode.success, fps=episode.fps)
    found.instructions = list(dict.fromkeys(read_instructions(episode)))
    numbers = read_numbers(episode)
    found.ranges = {name: _ranges(values) for name, values in numbers.items()}
    if not numbers and not episode.cameras and not episode.columns:
        raise Unusable(f"{episode.name} has neither frames nor numbers.")

    digest = hashlib.sha256(b"".join(values.tobytes() for values in numbers.values()))
    cameras_by_digest: dict[str, str] = {}
    for camera in episode.cameras:
        height, width = episode.frames(camera, [0]).shape[1:3]
        found.cameras[camera] = f"{width}x{height}"
        footage = _watch(episode, camera)
        digest.update(footage.digest.encode())
        _check_footage(found, camera, footage, numbers.get("state"))
        twin = cameras_by_digest.setdefault(footage.digest, camera)
        if twin != camera:
            found.note("same_cameras", f"{camera} shows the same frames as {twin}.")
    found.digest = digest.hexdigest() if numbers or episode.cameras else ""

    if found.length == 1:
        found.note("one_frame", "It has only one frame.")
    if not episode.instruction:
        found.note("no_instruction", "It has no instruction.")
    for name, values in numbers.items():
        if found.length > 1 and not np.ptp(values, axis=0).any():
            found.note(f"constant_{name}", f"Its {name} never changes.")
    _check_times(found, episode)
    return found


def _ranges(values: np.ndarray) -> dict[str, list[float]]:
    values = values.astype(np.float64)
    statistics = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    return {name: numbers.tolist() for name, numbers in statistics.items()}


def _watch(episode: Recording, camera: str) -> _Footage:
    """Every frame is decoded, and only one is kept: the first of the present still stretch."""
    digest = hashlib.sha256()
    blank = []
    is_black = True
    changes = []
    still_frame = None
    for index, frame in enumerate(episode.stream(camera, _LOOK_SIZE)):
        digest.update(frame.tobytes())
        is_dark = bool(frame.max() <= _DARK)
        if is_dark or np.ptp(frame.reshape(-1, 3), axis=0).max() <= _CODEC_NOISE:
            blank.append(index)
            is_black = is_black and is_dark
        if still_frame is None or np.abs(frame - still_frame).max() > _CODEC_NOISE:
            still_frame = frame.astype(np.int16)
            changes.append(index)
    stretches = map(range, changes, [*changes[1:], episode.length])
    return _Footage(digest.hexdigest(), blank, is_black, [stretch for stretch in stretches if len(stretch) > 1])


def _check_footage(found: Survey, camera: str, footage: _Footage, state: np.ndarray | None) -> None:
    if footage.blank:
        look = "black" if footage.is_black else "of one colour"
        count = f"{len(footage.blank)} of {found.length} frames"
        found.note("blank_camera", f"{camera} is {look} in {count}, first at frame {footage.blank[0]}.")
    blank = set(footage.blank)
    shortest = max(_FROZEN_SECONDS * (found.fps or _USUAL_FPS), _MIN_FROZEN_FRAMES)
    for stretch in footage.stills:
        if stretch.start in blank:
            continue
        if len(stretch) == found.length:
            found.note("frozen_camera", f"{camera} is frozen: nothing moves in it.")
        elif len(stretch) >= shortest and state is not None and _moves(state, stretch):  # an arm may also just wait
            span = f"from frame {stretch.start} to {stretch.stop - 1}"
            found.note("frozen_camera", f"{camera} is frozen {span}, while the state changes.")


def _moves(state: np.ndarray, frames: range) -> bool:
    state = state.astype(np.float64)
    during = np.linalg.norm(np.ptp(state[frames.start : frames.stop], axis=0))
    return bool(during > _MOVED_SHARE * np.linalg.norm(np.ptp(state, axis=0)))


def _check_times(found: Survey, episode: Recording) -> None:
    """Look for lost frames in the times and the frame numbers, where the format stores them."""
    times = next((values for values in (_counter(episode, name) for name in _TIME_COLUMNS) if values is not None), None)
    frame_numbers = _counter(episode, "frame_index")
    gaps = np.zeros(found.length - 1, bool)
    if frame_numbers is not None:
        gaps |= np.diff(frame_numbers) > 1
    if times is not None and found.length > 1:
        steps = np.diff(times)
        backward = np.flatnonzero(~(steps > 0))  # NaN too
        if len(backward):
            found.note("time_order", f"Its time stands still or goes back, first after frame {backward[0]}.")
        else:
            step = np.median(steps)
            gaps |= steps > _GAP_STEPS * step
            if found.fps and abs(step * found.fps - 1) > _RATE_TOLERANCE:
                found.note("rate", f"Its times give {1 / step:.3g} frames a second, and it states {found.fps:g}.")
    if gaps.any():
        found.note("gap", f"Frames are missing after frame {gaps.argmax()} (gaps in all: {gaps.sum()}).")


def _counter(episode: Recording, name: str) -> np.ndarray | None:
    """Return a column that has one number for each frame, as float64 [T]."""
    values = episode.column(name)
    if values is None or values.dtype.kind not in "iuf" or values.size != episode.length:
        return None
    return values.ravel().astype(np.float64)
