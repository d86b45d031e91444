"""Several clients' requests in one pass of the policy."""

import queue
import time
from contextlib import suppress
from typing import Any

import numpy as np

from vla_rl._adapters.actor import check_sample
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.protocols import Actor
from vla_rl.serve._requests import Request
from vla_rl.types import Observation

_POLL_SECONDS = 0.5  # a wait must end now and then, to let in a signal that reached another thread


class Batcher:
    """Answers what is put into `inbox`.

    Requests that arrive while the policy is busy make up its next batch, so none waits for a batch to fill.
    """

    def __init__(self, policy: Actor, size: int) -> None:
        self._policy = policy
        self.size = size
        self.inbox: queue.SimpleQueue[Request] = queue.SimpleQueue()

    def run(self) -> None:
        """Answer requests until interrupted."""
        waiting: list[Request] = []
        while True:
            self._receive(waiting)
            if waiting:
                batch = self._next_batch(waiting)
                waiting = [request for request in waiting if request not in batch]
                self._answer(batch)

    def _receive(self, waiting: list[Request]) -> None:
        """Move all requests from the inbox to `waiting`. This blocks only while there is nothing to do."""
        with suppress(queue.Empty):
            while True:
                request = self.inbox.get(block=not waiting, timeout=_POLL_SECONDS)
                if request.reply.set_running_or_notify_cancel():
                    waiting.append(request)

    def _next_batch(self, waiting: list[Request]) -> list[Request]:
        """Return the oldest request, and those that fit with it. No request is split."""
        batch = []
        room = self.size
        for request in waiting:
            if len(request.rows) <= room and request.greedy == waiting[0].greedy:
                batch.append(request)
                room -= len(request.rows)
        return batch

    def _answer(self, batch: list[Request]) -> None:
        """If a batch fails, each of its requests is tried alone, so that only the one at fault gets the error."""
        try:
            replies = self._infer(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].reply.set_exception(_for_client(error))
                return
        else:
            for request, reply in zip(batch, replies, strict=True):
                request.reply.set_result(reply)
            return
        for request in batch:  # outside the handler, whose traceback would hold the failed batch's memory
            self._answer([request])

    def _infer(self, batch: list[Request]) -> list[dict[str, Any]]:
        rows = [row for request in batch for row in request.rows]
        obs = Observation(
            images={camera: np.stack([row.images[camera] for row in rows]) for camera in self._policy.cameras},
            state=np.stack([row.state for row in rows]),
            instruction=[row.prompt for row in rows],
            keys=np.array([row.key for row in rows], np.int64),
        )
        started = time.monotonic()
        sample = self._policy.sample(obs, batch[0].greedy)
        timing = {"infer_ms": ms_since(started), "batch_size": len(rows)}
        check_sample(self._policy, sample, len(rows))
        chunks = sample.actions.reshape(len(rows), -1, self._policy.action_spec.size)  # [B, A] is a chunk of one

        replies = []
        first = 0
        for request in batch:
            own = slice(first, first + len(request.rows)) if request.is_batch else first
            reply = {"actions": chunks[own], "policy_timing": timing}
            if sample.done is not None:
                reply["done"] = sample.done[own]
            replies.append(reply)
            first += len(request.rows)
        return replies


def ms_since(moment: float) -> float:
    """Return the milliseconds since a reading of `time.monotonic`."""
    return 1000 * (time.monotonic() - moment)


def _for_client(error: Exception) -> UserError:
    """Other errors than ours may name the server's files, so they go only to its log."""
    if isinstance(error, UserError):
        return error
    say(f"The policy failed on a request: {error!r:.500}")
    return UserError(f"The policy failed on this request ({type(error).__name__}). See the server's log.")
