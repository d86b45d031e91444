"""What the operator did in the policy's place, as demonstrations."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import numpy as np

from vla_rl._adapters.imitation import imitator
from vla_rl._imitation import Losses, imitation_losses
from vla_rl.data import Frames, Recording
from vla_rl.deploy._log import RecordedEpisode
from vla_rl.protocols import Policy
from vla_rl.real import ArmStep

_MAX_BYTES = 1e9  # of the newest frames


class Takeovers:
    """Each stretch that the operator drove is one short demonstration. `losses` is None until there is one."""

    def __init__(self, policy: Policy, microbatch_size: Callable[[], int | None]) -> None:
        imitator(policy)  # a policy with no imitation loss is refused now, and not at the first takeover
        self.losses: Losses | None = None
        self._policy = policy
        self._microbatch_size = microbatch_size
        self._stretches: deque[list[ArmStep]] = deque()

    def add(self, steps: Sequence[ArmStep], instruction: str) -> None:
        """Keep the operator's stretches of one episode."""
        stretches = _human_stretches(steps)
        if stretches:
            self._stretches.extend(stretches)
            self._rebuild(instruction)

    def restore(self, episodes: Iterable[RecordedEpisode], instruction: str) -> None:
        """Take back those of a run's recorded episodes, which come newest first."""
        for episode in episodes:
            if self._bytes() > _MAX_BYTES:
                break
            if episode.human_steps and not episode.stopped:
                self._stretches.extendleft(reversed(_human_stretches(episode.read_steps())))
        if self._stretches:
            self._rebuild(instruction)

    def _bytes(self) -> int:
        if not self._stretches:
            return 0
        frames = self._stretches[0][0].observation.frames
        return sum(frame.nbytes for frame in frames.values()) * sum(map(len, self._stretches))

    def _rebuild(self, instruction: str) -> None:
        while len(self._stretches) > 1 and self._bytes() > _MAX_BYTES:
            self._stretches.popleft()
        steps = [step for stretch in self._stretches for step in stretch]
        lengths = [len(stretch) for stretch in self._stretches]
        recording = Recording()
        recording.instruction = instruction
        frames = Frames(
            images={name: np.array([step.observation.frames[name] for step in steps]) for name in self._policy.cameras},
            state=np.array([step.observation.state for step in steps]),
            actions=np.array([step.action for step in steps]),
            disturbed=np.zeros(len(steps), bool),
            weight=np.ones(len(steps), np.float32),
            episode=np.repeat(np.arange(len(lengths)), lengths),
            used=[recording] * len(lengths),
            unusable={},
        )
        self.losses = imitation_losses(self._policy, frames, self._microbatch_size)


def _human_stretches(steps: Sequence[ArmStep]) -> list[list[ArmStep]]:
    return [list(stretch) for human, stretch in groupby(steps, lambda step: step.human) if human]
