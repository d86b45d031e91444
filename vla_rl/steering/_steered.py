"""The steered actor, and when it leaves the greedy chunk."""

import numpy as np
import torch
from scipy.special import softmax

from vla_rl._adapters.actor import actor_traits, framing_of
from vla_rl._adapters.critic import check_critic, critic_image_size
from vla_rl._settings.fields import checked
from vla_rl._settings.steering import SteeringSettings
from vla_rl._support.errors import UserError
from vla_rl._support.framing import Framing
from vla_rl.critics import EditCritic
from vla_rl.protocols import Actor, Critic
from vla_rl.steering._candidates import REFIT, Candidates
from vla_rl.types import Observation, Sample

_REMEMBERED_EPISODES = 65_536


class Steered:
    """An actor that runs the greedy chunk of `actor`, unless `critic` is confident of a better one among `candidates`.

    A better one must gain more than `caution` deviations of the critic's members. `beta` is the temperature of a
    softmax over those that do, and 0 takes the best. Without a critic the pick is random, as a control. The actions
    carry no log-probability, so GRPO and PPO cannot train on them.
    """

    @checked(SteeringSettings)
    def __init__(
        self,
        actor: Actor,
        critic: Critic | None,
        candidates: int = SteeringSettings.candidates,
        beta: float = SteeringSettings.beta,
        caution: float = SteeringSettings.caution,
    ) -> None:
        self._traits = actor_traits(actor)
        self._critic = critic
        self._candidates = Candidates(actor, critic, candidates)
        self._beta = beta
        self._caution = caution
        self._strange_starts: dict[tuple[int, str], bool] = {}  # by each recent episode's seed and instruction

        self.action_spec = actor.action_spec
        self.cameras = tuple(actor.cameras)
        self.horizon = self._traits.horizon
        self.instructions = self._traits.instructions
        self.framing = self._traits.framing.to_json() if self._traits.framing else None
        self.trained_on = self._traits.trained_on
        self.needs_simulator = self._traits.needs_simulator
        if self._traits.resolved_settings is not None:
            self.resolved_settings = self._traits.resolved_settings
        self.decoding = f"a random one of {candidates}"
        image_size = self._traits.image_size

        if critic is not None:
            check_critic(critic)
            critic.action_spec.check(actor.action_spec, "critic's", "policy's", REFIT)
            self._candidates.check_horizon(self.horizon or critic.horizon)
            _check_framings(self._traits.framing, framing_of(critic), critic.cameras)
            self.cameras = tuple(dict.fromkeys((*actor.cameras, *critic.cameras)))
            image_size = image_size or critic_image_size(critic)
            self.horizon = critic.horizon
            self.decoding = f"softmax pick of {candidates}" if beta else f"best of {candidates}"
        if image_size:
            self.image_size = image_size

    @torch.no_grad()
    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the picked chunk for each row, whatever `greedy` says."""
        chunks, values, costs = self._candidates.judge(obs)
        if self._critic is None:
            picks = _drawn(np.zeros(chunks.shape[:2]), obs.keys)
        else:
            gains = self._sure_gains(obs, values, costs)
            picks = _drawn(gains / self._beta, obs.keys) if self._beta else gains.argmax(1)
        return Sample(chunks[np.arange(len(chunks)), picks])

    def check_tasks(self, tasks: list[str]) -> None:
        """Refuse the tasks that the steered actor refuses."""
        self._traits.check_tasks(tasks)

    def _sure_gains(self, obs: Observation, values: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Return [B, N]: the least that each candidate gains over the greedy one, after costs, or -inf if nothing."""
        gains = values.astype(np.float64) - values[..., :1]
        sure = gains.mean(0) - self._caution * gains.std(0)
        net = sure - (costs - costs[:, :1])
        allowed = (sure > 0) & (net > 0)
        if isinstance(self._critic, EditCritic):
            allowed &= (self._critic.knows(obs) & ~self._began_strangely(obs, self._critic))[:, None]
        allowed[:, 0] = True
        return np.where(allowed, net, -np.inf)

    def _began_strangely(self, obs: Observation, critic: EditCritic) -> np.ndarray:
        """Return, for each row, whether its episode began in a scene that the critic does not know."""
        episodes = list(zip(obs.keys[:, 0].tolist(), obs.instruction, strict=True))
        beginning = np.flatnonzero(obs.keys[:, 1] == 0)
        if len(beginning):
            known = critic.knows_start(obs)
            for row in beginning:
                self._strange_starts.pop(episodes[row], None)
                self._strange_starts[episodes[row]] = not known[row]
        while len(self._strange_starts) > _REMEMBERED_EPISODES:
            del self._strange_starts[next(iter(self._strange_starts))]
        return np.array([self._strange_starts.get(episode, False) for episode in episodes])


def _drawn(logits: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return a candidate's index for each row. It depends only on the row's own key."""
    rows = zip(keys.tolist(), softmax(logits, axis=1), strict=True)
    return np.array([np.random.default_rng([*key, 1]).choice(len(row), p=row) for key, row in rows])


def _check_framings(policys: Framing | None, critics: Framing | None, cameras: tuple[str, ...]) -> None:
    """The critic gets the policy's frames, so the two must show the same part of the scene."""
    whole = Framing(1)
    if not (policys or whole).shows_the_same(critics or whole, cameras):
        raise UserError(f"The critic and the policy crop, pad or turn their frames differently. {REFIT}")
