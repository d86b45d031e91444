import numpy as np
import pytest

from vla_rl import UserError
from vla_rl.data import read_episodes
from vla_rl.demos import _record, record_demos
from vla_rl.types import LIBERO_ACTIONS, Sample

EPISODE_BYTES = 3 * 16 * 16 * 3  # two steps, so three frames


class Wobbly:
    action_spec, cameras = LIBERO_ACTIONS, ()

    def __init__(self):
        self.batches = []

    def sample(self, obs, greedy):
        self.batches.append(len(obs.state))
        return Sample(np.array([np.random.default_rng(key).uniform(-1, 1, (1, 7)) for key in obs.keys.tolist()]))


@pytest.fixture(autouse=True)
def no_film(monkeypatch):
    monkeypatch.setattr(_record, "add_video", lambda *_: None)


def test_no_more_episodes_run_at_once_than_memory_holds(make_env, tmp_path, monkeypatch):
    def record(room_for_episodes):
        monkeypatch.setattr(_record, "free_memory", lambda: 2 * room_for_episodes * EPISODE_BYTES)
        env = make_env(num_envs=3, cameras=["wrist"], image_size=16, max_steps=2)
        actor, out = Wobbly(), tmp_path / str(room_for_episodes)
        record_demos(actor, lambda: env, out, episodes=3, rollouts=True)
        return max(actor.batches), [episode.column("state").tolist() for episode in read_episodes(out)]

    (most, states), (fewer, same_states) = record(100), record(4)
    assert (most, fewer) == (3, 2) and states == same_states
    with pytest.raises(UserError, match=r"Lower env\.image_size"):
        record(2)
