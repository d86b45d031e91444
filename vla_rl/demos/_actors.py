"""Actors that wrap another and take one step a decision, so that every step has its frame.

Their trace holds what the wrapped actor `wanted`, and whether the step was `disturbed`.
"""

from dataclasses import replace

import numpy as np

from vla_rl._adapters.actor import actor_traits, check_sample
from vla_rl._adapters.env import EnvAdapter
from vla_rl._edit_space import EditSpace
from vla_rl.demos._search import Search
from vla_rl.protocols import Actor
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample

_PUSH_STEPS = 4
# The standard deviation of a push, in action units. LIBERO's moves the hand by about 3 cm.
_LIBERO_PUSH = np.array([0.6, 0.6, 0.4, 0.1, 0.1, 0.1, 0.0])
_OTHER_PUSH = 0.3


class Disturbed:
    """An expert whose arm is, for a `share` of the time, pushed the same way for a few steps."""

    def __init__(self, expert: Actor, share: float) -> None:
        self.action_spec = expert.action_spec
        self.cameras = expert.cameras
        self._expert = expert
        self._share = share
        is_libero = expert.action_spec == LIBERO_ACTIONS
        self._deviation = _LIBERO_PUSH if is_libero else np.full(expert.action_spec.size, _OTHER_PUSH)

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the first action of the expert's greedy chunk, plus any push."""
        sample = _checked_sample(self._expert, obs, greedy=True)
        wanted = sample.actions[:, 0].astype(np.float32)
        actions = wanted.copy()
        disturbed = np.zeros(len(wanted), bool)
        for row, (seed, step) in enumerate(obs.keys.tolist()):
            rng = np.random.default_rng([seed, step // _PUSH_STEPS])  # the same for all steps of one push
            if rng.random() < self._share:
                disturbed[row] = True
                actions[row] += rng.normal(0, self._deviation).astype(np.float32)
        return Sample(actions.clip(-1, 1)[:, None], {"wanted": wanted, "disturbed": disturbed}, done=sample.done)


class Unrolled:
    """An exploring actor whose chunks are handed out a step at a time.

    A policy's own noise is often too brief to change an outcome, and then shows a critic nothing. `with_edits`, it
    explores as off-policy RL does: by an offset to its greedy chunk that holds for a while.
    """

    def __init__(self, actor: Actor, with_edits: bool) -> None:
        self.action_spec = actor.action_spec
        self.cameras = actor.cameras
        self._actor = actor
        self._temperature = actor_traits(actor).temperature
        self._with_edits = with_edits
        self._space = EditSpace(actor.action_spec)
        self.search = Search(self._space)
        self._remaining: dict[int, np.ndarray] = {}  # of each running episode's chunk, by the episode's seed

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return each row's next action. The actor is asked only when some row has used up its chunk."""
        chunks = [self._remaining[seed] if step > 0 else np.empty(0) for seed, step in obs.keys.tolist()]
        used_up = [row for row, chunk in enumerate(chunks) if len(chunk) == 0]
        if used_up:
            fresh = self._explore(obs)
            for row in used_up:
                chunks[row] = fresh[row]
        self._remaining = {seed: chunk[1:] for seed, chunk in zip(obs.keys[:, 0].tolist(), chunks, strict=True)}
        actions = np.array([chunk[0] for chunk in chunks], np.float32).clip(-1, 1)
        return Sample(actions[:, None], {"wanted": actions, "disturbed": np.zeros(len(actions), bool)})

    def _explore(self, obs: Observation) -> np.ndarray:
        if not self._with_edits:
            return _checked_sample(self._actor, obs, greedy=False).actions
        edits = np.clip(self._temperature * self.search.noise(obs.keys), -1, 1)
        return self._space.apply(_checked_sample(self._actor, obs, greedy=True).actions, edits)


class KeepingStates:
    """Adds LIBERO's state to an actor's trace, so that the frames can be drawn again, and a teacher cloned.

    A data set's columns have one width, so each is padded with zeros to that of the largest scene.
    """

    def __init__(self, actor: Actor, env: EnvAdapter) -> None:
        from vla_rl.sim.replay import padded_sizes

        self.action_spec = actor.action_spec
        self.cameras = actor.cameras
        self._actor = actor
        self._task_names = env.task_names
        self._state_size, self._fixtures_size = padded_sizes(env.tasks)

    def sample(self, obs: Observation, greedy: bool) -> Sample:
        """Return the actor's sample."""
        sample = self._actor.sample(obs, greedy)
        states = {
            "sim_task": np.array([self._task_names.index(task) for task in obs.info["task"]]),
            "sim_state": _padded(obs.info["sim_state"], self._state_size),
            "sim_fixtures": _padded(obs.info["fixtures"], self._fixtures_size),
            "sim_privileged": obs.info["privileged"],
        }
        return replace(sample, trace=sample.trace | states)


def _padded(rows: list[np.ndarray], size: int) -> np.ndarray:
    return np.array([np.pad(row.ravel(), (0, size - row.size)) for row in rows])


def _checked_sample(actor: Actor, obs: Observation, greedy: bool) -> Sample:
    """Return the actor's sample with actions [B, H, A]. Those of shape [B, A] are chunks of one."""
    rows = len(obs.state)
    sample = actor.sample(obs, greedy)
    check_sample(actor, sample, rows)
    return Sample(sample.actions.reshape(rows, -1, actor.action_spec.size), done=sample.done)
