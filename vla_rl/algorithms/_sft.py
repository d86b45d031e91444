"""Behaviour cloning of action chunks."""

from collections.abc import Iterator

import numpy as np
import torch

from vla_rl._errors import UserError
from vla_rl.data._frames import Frames
from vla_rl.policies import Mini
from vla_rl.types import Observation

_BRIGHTNESS, _PIXEL_NOISE = 0.1, 4.0  # so that the policy leans on no renderer's fine detail


def chunk_targets(
    episode: np.ndarray, disturbed: np.ndarray, horizon: int, rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `rows`, or of all frames, the frames [N, H] whose actions make its chunk, and which of them count.

    A chunk ends with its episode. It also ends at a disturbance: what the expert did next answers a push that the
    chunk's first frame could not foresee.
    """
    rows = np.arange(len(episode)) if rows is None else rows
    ahead = rows[:, None] + np.arange(horizon)
    frames = ahead.clip(max=len(episode) - 1)
    pushed_before = np.cumsum(disturbed[frames], 1) - disturbed[frames] > 0
    return frames, (ahead == frames) & (episode[frames] == episode[rows, None]) & ~pushed_before


def demonstration_loss(
    policy: Mini, data: Frames, rows: np.ndarray, images: dict[str, np.ndarray], during_rl: bool = False
) -> torch.Tensor:
    frames, counts = chunk_targets(data.episode, data.disturbed, policy.horizon, rows)
    obs = Observation(images, data.state[rows], [data.used[index].instruction for index in data.episode[rows]], rows)
    losses = policy._imitation_loss(obs, data.actions[frames], during_rl)
    losses = losses * torch.from_numpy(data.weight[frames, None]).to(losses.device)
    return losses[torch.from_numpy(counts)].mean()


def clone(policy: Mini, data: Frames, steps: int, batch_size: int, learning_rate: float, seed: int) -> Iterator[float]:
    """Train for `steps` steps, yielding each one's loss."""
    rng = np.random.default_rng(seed)
    optimizer = torch.optim.AdamW(policy.parameters(), learning_rate, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps + 1), 1 - step / steps)
    )
    # Fresh noise for every batch would cost more than the network, so batches take windows of one long draw.
    shapes = {camera: (batch_size, *images.frame_shape) for camera, images in data.images.items()}
    noise = _PIXEL_NOISE * rng.standard_normal(2 * max(map(np.prod, shapes.values()), default=0), np.float32)
    for _ in range(steps):
        rows, images = rng.integers(len(data.episode), size=batch_size), {}
        for camera in policy.cameras:
            gain = rng.uniform(1 - _BRIGHTNESS, 1 + _BRIGHTNESS, (batch_size, 1, 1, 1)).astype(np.float32)
            images[camera] = data.images[camera][rows] * gain
            images[camera] += noise[rng.integers(len(noise) // 2) :][: images[camera].size].reshape(shapes[camera])
        loss = demonstration_loss(policy, data, rows, images)
        if not loss.isfinite():
            raise UserError("The loss is not finite. Lower learning_rate.")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()
