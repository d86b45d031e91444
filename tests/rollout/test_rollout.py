import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from vla_rl import UserError
from vla_rl.rollout import collect
from vla_rl.sim._cpu import stepping
from vla_rl.types import LIBERO_ACTIONS, EpisodeSpec, Sample


class Wanderer:
    action_spec, cameras = LIBERO_ACTIONS, ()

    def sample(self, obs, greedy):
        return Sample(np.array([np.random.default_rng(key).uniform(-1, 1, (4, 7)) for key in obs.keys]))


def test_episodes_do_not_depend_on_the_batch_size_or_on_overlap(make_env):
    specs = [EpisodeSpec(k % 2, seed=k, start=k, draw=k, scene_seed=k % 3) for k in range(5)] + [
        EpisodeSpec(0, 9, placement=4)
    ]

    def run(rows):
        env = make_env(["libero_spatial/0", "libero_object/0"], rows, overlap=rows == 3)
        env.step_limits = [6, 14]  # so that rows finish out of turn
        return collect(env, Wanderer(), specs)

    alone = run(1)
    assert [episode.steps.tolist() for episode in alone[:2]] == [[4, 2], [4, 4, 4, 2]]
    for rows in (3, 4, 9):
        for expected, found in zip(alone, run(rows), strict=True):
            assert found.spec == expected.spec
            np.testing.assert_array_equal(found.state, expected.state)
            np.testing.assert_array_equal(found.privileged, expected.privileged)


def test_with_overlap_one_lane_moves_while_the_actor_decides_for_the_other(make_env, monkeypatch):
    env, actor, together = make_env(num_envs=2, max_steps=4, overlap=True), Wanderer(), threading.Barrier(2, timeout=60)
    step, sample = env.step, actor.sample

    def meeting(work, meets):
        def run(*arguments):
            if meets(*arguments):
                together.wait()
            return work(*arguments)

        return run

    monkeypatch.setattr(env, "step", meeting(step, lambda actions, rows: rows == [0]))
    monkeypatch.setattr(actor, "sample", meeting(sample, lambda obs, greedy: obs.keys[0, 0] == 1))
    assert len(collect(env, actor, [EpisodeSpec(0, seed, placement=4) for seed in range(2)])) == 2


def test_a_scene_that_blows_up_while_settling_is_a_failure_with_no_decisions(make_env, monkeypatch):
    env = make_env(num_envs=2)
    monkeypatch.setattr("vla_rl.sim._cpu.row._stepper_of", lambda sim: lambda *arguments: stepping.DIVERGED)
    episodes = collect(env, Wanderer(), [EpisodeSpec(0, 0, placement=987_000 + k) for k in range(3)])
    assert [(episode.diverged, episode.success, len(episode.executed)) for episode in episodes] == [
        (True, False, 0)
    ] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action_spec": replace(LIBERO_ACTIONS, rate_hz=10)}, "rate_hz=10"),
        ({"action_spec": replace(LIBERO_ACTIONS, gripper_closed=-1)}, "gripper_closed"),
        ({"action_spec": replace(LIBERO_ACTIONS, rotation="euler")}, "rotation=euler"),
        ({"cameras": ["agentview"]}, "needs the camera agentview"),
        ({"cameras": ["wrist"], "image_size": 64}, "env.image_size=64"),
    ],
)
def test_conventions_are_compared_before_the_first_step(make_env, change, message):
    actor = Wanderer()
    vars(actor).update(change)
    with pytest.raises(UserError, match=message):
        collect(make_env(cameras=["wrist"], image_size=32), actor, [EpisodeSpec(0, 0, placement=0)])


def test_an_episode_holds_each_objects_pose_at_every_moment(make_env):
    spec = EpisodeSpec(0, 0, placement=4)
    (usual,) = collect(make_env(max_steps=8), Wanderer(), [spec])
    (moved,) = collect(make_env(max_steps=8, shift={"basket_1": [0.1, 0]}), Wanderer(), [spec])
    assert usual.objects["basket_1"].shape == (3, 7)
    assert usual.until(1).objects["basket_1"].shape == (2, 7)
    offset = moved.objects["basket_1"] - usual.objects["basket_1"]
    np.testing.assert_allclose(offset[:, :3], [[0.1, 0, 0]] * 3, atol=1e-3)


def test_the_actors_thread_uses_the_gpu_of_its_rank(make_env, monkeypatch):
    on_gpu = threading.local()  # as CUDA's current device is
    on_gpu.index = 3
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: vars(on_gpu).get("index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(on_gpu, "index", index))
    used = []

    class Noting(Wanderer):
        def sample(self, obs, greedy):
            used.append((threading.current_thread() is threading.main_thread(), torch.cuda.current_device()))
            return super().sample(obs, greedy)

    collect(make_env(num_envs=2, max_steps=4, overlap=True), Noting(), [EpisodeSpec(0, 0, placement=4)])
    assert used == [(False, 3)]
