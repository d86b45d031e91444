"""The reasons for which `model=libero` warns of its own answer."""

import numpy as np
import torch

from vla_rl.progress._libero import grounding
from vla_rl.progress._libero.detector import Detector
from vla_rl.progress._libero.instructions import Goal

# Hesitation is the variance of how many classes a frame shows. It is usually under 0.4, and about 2 upside down.
_USUAL_HESITATION = 0.3
_MOST_HESITATION = 1.0
_MIRROR_SHARE = 0.6  # of the hesitation, that is left when a mirrored video is turned back


def about_the_view(detector: Detector, frames: np.ndarray) -> str | None:
    """Return what is wrong with a clip's first and last frames, if they are not as the main camera sees LIBERO."""
    hesitation, hand = _impression(detector, frames)
    if hesitation > _USUAL_HESITATION:
        in_a_mirror, _ = _impression(detector, frames[:, :, ::-1].copy())
        if in_a_mirror < min(_MIRROR_SHARE * hesitation, _MOST_HESITATION / 2):
            return "It looks mirrored, as the videos of LIBERO's evaluation scripts are. Check orientation=."
    if hesitation > _MOST_HESITATION or hand < 0.5:
        return "It looks unlike LIBERO through its main camera. Check the camera and orientation=."
    return None


def about_the_things(goals: tuple[Goal, ...], tracks: grounding.Tracks) -> str | None:
    """Return which of the instruction's things the clip does not show."""
    for reference in (part for goal in goals for part in (goal.subject, goal.place)):
        found = grounding.matches(reference, tracks)
        if not found:
            return f"The model sees no {' or '.join(reference.classes)}. Check the instruction."
        if found[0].fit < 0.5:
            return f"No {found[0].name} starts where the instruction says. Check the instruction."
    return None


@torch.no_grad()
def _impression(detector: Detector, frames: np.ndarray) -> tuple[float, float]:
    """Return the mean hesitation, and the best chance that a frame shows the hand."""
    _, marks, _ = detector(torch.tensor(frames, device=detector.projections.device))
    chances = marks.amax(-1).sigmoid()  # [frames, classes]
    return float((chances * (1 - chances)).sum(1).mean()), float(chances[:, 0].max())
