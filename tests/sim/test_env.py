import gc
from dataclasses import replace

import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode

from vla_rl import UserError
from vla_rl.rollout import collect
from vla_rl.sim._cpu.row import _settled_official
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import RESERVED_PLACEMENTS, EpisodeSpec

CAMERAS = ("agentview", "wrist")
MIXED = ["libero_spatial/0", "libero_object/0", "libero_goal/0"]
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (12, 7))


def batch(env, actions=ACTIONS):
    return np.broadcast_to(actions, (env.num_envs, *actions.shape))


def test_the_documented_interface(make_env):
    env = make_env(MIXED, 4, CAMERAS, image_size=48)
    obs, info = env.reset(seed=0, options={"start": [0, 1, 2, 3]})
    assert env.metadata["autoreset_mode"] == AutoresetMode.DISABLED
    assert env.observation_space.contains(obs) and env.observation_space.contains(env.observation_space.sample())
    assert obs["wrist"].shape == (4, 48, 48, 3) and obs["state"].shape == (4, 8)
    assert [len(state) for state in info["sim_state"]] == [92, 110, 79, 92]
    assert info["instruction"][1] == "pick up the alphabet soup and place it in the basket"
    _, reward, terminated, truncated, info = env.step(env.action_space.sample())
    assert reward.tolist() == [0] * 4 and not terminated.any() and not truncated.any()
    assert info["steps"].tolist() == [1] * 4
    assert info["sim_state"][0][0] == pytest.approx(11 / 20)  # ten idle steps and this one, at 20 Hz


def test_an_episode_is_the_same_at_any_batch_size_row_thread_count_and_history(make_env):
    def run(env, row):
        others = np.arange(env.num_envs) != row
        task, start = np.where(others, np.arange(env.num_envs) % 3, 0), np.where(others, 9, 3)
        _settled_official.cache_clear()
        env.reset(seed=5, options={"task": task, "start": start, "draw": start})
        obs, *_, info = env.step(batch(env) * np.where(others, -1, 1)[:, None, None])
        return [obs["agentview"][row], obs["wrist"][row], obs["state"][row], info["sim_state"][row]]

    alone = run(make_env(MIXED, 1, CAMERAS, image_size=32), 0)
    crowded = make_env(MIXED, 7, CAMERAS, image_size=32, threads=3)
    for row in (5, 2):  # the second run has the first as its history
        for expected, found in zip(alone, run(crowded, row), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_each_row_has_the_object_poses_of_its_own_task_and_moment(make_env):
    env = make_env(MIXED[:2], 2)
    before = env.reset(options={"placement": 0})[1]["objects"]
    assert "plate_1" in before[0] and "plate_1" not in before[1]
    (episode,) = collect(env, ScriptedExpert(), [EpisodeSpec(1, 0, placement=0)])
    env.reset(options={"task": [0, 1], "placement": 0})
    after = env.step(batch(env, episode.executed), rows=[1])[4]["objects"]
    np.testing.assert_array_equal(after[0]["plate_1"], before[0]["plate_1"])
    gaps = [np.linalg.norm((poses["alphabet_soup_1"] - poses["basket_1"])[:2]) for poses in (before[1], after[1])]
    assert gaps[0] > 0.3 and gaps[1] < 0.08


def test_a_chunk_equals_its_steps(make_env):
    env = make_env("libero_spatial/0")
    env.reset(options={"placement": 1})
    chunked = env.step(batch(env))[4]["sim_state"][0]
    env.reset(options={"placement": 1})
    stepped = [env.step(action[None])[4]["sim_state"][0] for action in ACTIONS][-1]
    np.testing.assert_array_equal(chunked, stepped)


def test_success_pays_once_and_the_row_then_holds_still(make_env):
    env = make_env()
    (episode,) = collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, placement=0)])
    env.reset(options={"placement": 0})
    _, reward, terminated, truncated, info = env.step(np.concatenate([episode.executed, ACTIONS])[None])
    assert (reward[0], terminated[0], truncated[0], info["steps"][0]) == (1, True, False, len(episode.executed))
    _, reward, terminated, _, later = env.step(batch(env))
    assert (reward[0], terminated[0], later["steps"][0], later["success"][0]) == (0, True, 0, True)
    np.testing.assert_array_equal(later["sim_state"][0], info["sim_state"][0])


def test_the_step_limit_cuts_a_chunk_and_a_mask_resets_only_its_rows(make_env):
    env = make_env(num_envs=2, max_steps=5)
    env.reset(seed=0)
    *_, truncated, ended = env.step(batch(env))
    assert truncated.all() and ended["steps"].tolist() == [5, 5]
    env.reset(options={"reset_mask": np.array([False, True])})
    *_, truncated, info = env.step(batch(env, ACTIONS[:2]))
    assert truncated.tolist() == [True, False] and info["steps"].tolist() == [0, 2]
    np.testing.assert_array_equal(info["sim_state"][0], ended["sim_state"][0])


def test_official_fresh_and_reserved_starts_are_all_distinct(make_env):
    env = make_env(num_envs=50)
    sets = [{"start": range(50)}, {}, {"placement": RESERVED_PLACEMENTS + np.arange(50)}, {"placement": range(50)}]
    states = [state for options in sets for state in env.reset(seed=0, options=options)[1]["sim_state"]]
    assert len({state.tobytes() for state in states}) == 200


def test_equal_placements_give_equal_scenes_whatever_the_seed(make_env):
    env = make_env("libero_spatial/0", 2)
    first, second = (env.reset(seed=seed, options={"placement": [7, 7]})[1] for seed in (0, 1))
    for key in ("sim_state", "fixtures"):
        assert len({row.tobytes() for row in first[key] + second[key]}) == 1


def test_fresh_placements_are_spread_like_the_official_starts(make_env):
    env = make_env("libero_spatial/0", 50)
    official, fresh = (
        np.array(env.reset(seed=0, options=o)[1]["sim_state"])[:, 1:45] for o in ({"start": range(50)}, {})
    )
    for quantile in (0.25, 0.5, 0.75):
        np.testing.assert_allclose(np.quantile(fresh, quantile, 0), np.quantile(official, quantile, 0), atol=0.015)


def test_memory_is_flat_over_a_thousand_resets(make_env):
    env = make_env(num_envs=10, cameras=CAMERAS, image_size=32)

    def resident_after(rounds):
        for _ in range(rounds):
            env.reset()
            for _ in range(9):  # known starts, which need no settling
                env.reset(options={"start": range(10)})
        gc.collect()
        return psutil.Process().memory_info().rss

    env.reset(seed=0)
    before = resident_after(3)
    assert resident_after(10) - before < 4e6  # one simulator takes 3 MB, and one reset's frames 6 kB


def test_a_reset_builds_no_model_and_a_known_start_runs_no_physics(make_env, monkeypatch):
    env = make_env("libero_spatial/0", threads=1)
    settled = env.reset(options={"start": 3})[1]["sim_state"][0]
    monkeypatch.setattr("vla_rl.sim._scenes.physics.Simulator", None)
    assert not np.array_equal(env.reset(seed=99)[1]["sim_state"][0], settled)
    monkeypatch.setattr("vla_rl.sim._cpu.row._stepper_of", None)
    np.testing.assert_array_equal(env.reset(options={"start": 3})[1]["sim_state"][0], settled)


def test_a_diverged_row_ends_as_a_failure_and_harms_no_other(make_env):
    env = make_env(num_envs=2, threads=1)
    env.reset(options={"placement": 0})
    healthy = env.step(batch(env))[4]["sim_state"][1]
    env.reset(options={"placement": 0})
    row = env._engine.rows[0]
    row.snapshot = replace(row.snapshot, qvel=np.full_like(row.snapshot.qvel, 1e9))
    obs, reward, terminated, truncated, info = env.step(batch(env))
    assert info["diverged"].tolist() == truncated.tolist() == [True, False]
    assert not (reward.any() or terminated.any() or info["success"].any())
    assert np.isfinite(obs["state"]).all()
    np.testing.assert_array_equal(info["sim_state"][1], healthy)
    assert not env.reset()[1]["diverged"].any()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros((2, 6)), r"shape \[2, 7\]"),
        (np.zeros(7), "shape"),
        (np.zeros((3, 7)), "shape"),
        (np.zeros((2, 0, 7)), "shape"),
        ([[0] * 7, [0] * 6], "array of numbers"),
        (np.array([[0] * 7, [np.nan] * 7]), "row 1 holds NaN"),
        (np.full((2, 3, 7), np.inf), "infinity"),
    ],
)
def test_bad_actions_move_nothing(make_env, actions, message):
    env = make_env(num_envs=2)
    env.reset(seed=0)
    with pytest.raises(UserError, match=message):
        env.step(actions)
    assert [state[0] for state in env.step(np.zeros((2, 7)))[4]["sim_state"]] == pytest.approx([0.55, 0.55])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": [0, 50]}, "start must be a whole number from 0 to 49, not 50"),
        ({"start": [-1, 0]}, "from 0 to 49"),
        ({"start": [0.5, 0]}, "whole number"),
        ({"start": [0]}, "one entry for each of 2 rows"),
        ({"start": 0, "placement": 0}, "not both"),
        ({"draw": 1}, "Give start"),
        ({"strat": 0}, "Did you mean start"),
        ({"task": 1}, "from 0 to 0"),
        ({"task": "libero_goal/0"}, "task of this environment"),
        ({"reset_mask": [True, False]}, "first reset"),
    ],
)
def test_bad_reset_options(make_env, options, message):
    with pytest.raises(UserError, match=message):
        make_env(num_envs=2).reset(options=options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tasks": "libero_spacial/0"}, "Did you mean libero_spatial/0"),
        ({"tasks": "libero_goal/10"}, "tasks 0 to 9"),
        ({"tasks": []}, "at least one task"),
        ({"cameras": ["wirst"]}, "Did you mean wrist"),
        ({"engine": "gpu"}, "Unknown engine"),
        ({"engine": "warp"}, "Run scripts/setup-warp"),
        ({"max_contacts": 64}, "Only engine=warp"),
        ({"image_size": 5000}, "from 16 to 1024"),
        ({"image_size": None}, "whole numbers, not None"),
        ({"overlap": True}, "Raise num_envs"),
        ({"shift": "0.1,0"}, r"A shift is \[x, y\]"),
        ({"shift": 0.1}, r"A shift is \[x, y\]"),
        ({"shift": [[0.1], [0, 0]]}, "must be a number"),
        ({"shift": {"milk_1": None}}, r"A shift is \[x, y\]"),
        ({"perturb": True}, "perturb must be a name or a list"),
        ({"cameras": 1}, "cameras must be a name or a list"),
        ({"max_steps": 10**30}, "max_steps must be a whole number from 1 to"),
        ({"num_envs": 10**7, "cameras": CAMERAS}, "GB of memory.*Lower num_envs"),
        ({"num_envs": 10**4, "engine": "official"}, "GB of memory"),
    ],
)
def test_bad_arguments(make_env, arguments, message):
    with pytest.raises(UserError, match=message):
        make_env(**arguments)


def test_the_simulator_needs_neither_torch_nor_libero_nor_opengl_in_the_process(run_python, make_env):
    make_env()
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "libero", "robosuite", "OpenGL", "cv2"]))  # importing them now fails
import gymnasium, vla_rl
env = gymnasium.make_vec("vla_rl/Libero-v0", tasks=["libero_object/0"], image_size=32)
print(env.reset()[0]["agentview"].std())
"""
    assert float(run_python(code)) > 10
