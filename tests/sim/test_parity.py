"""A sample of `scripts/reproduce parity`, and what it leaves out."""

import os
import signal
from contextlib import ExitStack, closing

import numpy as np
import pytest

from vla_rl._benchmarks._parity import compare_episode, compare_tasks, random_actions
from vla_rl.sim._scenes.assets import ensure_assets
from vla_rl.sim.probes import ProbedEnv
from vla_rl.sim.tasks import resolve_tasks
from vla_rl.types import EpisodeSpec

CAMERAS = ("agentview", "wrist")


@pytest.fixture
def make_pair():
    """Make one-row environments of both engines, closed after the test."""
    with ExitStack() as stack:

        def make(tasks, cameras=(), **settings):
            envs = (ProbedEnv(1, tasks, cameras, engine=engine, **settings) for engine in ("cpu", "official"))
            return [stack.enter_context(closing(env)) for env in envs]

        yield make


def check(record):
    assert record["fixtures"] < 1e-12 and record["early"] < 1e-6, record
    assert record["ours"] == record["official"] and not record["disputed"], record


def test_states_and_verdicts_equal_the_official_ones():
    """Between them, the tasks have every predicate but Turnoff, drawers that start open, and objects on others."""
    tasks = ["libero_spatial/4", "libero_spatial/5", "libero_object/0", "libero_goal/0", "libero_10/2", "libero_90/0"]
    for records in compare_tasks(resolve_tasks(tasks), seed=0):
        for record in records:
            check(record)
        assert min(record["end"] for record in records) < 1e-4, records
        assert records[-1]["official"], "the expert's actions should solve the task in the official simulator too"


def test_start_seed_draw_and_object_poses_mean_what_they_do_in_libero(make_env, run_python, tmp_path):
    """Against LIBERO driven directly, without our official engine in between."""
    code = """
import sys, numpy as np
from pathlib import Path
from vla_rl.sim._official import libero as helpers
helpers.import_libero(Path(sys.argv[1]), opengl=False)
import libero.libero
from libero.libero.benchmark import get_benchmark
from libero.libero.envs.env_wrapper import ControlEnv
task, root = get_benchmark("libero_spatial")().get_task(4), Path(libero.libero.__file__).parent
bddl = str(root / "bddl_files/libero_spatial" / task.bddl_file)
env = ControlEnv(bddl, use_camera_obs=False, has_offscreen_renderer=False)
env.seed(7)
for _ in range(4):
    env.reset()
env.set_init_state(helpers.read_starts(root / "init_files/libero_spatial" / task.init_states_file)[11])
for action in [[0, 0, 0, 0, 0, 0, -1]] * 10 + [[0.5, -0.5, -1, 0.2, 0, 0, 1]] * 5:
    obs = env.step(action)[0]
env.sim.forward()
poses = {name: np.r_[env.sim.data.xpos[body], env.sim.data.xquat[body]] for name, body in env.env.obj_body_id.items()}
arm = {"hand": obs["robot0_eef_pos"], "fingers": obs["robot0_gripper_qpos"]}
np.savez(sys.argv[2], state=env.get_sim_state(), names=list(poses), poses=list(poses.values()), **arm)
"""
    run_python(code, ensure_assets(), tmp_path / "official.npz")
    official = np.load(tmp_path / "official.npz")
    env = make_env("libero_spatial/4")
    env.reset(seed=7, options={"start": [11], "draw": [3]})
    obs, *_, info = env.step(np.tile([0.5, -0.5, -1, 0.2, 0, 0, 1], (1, 5, 1)))
    np.testing.assert_allclose(info["sim_state"][0], official["state"], atol=1e-6)
    np.testing.assert_allclose(
        obs["state"][0, [0, 1, 2, 6, 7]], np.r_[official["hand"], official["fingers"]], atol=1e-6
    )
    (objects,) = info["objects"]
    assert set(objects) == set(official["names"]) > {"akita_black_bowl_1", "wooden_cabinet_1", "flat_stove_1"}
    np.testing.assert_allclose([objects[name] for name in official["names"]], official["poses"], atol=1e-6)


def test_spatial_5_settles_with_its_bowl_on_the_ramekin(make_env):
    """Later MuJoCo versions drop it on the rim instead."""
    env = make_env("libero_spatial/5", 50)
    states, objects = np.array(env.reset(options={"start": range(50)})[1]["sim_state"]), env._bundles[0].meta["objects"]
    bowl, ramekin = (
        states[:, 1 + objects[name]["qpos"] :][:, :7]
        for name in ("akita_black_bowl_1", "glazed_rim_porcelain_ramekin_1")
    )
    assert np.linalg.norm(bowl[:, :2] - ramekin[:, :2], axis=1).max() < 0.03
    assert (bowl[:, 2] > ramekin[:, 2]).all()


def test_a_users_task_with_a_shift(make_pair, data_dir):
    task = data_dir / "libero-teleop" / "test.bddl"
    ours, official = make_pair([task], shift={"cookies_1": [0.0, -0.02]})
    check(compare_episode(ours, official, EpisodeSpec(0, 0, placement=3), random_actions(np.random.default_rng(0), 40)))


def test_a_killed_official_process_is_replaced_and_its_episode_replayed(make_env):
    ours, official = make_env(), make_env(engine="official")
    actions = random_actions(np.random.default_rng(1), 10)[None]
    for env in (ours, official):
        env.reset(options={"start": 2})
        env.step(actions)
    os.kill(official._engine.rows[0]._worker.pid, signal.SIGKILL)
    (own, *_, own_info), (theirs, *_, their_info) = ours.step(actions), official.step(actions)
    np.testing.assert_allclose(their_info["sim_state"][0], own_info["sim_state"][0], atol=1e-6)
    np.testing.assert_allclose(theirs["state"], own["state"], atol=1e-6)
    for name, pose in own_info["objects"][0].items():
        np.testing.assert_allclose(their_info["objects"][0][name], pose, atol=1e-6)


@pytest.mark.parametrize(
    ("tasks", "perturb"),
    [
        (["libero_spatial/0", "libero_object/0", "libero_10/0"], ()),
        (["libero_goal/0"], ("layout", "camera", "lighting", "arm", "textures")),
    ],
)
def test_pixels_equal_the_official_ones(make_pair, opengl, tasks, perturb):
    ours, official = make_pair(tasks, CAMERAS, perturb=perturb)
    actions = random_actions(np.random.default_rng(2), 40)
    for index, task in enumerate(tasks):
        record = compare_episode(ours, official, EpisodeSpec(index, 0, start=1), actions)
        check(record)
        assert len(record["pixels"]) >= 4 and np.mean(record["pixels"]) <= 2 and max(record["pixels"]) <= 5, task
