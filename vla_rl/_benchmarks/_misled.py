"""Whether a policy listens: its score when it is told another task than the one that is judged."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from vla_rl._benchmarks._stages import STANDARD_SUITES, Result
from vla_rl.checkpoint import load_policy
from vla_rl.evaluate import evaluate
from vla_rl.protocols import Actor
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.tasks import resolve_tasks
from vla_rl.types import Observation, Sample


class _Misled:
    """A policy that is told the next task of its suite."""

    def __init__(self, policy: Actor) -> None:
        self.action_spec = policy.action_spec
        self.cameras = policy.cameras
        self._policy = policy
        self._told: dict[str, str] = {}
        for suite in STANDARD_SUITES:
            instructions = [task.instruction for task in resolve_tasks(suite)]
            self._told |= dict(zip(instructions, instructions[1:] + instructions[:1], strict=True))

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        return self._policy.sample(replace(obs, instruction=[self._told[text] for text in obs.instruction]), greedy)


def score_misled(checkpoint: Path, out: Path) -> Result:
    """Return the result on two official starts of each standard task."""
    policy = load_policy(checkpoint)
    make_env = partial(LiberoEnv, num_envs=16, tasks=STANDARD_SUITES, image_size=policy.image_size)
    return evaluate(_Misled(policy), make_env, out, episodes=2, resume=True)
