"""LIBERO under gymnasium's own checker and wrappers."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
import stable_baselines3
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import vector

from vla_rl import UserError
from vla_rl.sim.cameras import Cameras


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize(
    "settings", [{"image_size": 16}, {"image_size": (16, 24), "depth": True, "segmentation": True}]
)
def test_check_env(settings):
    with closing(gymnasium.make("vla_rl/Libero-v0", tasks="libero_object/0", **settings)) as env:
        check_env(env.unwrapped)


class PayForRising(gymnasium.Wrapper):
    """A task that a few hundred steps can teach."""

    def reset(self, **options):
        obs, info = super().reset(**options)
        self.height = obs["state"][2]
        return obs, info

    def step(self, action):
        obs, _, *rest = super().step(action)
        rise, self.height = obs["state"][2] - self.height, obs["state"][2]
        return obs, 100 * float(rise), *rest


def test_stable_baselines3_learns_to_raise_the_hand():
    settings = {"tasks": "libero_object/0", "cameras": ["agentview"], "image_size": 36, "max_steps": 32}
    with closing(PayForRising(gymnasium.make("vla_rl/Libero-v0", **settings))) as env:
        ppo = stable_baselines3.PPO("MultiInputPolicy", env, n_steps=128, gamma=0.7, learning_rate=1e-3, seed=0)
        ppo.learn(640)
        obs, _ = env.reset(seed=1)
        start = env.height
        for _ in range(16):
            obs, *_ = env.step(ppo.predict(obs, deterministic=True)[0])
    assert env.height - start > 0.05  # metres; an untrained PPO's mean action is near 0


def test_autoreset_under_the_standard_wrappers(make_env):
    env = make_env(num_envs=2, max_steps=3, autoreset=True, render_mode="rgb_array")
    statistics = vector.RecordEpisodeStatistics(env)
    wrapped = vector.DictInfoToList(vector.NormalizeObservation(vector.FlattenObservation(statistics)))
    _, first = wrapped.reset(seed=0)
    infos = [wrapped.step(np.zeros((2, 7)))[4] for _ in range(8)]
    assert list(statistics.length_queue) == [3] * 4
    assert [info[1]["steps"] for info in infos] == [1, 1, 1, 0] * 2
    assert not np.array_equal(infos[3][0]["sim_state"], first[0]["sim_state"])
    assert [frame.shape for frame in wrapped.render()] == [(256, 256, 3)] * 2


def test_depth_intrinsics_and_pose_put_pixels_on_their_object(make_env):
    env = Cameras(make_env(), ["agentview", "wrist"], (96, 128), depth=True, segmentation=True)
    obs, info = env.reset(options={"start": 0})
    rows, columns = np.nonzero(obs["agentview_segmentation"][0] == env.instances()["basket_1"])
    rays = np.linalg.solve(env.intrinsics("agentview")[0], [columns + 0.5, rows + 0.5, np.ones(len(rows))])
    pose = env.pose("agentview")[0]
    points = (pose[:3, :3] @ (rays * obs["agentview_depth"][0, rows, columns])).T + pose[:3, 3]
    assert len(points) > 10
    assert np.median(np.linalg.norm(points - info["objects"][0]["basket_1"][:3], axis=1)) < 0.15
    assert obs in env.observation_space
    with pytest.raises(UserError, match="Did you mean frontview"):
        Cameras(make_env(), "front_view")
