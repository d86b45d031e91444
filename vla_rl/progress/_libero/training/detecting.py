"""Training the detector."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from vla_rl._support.console import progress
from vla_rl._support.files import atomic
from vla_rl.progress._libero.detector import GRID, HEIGHT_UNIT, Detector, cell_centres
from vla_rl.progress._libero.training.muon import Muon
from vla_rl.progress._libero.training.pictures import PictureBatches, Pictures
from vla_rl.sim.play import Play

_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.1
_WARM_UP_STEPS = 50
_DECAY_SHARE = 0.7  # the last part of training, in which the learning rate falls to zero
_SAVE_EVERY = 200  # steps


def train_detector(detector: Detector, file: Path, plays: Sequence[Play], steps: int, rate: float, seed: int) -> None:
    """Train for `steps`, at `rate` times the usual learning rate, going on from what `file` holds."""
    batches = PictureBatches(plays, seed)
    detector.projections[:] = torch.tensor(np.resize(batches.projections, detector.projections.shape))
    optimizers = _optimizers(detector)
    parts: list[Detector | torch.optim.Optimizer] = [detector, *optimizers]
    done = 0
    if file.exists():
        done, *states = torch.load(file, weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    detector.train()
    loader = DataLoader(batches, None, sampler=range(done, steps), num_workers=1, multiprocessing_context="spawn")
    recent = defaultdict(list)
    with progress("Training the detector", steps, done) as advance:
        for step, pictures in enumerate(loader, done + 1):
            losses = _losses(detector, pictures)
            detector.zero_grad()
            torch.stack(list(losses.values())).sum().backward()
            share = min(step / _WARM_UP_STEPS, 1, (1 - step / steps) / _DECAY_SHARE + 0.01)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = _LEARNING_RATE * rate * share
                optimizer.step()
            if step % _SAVE_EVERY == 0 or step == steps:
                with atomic(file) as scratch:
                    torch.save([step, *(part.state_dict() for part in parts)], scratch)
            for name, loss in losses.items():
                recent[name].append(loss.item())
            advance(" ".join(f"{name} {np.mean(values[-50:]):.3f}" for name, values in recent.items()))
    detector.eval()


def _optimizers(detector: Detector) -> list[torch.optim.Optimizer]:
    """Muon suits the hidden layers, and AdamW the first, the last and the vectors."""
    edges = ("stem", "places", "marks", "camera", "classes", "answer")
    weights = dict(detector.named_parameters())
    hidden = [name for name, weight in weights.items() if weight.ndim > 1 and not name.startswith(edges)]
    others = [weight for name, weight in weights.items() if name not in hidden]
    return [
        Muon([weights[name] for name in hidden], _LEARNING_RATE, _WEIGHT_DECAY),
        torch.optim.AdamW(others, _LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.0),
    ]


def _losses(detector: Detector, pictures: Pictures) -> dict[str, Tensor]:
    batch = pictures._asdict()
    features, marks, cameras = detector(batch["frames"])

    # A landmark outside the frame is marked at the edge. Cells up to 0.7 away are marked fully, and fade out by 1.3.
    inside = batch["points"].clamp(0.5, GRID - 0.5)
    distances = (cell_centres(torch.arange(GRID * GRID)) - inside[:, None]).abs().amax(-1)  # [Q, cells]
    own_marks = ((1.3 - distances) / 0.6).clamp(0, 1)
    maps = batch["rows"] * marks.shape[1] + batch["classes"]
    wanted = torch.zeros(marks.shape).flatten(0, 1).index_add_(0, maps, own_marks).clamp(max=1).view(marks.shape)

    # Each of a landmark's four nearest cells describes it.
    nearness, cells = own_marks.topk(4)
    batch |= {name: batch[name].repeat_interleave(4, 0) for name in Pictures._fields[2:]}
    said = detector.describe(features, batch["rows"], batch["classes"], cells.flatten())
    weights = nearness.flatten() * batch["weights"]
    weights = weights / weights.sum()

    def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    facts = (
        cross_entropy(said.held, batch["held"])
        + cross_entropy(said.ends, batch["ends"]).sum(1)
        + cross_entropy(said.rests_at, batch["rests_at"]).sum(1)
    )
    return {
        "marks": 0.2 * cross_entropy(marks, wanted).sum() / len(inside),
        "point": 2 * weights @ (said.point - batch["points"]).abs().sum(1),
        "height": 4 * weights @ (said.height - batch["heights"] / HEIGHT_UNIT).abs(),
        "opening": 4 * weights @ (said.opening - batch["openings"]).abs(),
        "facts": 2 * weights @ facts,
        "camera": 0.2 * F.cross_entropy(cameras, batch["cameras"]),
    }
