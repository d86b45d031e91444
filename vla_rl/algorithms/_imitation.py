"""Behaviour cloning of action chunks."""
# TRANSITIONAL: the whole file. Its contents are in vla_rl._imitation.

from collections.abc import Callable, Iterator

import numpy as np
import torch

from vla_rl._distributed import sharding
from vla_rl._support import ranks
from vla_rl._support.console import progress
from vla_rl._support.errors import UserError
from vla_rl.algorithms._batch import microbatches
from vla_rl.data import Frames
from vla_rl.policies import BasePolicy, Inputs
from vla_rl.types import Observation

_BRIGHTNESS, _PIXEL_NOISE = 0.1, 4.0  # so that the policy leans on no renderer's fine detail
_ENCODING_BATCH = 16
Reader = Callable[[np.ndarray], Inputs]  # the policy's inputs for these rows of the data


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


def reader(policy: BasePolicy, data: Frames, augment: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Reader:
    def read(rows: np.ndarray) -> Inputs:
        images = {camera: augment(data.images[camera][rows]) for camera in policy.cameras}
        texts = [data.used[index].instruction for index in data.episode[rows]]
        with torch.no_grad(), policy.precision():
            return policy.prepare_inputs(Observation(images, data.state[rows], texts, rows))

    return read


def demonstration_losses(
    policy: BasePolicy, data: Frames, read: Reader, rows: np.ndarray, microbatch: int | None, during_rl: bool = False
) -> Iterator[torch.Tensor]:
    """This rank's parts of the mean loss on `rows`. Each must be differentiated before the next is made."""
    frames, counts = chunk_targets(data.episode, data.disturbed, policy.horizon, rows)
    weights = torch.from_numpy(data.weight[frames] * counts / counts.sum()).float()
    own = np.arange(ranks.rank(), len(rows), ranks.size())
    for part in microbatches(own, microbatch, sharding.is_sharded(policy)):
        picked = part if len(part) else np.zeros(1, int)
        losses = policy.loss_on_inputs(read(rows[picked]), data.actions[frames[picked]], during_rl).mean(-1)
        yield (losses.cpu() * weights[picked]).sum() * bool(len(part))


def clone(
    policy: BasePolicy,
    data: Frames,
    steps: int,
    batch_size: int,
    microbatch: int | None,
    learning_rate: float,
    seed: int,
) -> Iterator[float]:
    """Train for `steps` steps, yielding each one's loss."""
    rng, parameters = np.random.default_rng(seed), [part for part in policy.parameters() if part.requires_grad]
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps + 1), 1 - step / steps)
    )
    read = _encoded(policy, data) if policy.encodes_once else reader(policy, data, _jitter(policy, batch_size, rng))
    for _ in range(steps):
        optimizer.zero_grad()
        total = 0.0
        for loss in demonstration_losses(
            policy, data, read, rng.integers(len(data.state), size=batch_size), microbatch
        ):
            if not loss.isfinite():
                raise UserError("The loss is not finite. Lower learning_rate.")
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        yield total


def _jitter(policy: BasePolicy, batch_size: int, rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    if policy.family != "mini":  # a pretrained encoder has seen enough kinds of image
        return np.asarray
    # Fresh noise for every batch would cost more than the network, so batches take windows of one long draw.
    noise = _PIXEL_NOISE * rng.standard_normal(2 * batch_size * policy.image_size**2 * 3, np.float32)

    def jitter(frames: np.ndarray) -> np.ndarray:
        images = frames * rng.uniform(1 - _BRIGHTNESS, 1 + _BRIGHTNESS, (len(frames), 1, 1, 1)).astype(np.float32)
        images += noise[rng.integers(len(noise) // 2) :][: images.size].reshape(images.shape)
        return images

    return jitter


def _encoded(policy: BasePolicy, data: Frames) -> Reader:
    """A frozen backbone reads each frame once, however many steps there are."""
    read, parts = reader(policy, data), []
    batches = list(microbatches(np.arange(len(data.state)), _ENCODING_BATCH))
    with progress("Encoding frames", len(batches)) as advance:
        for rows in batches:
            parts.append(read(rows))
            advance()
    table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return lambda rows: {name: column[rows] for name, column in table.items()}
