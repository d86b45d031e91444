"""Behaviour cloning of action chunks, on one rank or several."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from vla_rl._adapters.actor import check_sample
from vla_rl._adapters.imitation import Imitator
from vla_rl._distributed import collective, sharding
from vla_rl._imitation._augment import Augmenter, Jitter
from vla_rl._imitation._loss import ImitationLoss
from vla_rl._imitation._pairs import PairLoss
from vla_rl._nn.microbatch import Microbatch, microbatches
from vla_rl._nn.noise import seeded
from vla_rl._nn.resources import Resources
from vla_rl._nn.snapshots import TrainingState
from vla_rl._output.journal import Journal
from vla_rl._settings.sft import SftSettings
from vla_rl._support import ranks
from vla_rl._support.console import progress
from vla_rl._support.errors import UserError
from vla_rl.checkpoint import stored_tensors
from vla_rl.data import Frames, Lesson
from vla_rl.policies import Inputs, Mini, Pretrained

_WEIGHT_DECAY = 0.01
_MAX_GRADIENT_NORM = 1.0
_WARM_UP = 0.05  # the share of the steps over which the learning rate rises; then it falls to zero
_ENCODING_BATCH = 16
_CHECKED_FRAMES = 4
_HELD_OUT_FRAMES = 512
# The host cannot be tried for how much it holds, as a GPU can: a process that takes too much is killed.
_MAX_PASS_FRAMES = 1024
_MAX_PASS_PIXEL_BYTES = 512 << 20
_MAX_PRETRAINED_CPU_FRAMES = 64
_DIVERGED = "so training has diverged, and nothing is saved. Lower learning_rate."

Reader = Callable[[np.ndarray], Any]  # the policy's inputs for some positions in a batch


class Cloner:
    """Takes optimiser steps on random batches of `data`.

    Every rank draws the same batches and augmentation, works on its share of each, and sums the gradients.
    """

    def __init__(
        self,
        imitator: Imitator,
        data: Frames,
        settings: SftSettings,
        learning_rate: float,
        resources: Resources,
        journal: Journal,
    ) -> None:
        self._imitator = imitator
        self._policy = imitator.policy
        self._data = data
        self.holds_out = bool(data.held_out)
        self._batch_size = settings.batch_size
        self._resources = resources
        self._journal = journal
        self._rng = np.random.default_rng(settings.seed)
        self._loss = ImitationLoss(imitator, data, during_rl=False)

        self._parameters = [parameter for parameter in self._policy.parameters() if parameter.requires_grad]
        if not self._parameters:
            raise UserError("The policy has no weight that requires a gradient, so there is nothing to train.")
        self._optimizer = torch.optim.AdamW(self._parameters, learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
        steps = settings.steps
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min((step + 1) / (_WARM_UP * steps + 1), 1 - step / steps)
        )

        largest_pass = min(self._batch_size, self._frames_that_fit_the_host())
        pass_size = settings.microbatch_size or largest_pass
        self.microbatch = Microbatch(min(pass_size, self._batch_size), "microbatch_size")
        self._encoded = self._encode(first_row=0) if imitator.encodes_once else None
        self._augmenter = None
        self._pair_loss = None
        if isinstance(self._policy, Mini):  # a pretrained encoder has seen enough kinds of image
            self._augmenter = Augmenter(self._policy.image_size, largest_pass, pass_size, self._rng)
            if self._policy.pair_head:
                self._pair_loss = PairLoss(self._policy, data)

    @property
    def state(self) -> TrainingState:
        """All that a step changes."""
        return TrainingState(partial(stored_tensors, self._policy), [self._optimizer], [self._schedule], self._rng)

    def step(self) -> float:
        """Take one step, and return the batch's loss before it."""
        rows = self._data.draws.rows(self._rng, self._batch_size)
        jitters = self._augmenter.draw(self._policy.cameras, len(rows)) if self._augmenter else {}
        read = self._reader(rows, jitters)
        own_rows = len(rows[ranks.rank() :: ranks.size()])
        loss = self.microbatch.run(lambda: self._accumulate_gradients(rows, read), own_rows)
        if self._pair_loss:  # every rank takes the same few clips
            (self._pair_loss(self._rng) / ranks.size()).backward()
        if ranks.size() > 1:
            with self._resources.timing("summing over ranks"):
                loss = self._sum_over_ranks(loss)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        if not (np.isfinite(loss) and norm.isfinite()):
            raise UserError(f"The loss is not finite, or its gradient is not, {_DIVERGED}")
        try:
            self._optimizer.step()
        except torch.OutOfMemoryError:
            raise UserError(
                "The optimiser's state does not fit on the device, whatever the batch. Train fewer weights, as with "
                "policy.lora=32, or use a larger GPU."
            ) from None
        self._schedule.step()
        return loss

    def learn_from(self, lessons: Sequence[Lesson]) -> None:
        """Add these episodes to the data."""
        known = len(self._data.state)
        self._data = self._data.extended(lessons)
        self._loss = ImitationLoss(self._imitator, self._data, during_rl=False)
        if self._encoded is not None:
            added = self._encode(first_row=known)
            self._encoded = {name: np.concatenate([column, added[name]]) for name, column in self._encoded.items()}

    @torch.no_grad()
    def held_out_loss(self) -> float:
        """Return the loss on the same frames of the held-out episodes each time, with the same noise."""
        rows = np.flatnonzero(np.isin(self._data.episode, self._data.held_out))
        rows = rows[:: -(-len(rows) // _HELD_OUT_FRAMES)]
        with seeded(0):
            loss = sum(part.item() for part in self._loss.parts(rows, self.microbatch.size, self._reader(rows, {})))
        return sum(collective.gather(loss))

    @torch.no_grad()
    def check_acts(self) -> None:
        """Refuse weights that act NaN. One step can bring them there after a loss that was still finite."""
        rows = np.linspace(0, len(self._data.state) - 1, min(_CHECKED_FRAMES, self.microbatch.size or 1)).astype(int)
        if not all(parameter.isfinite().all() for parameter in self._parameters):
            raise UserError(f"The weights are not finite, {_DIVERGED}")
        if self._encoded is not None:  # the frozen backbone is as it was, so only the head is tried
            if not all(part.isfinite() for part in self._loss.parts(rows, None, self._reader(rows, {}))):
                raise UserError(f"The loss is not finite, {_DIVERGED}")
            return
        sample = self._policy.sample(self._loss.observe(rows), True)
        try:
            check_sample(self._policy, sample, len(rows))
        except UserError as error:
            raise UserError(f"{error} Nothing is saved. If training has diverged, lower learning_rate.") from None

    def _accumulate_gradients(self, rows: np.ndarray, read: Reader) -> float:
        self._optimizer.zero_grad()
        total = 0.0
        for part in self._loss.parts(rows, self.microbatch.size, read):
            part.backward()
            total += part.item()
        return total

    def _sum_over_ranks(self, loss: float) -> float:
        """A weight that no rank's loss reached keeps no gradient, so that it is not decayed, as on one rank."""
        reached = np.array([parameter.grad is not None for parameter in self._parameters])
        shares = collective.gather({"loss": loss, "reached": reached})
        reached = np.any([share["reached"] for share in shares], axis=0)
        sharding.sum_gradients(self._policy, [self._parameters[index] for index in np.flatnonzero(reached)])
        return sum(share["loss"] for share in shares)

    def _reader(self, rows: np.ndarray, jitters: dict[str, Jitter]) -> Reader:
        def read(positions: np.ndarray) -> Any:
            with self._resources.timing("preparing frames"):
                if self._encoded is not None:
                    return {name: column[rows[positions]] for name, column in self._encoded.items()}
                obs = self._loss.observe(rows[positions])
                if self._augmenter and jitters:
                    apply = self._augmenter.apply
                    images = {name: apply(frames, jitters[name], positions) for name, frames in obs.images.items()}
                    obs = replace(obs, images=images)
                return self._imitator.prepare(obs)

        return read

    def _encode(self, first_row: int) -> Inputs:
        """A frozen backbone reads each frame once, however many steps and restarts there are."""
        batches = list(microbatches(np.arange(first_row, len(self._data.state)), _ENCODING_BATCH))
        microbatch = Microbatch(_ENCODING_BATCH, "microbatch_size")

        def encode(rows: np.ndarray) -> list[Inputs]:
            return [self._imitator.prepare(self._loss.observe(part)) for part in microbatches(rows, microbatch.size)]

        parts = []
        with self._resources.timing("encoding frames"), progress("Encoding frames", len(batches)) as advance:
            for rows in batches:
                encode_batch = partial(microbatch.run, partial(encode, rows), len(rows))
                parts += self._journal.remember(f"encoded-{rows[0]}", encode_batch)
                advance()
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _frames_that_fit_the_host(self) -> int:
        """Return the size of a pass if the user gives none. It is the same on every machine, as are its results."""
        if self._imitator.encodes_once:
            return _MAX_PASS_FRAMES
        images = self._loss.observe(np.zeros(1, int)).images
        pixel_bytes = sum(4 * frame.size for frame in images.values())  # as float32
        frames = min(_MAX_PASS_FRAMES, _MAX_PASS_PIXEL_BYTES // max(pixel_bytes, 1))
        if isinstance(self._policy, Pretrained) and self._parameters[0].device.type == "cpu":
            frames = min(frames, _MAX_PRETRAINED_CPU_FRAMES)
        return max(frames, 1)
