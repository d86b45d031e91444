"""PPO or GRPO beside arms that never wait for it. It trains its own weights, which each arm copies between episodes."""

import copy
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._learning._experience import Losses, demonstrations, exploitation, imitation_losses, score
from vla_rl._output.tracking import Tracker
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.algorithms import OnPolicy, Scored
from vla_rl.data import Frames, Recording
from vla_rl.policies import BasePolicy
from vla_rl.protocols import Reward
from vla_rl.real._pilot import Step, Take
from vla_rl.rewards import SuccessReward
from vla_rl.types import Episode

_GUIDANCE_BYTES = 1e9  # of the operator's newest frames
_REMEDY = "The arms are stopped. Mend it, and go on from this run's checkpoint."


class Learner:
    def __init__(
        self,
        policy: Any,
        algorithm: OnPolicy,
        reward: Reward | None,
        demos: str | os.PathLike | None,
        out: Path,
        seed: int,
    ) -> None:
        if not isinstance(policy, BasePolicy):
            raise UserError("Only a checkpoint can learn, and not a steered or remote one. Leave out algorithm=.")
        if algorithm.cost_limit is not None:
            raise UserError(
                "An arm reports no safety cost. Leave out algorithm.cost_limit; the profile has its limits."
            )
        if demos and not algorithm.imitation:
            raise UserError("demos=PATH needs algorithm.imitation, the weight of the loss on them, above 0.")
        self._policy, self._algorithm, self._reward = policy, algorithm, reward or SuccessReward()
        getattr(self._reward, "bind", lambda algorithm: None)(algorithm)
        policy.prepare_training()
        self._out, self._seed, self._stack = out, seed, ExitStack()
        self._buffers: dict[str, Losses] = {}
        if demos:
            self._buffers["demos"] = self._stack.enter_context(
                demonstrations(demos, policy, algorithm.microbatch_size, out)
            )
        self._guidance: deque[list[Step]] = deque()
        self._arrivals: queue.SimpleQueue[tuple[Episode, Take] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._drained = self._abandoned = False
        self._seen: list[tuple[bool, float]] = []  # this iteration's episodes: success and return
        self.rows: list[dict[str, Any]] = []
        self.result: dict[str, Any] = {"updates": 0, "learned_from": 0, "dropped": 0, "unscored": 0, "warning": None}

    def start(self, state_size: int, on_error: Callable[[BaseException], None]) -> None:
        with torch.random.fork_rng([]):
            torch.manual_seed(self._seed)
            self._algorithm._bind(self._policy, state_size)
        self._algorithm._lagging, self._algorithm._demonstration_losses = True, self._imitation
        self._template = self._copy(self._policy)  # the policy itself may be mid-update when an arm asks
        self._publish()
        self._thread = threading.Thread(target=self._run, args=(on_error,), daemon=True)
        self._thread.start()

    def new_actor(self) -> BasePolicy:
        return self._copy(self._template)

    @torch.no_grad()
    def refresh(self, actor: BasePolicy) -> None:
        for own, newest in zip(actor.rl_parameters(), self._weights, strict=True):
            own.copy_(newest)

    def add(self, episode: Episode, take: Take) -> None:
        self._arrivals.put((episode, take))

    def finish(self) -> None:
        """Learn from what is left."""
        self._join()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._abandoned = True
        self._join()
        self._stack.close()

    def _join(self) -> None:
        self._arrivals.put(None)
        if self._thread:
            self._thread.join()

    @staticmethod
    def _copy(policy: BasePolicy) -> BasePolicy:
        """Frozen weights are shared, so an arm costs only the memory of those that learn."""
        learning = set(map(id, policy.rl_parameters()))
        return copy.deepcopy(policy, {id(part): part for part in policy.parameters() if id(part) not in learning})

    def _publish(self) -> None:
        self._weights = [parameter.detach().clone() for parameter in self._policy.rl_parameters()]

    def _run(self, on_error: Callable[[BaseException], None]) -> None:
        try:
            with ExitStack() as stack, suppress(_Abandoned):
                tracker = None
                for iteration in count(1):
                    metrics = self._iterate(iteration)
                    if self._seen:
                        tracker = tracker or stack.enter_context(closing(Tracker(self._out)))
                        self._record(tracker, metrics, iteration)
                    if self._drained:
                        break
        except BaseException as error:
            self._error = error
            on_error(error)

    def _iterate(self, iteration: int) -> dict[str, float]:
        rng, self._seen = np.random.default_rng([self._seed, iteration]), []
        metrics = self._algorithm._iterate(self._draw, iteration, rng)
        # Demonstrations teach even when no episode has earned anything.
        for _ in range(self._algorithm.epochs if self._seen and "updates" not in metrics else 0):
            if self._algorithm._imitate(rng):
                self._algorithm._step("actor")
        self._publish()
        return metrics

    def _record(self, tracker: Tracker, metrics: dict[str, float], iteration: int) -> None:
        checkpoint.save_policy(self._policy, self._out / "checkpoint")
        self.result["updates"] += 1
        self.result["learned_from"] += len(self._seen)
        success, earned = np.mean(self._seen, 0).tolist()
        tracker.log(
            metrics | {"episodes": self.result["learned_from"], "sampled_success": success, "return": earned}, iteration
        )
        self.rows = tracker.rows
        say(f"Update {iteration}, from {len(self._seen)} episodes, of which {success:.0%} succeeded.")
        if warning := exploitation(self.rows):
            self.result["warning"] = f"By update {iteration}, {warning}"
            say(f"Warning: {warning}")

    def _draw(self, starts: int, repeats: int) -> list[Scored | None]:
        """The algorithm's `Run`: the newest episodes, once there are enough. Consecutive ones make a group."""
        wanted = starts * repeats
        fresh: list[tuple[Episode, Take]] = []
        while not self._drained and (len(fresh) < wanted or not self._arrivals.empty()):
            if (arrival := self._arrivals.get()) is None:
                self._drained = True
            elif self._abandoned:
                break
            else:
                self._keep_guidance(arrival[1], arrival[0].instruction)
                fresh += [arrival] * (not arrival[1].stopped)
        if self._abandoned:
            raise _Abandoned
        self.result["dropped"] += len(fresh[:-wanted])
        fresh = fresh[-wanted:]
        judged, rewards = score(self._reward, {index: episode for index, (episode, _) in enumerate(fresh)}, _REMEDY)
        self.result["unscored"] += (missing := len(fresh) - len(judged))
        if missing > len(judged):
            raise UserError(f"The reward's model could not score {missing} of {len(fresh)} episodes. {_REMEDY}")
        self._seen += [(fresh[index][1].success, float(rewards[index].sum())) for index in judged]
        if repeats == 1:
            return [
                part
                for index in judged
                for part in unaided_parts(judged[index], rewards[index], fresh[index][1].helped)
            ]
        alone = [index in judged and not any(take.helped) for index, (_, take) in enumerate(fresh)]
        return [(judged[index], rewards[index]) if usable else None for index, usable in enumerate(alone)]

    def _keep_guidance(self, take: Take, instruction: str) -> None:
        """Each stretch that the operator drove is one short demonstration, unless a stop says that it went wrong."""
        stretches = [list(steps) for human, steps in groupby(take.steps, lambda step: step.human) if human]
        if not stretches or take.stopped or not self._algorithm.imitation:
            return
        self._guidance += stretches
        size = sum(frame.nbytes for frame in stretches[0][0].view.frames.values())
        while len(self._guidance) > 1 and size * sum(map(len, self._guidance)) > _GUIDANCE_BYTES:
            self._guidance.popleft()
        steps, source = [step for stretch in self._guidance for step in stretch], Recording()
        source.instruction = instruction
        images: Any = {name: np.array([step.view.frames[name] for step in steps]) for name in self._policy.cameras}
        columns = (np.array([step.view.state for step in steps]), np.array([step.action for step in steps]))
        owners = np.repeat(np.arange(len(self._guidance)), list(map(len, self._guidance)))
        plain = (np.zeros(len(steps), bool), np.ones(len(steps), np.float32))
        data = Frames(images, *columns, *plain, owners, [source] * len(self._guidance), {})
        self._buffers["operator"] = imitation_losses(self._policy, data, self._algorithm.microbatch_size)

    def _imitation(self, rng: np.random.Generator) -> Iterator[torch.Tensor]:
        return (loss / len(self._buffers) for losses in self._buffers.values() for loss in losses(rng))


class _Abandoned(Exception):
    """The run was cut short, so nothing more is to be learned."""


def unaided_parts(episode: Episode, rewards: np.ndarray, helped: list[bool]) -> list[Scored]:
    """The stretches in which the policy acted alone. One that a person ended counts as cut by a time limit."""
    parts = []
    for aided, decisions in groupby(range(len(rewards)), helped.__getitem__):
        first, end = (span := list(decisions))[0], span[-1] + 1
        if not aided:
            part = replace(episode.part(first, end), success=episode.success and end == len(rewards))
            parts.append((part, rewards[first:end]))
    return parts
