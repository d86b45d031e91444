from dataclasses import replace

import numpy as np
import pytest

from vla_rl import UserError
from vla_rl.cli import main
from vla_rl.data import read_episodes
from vla_rl.demos import _record, record_demos
from vla_rl.rollout import collect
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


class Still:
    action_spec, cameras = LIBERO_ACTIONS, ()

    def sample(self, obs, greedy):
        return Sample(np.zeros((len(obs.state), 1, 7)))


def test_a_search_finds_more_successes_than_independent_edits_whatever_the_batch(make_env, tmp_path, monkeypatch):
    def play(*args, **kwargs):
        return [replace(episode, success=episode.executed[0, 0] > 0.15) for episode in collect(*args, **kwargs)]

    def failures(exploration, rows):
        env = make_env(num_envs=rows, cameras=["wrist"], image_size=16, max_steps=1)
        out = tmp_path / f"{exploration}-{rows}"
        return record_demos(Still(), lambda: env, out, episodes=96, rollouts=True, exploration=exploration)["failures"]

    monkeypatch.setattr(_record, "collect", play)
    searched = failures("search", 16)
    assert 96 - searched > 2 * (96 - failures("edits", 16)) > 0
    assert failures("search", 7) == searched


def test_a_task_that_is_given_up_costs_no_other_its_recordings(make_env, tmp_path, monkeypatch):
    def only_these_succeed(*tasks):
        def play(*args, **kwargs):
            return [replace(episode, success=episode.spec.task in tasks) for episode in collect(*args, **kwargs)]

        monkeypatch.setattr(_record, "collect", play)

    def two_tasks():
        return make_env(["libero_object/0", "libero_object/1"], cameras=["wrist"], image_size=16, max_steps=1)

    monkeypatch.setattr(_record, "_FIRST_ATTEMPTS", 2)
    only_these_succeed(0)
    result = record_demos(Wobbly(), two_tasks, tmp_path / "one", episodes=1)
    (_, solved), (name, unsolved) = result["tasks"].items()
    assert (solved, unsolved) == ({"episodes": 1, "attempts": 1}, {"episodes": 0, "attempts": 2})
    assert result["given_up"] == [name] and result["episodes"] == len(read_episodes(tmp_path / "one")) == 1
    only_these_succeed()
    with pytest.raises(UserError, match="in 0 of 2 tries"):
        record_demos(Wobbly(), two_tasks, tmp_path / "none", episodes=1)
    assert not (tmp_path / "none/dataset").exists()


def test_recorded_states_draw_the_same_frames_again_and_others(demos, tmp_path):
    words = [f"data={demos}", "redraw=[agentview,frontview]", "redraw_size=32", f"out={tmp_path}"]
    assert main(["export", *words]) == 0
    recorded, redrawn = (read_episodes(folder)[1] for folder in (demos, tmp_path))
    assert set(redrawn.cameras) == {"agentview", "frontview"}
    assert np.array_equal(redrawn.column("action"), recorded.column("action"))
    same, other = (
        np.abs(redrawn.frames(camera, [0, 40]) - recorded.frames("agentview", [0, 40]).astype(int)).mean()
        for camera in ("agentview", "frontview")
    )
    assert same < 2 and other > 10
