from dataclasses import replace

import numpy as np
import pytest

from vla_rl.rollout import collect
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import EpisodeSpec

OPEN_HAND = [0, 0, 0, 0, 0, 0, -1]


def expert_infos(env):
    (episode,) = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, placement=0)])
    env.reset(options={"placement": 0})
    return episode.executed, [env.step(action[None])[4] for action in episode.executed]


@pytest.mark.parametrize(
    ("task", "stages"),
    [
        ("libero_object/0", ["reach", "grasp", "carry", "place", "done"]),
        ("libero_goal/0", ["reach", "open", "done"]),
        ("libero_10/2", ["reach", "turn on", "carry", "place", "done"]),
        ("libero_90/0", ["reach", "close", "done"]),
    ],
)
def test_progress_rises_through_the_stages_and_is_one_exactly_at_success(make_env, task, stages):
    _, infos = expert_infos(make_env(task))
    progress = np.array([info["progress"][0] for info in infos])
    assert [info["success"][0] for info in infos] == (progress == 1).tolist() and progress[-1] == 1
    assert 0 <= progress.min() < 0.15 and np.corrcoef(progress, np.arange(len(progress)))[0, 1] > 0.7
    seen = dict.fromkeys(info["stage"][0] for info in infos)
    assert [stage for stage in seen if stage in stages] == stages


def test_progress_falls_when_the_object_is_dropped(make_env):
    env = make_env()
    actions, infos = expert_infos(env)
    midway = next(step for step, info in enumerate(infos) if info["progress"][0] > 0.55)
    env.reset(options={"placement": 0})
    carried = env.step(actions[None, : midway + 1])[4]
    dropped = env.step(np.tile(OPEN_HAND, (1, 15, 1)))[4]
    assert (carried["stage"], dropped["stage"]) == (["carry"], ["reach"])
    assert dropped["progress"][0] < carried["progress"][0] - 0.25


def test_clean_work_costs_nothing_and_pressing_on_the_floor_does(make_env):
    env = make_env()
    assert sum(info["cost"][0] for info in expert_infos(env)[1]) == 0
    env.reset(options={"placement": 0})
    assert env.step(np.tile([0, 0, -1, 0, 0, 0, 1], (1, 50, 1)))[4]["cost"][0] > 10


def test_a_bystander_is_charged_once_when_it_is_moved(make_env):
    env = make_env()
    env.reset(options={"placement": 0})
    row, milk = env._engine.rows[0], env._bundles[0].meta["objects"]["milk_1"]["qpos"]
    moved = row.snapshot.qpos.copy()
    moved[milk] += 0.05
    row.snapshot = replace(row.snapshot, qpos=moved)
    assert [env.step([OPEN_HAND])[4]["cost"][0] for _ in range(3)] == [1, 0, 0]
