"""A critic's imitator on its own: what steering would give with no Q function."""

from functools import partial
from pathlib import Path

from vla_rl._benchmarks._stages import Result
from vla_rl.critics import EditCritic, QCritic
from vla_rl.evaluate import evaluate
from vla_rl.sim.env import LiberoEnv
from vla_rl.types import Observation, Sample


class _Imitator:
    def __init__(self, critic: EditCritic) -> None:
        self.action_spec = critic.action_spec
        self.cameras = critic.cameras
        self._critic = critic

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the chunks that successful rollouts took."""
        return Sample(self._critic.imitated(self._critic.look(obs)))


def score_imitator(
    out: Path, critic_path: Path, task: str, shift: dict[str, list[float]], max_steps: int, episodes: int
) -> Result:
    """Play the first official starts of a changed scene."""
    critic = QCritic.load(critic_path)
    assert isinstance(critic, EditCritic) and critic.image_size
    make_env = partial(LiberoEnv, episodes, [task], critic.cameras, critic.image_size, max_steps=max_steps, shift=shift)
    return evaluate(_Imitator(critic), make_env, out, episodes=episodes, resume=True)
