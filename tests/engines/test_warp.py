"""MuJoCo Warp, on a GPU if there is one. `scripts/reproduce warp` compares all 40 standard tasks."""

import importlib
import json
from contextlib import closing

import numpy as np
import pytest
import torch

from vla_rl import UserError
from vla_rl._benchmarks._warp_parity import PIXEL_LIMIT, compare_task
from vla_rl._gpu_check import warp as gpu_check
from vla_rl.cli import main
from vla_rl.sim._engine import IDLE
from vla_rl.sim._worker import Worker
from vla_rl.sim.env import LiberoEnv

pytestmark = pytest.mark.usefixtures("current_tier")


@pytest.mark.parametrize("task", ["libero_spatial/5", "libero_object/0"])
def test_motion_verdicts_and_pixels_agree_with_the_exact_engines(task):
    with closing(Worker("vla_rl._benchmarks._warp_parity:Reference")) as reference:
        record = compare_task(reference, task, 0, 128, play=task == "libero_object/0")
    ours, exact = np.transpose(record["verdicts"])
    assert record["qpos"] < 2e-3 and record.get("success", True)  # a bowl that slid off would be centimetres away
    assert (ours == exact).all() and exact.any() and not exact.all()
    assert max(record["progress"]) < 0.01 and np.mean(record["pixels"]) < PIXEL_LIMIT


def test_rows_of_two_scenes_keep_their_own_fixtures_through_a_partial_reset(make_env):
    actions = np.random.default_rng(0).uniform(-1, 1, (2, 3, 2, 7))

    def play(engine):
        env = make_env(["libero_spatial/5", "libero_object/0"], 3, ("agentview",), image_size=64, engine=engine)
        env.reset(options={"placement": [1, 2, 3]})
        env.step(actions[0])
        env.reset(options={"placement": 4, "task": 0, "reset_mask": [False, True, False]})
        obs, *_, info = env.step(actions[1])
        return obs, info

    (ours, info), (theirs, expected) = play("warp"), play("cpu")
    assert isinstance(ours["agentview"], torch.Tensor) and isinstance(ours["state"], torch.Tensor)
    assert np.abs(expected["fixtures"][0] - expected["fixtures"][2]).max() > 1e-3
    np.testing.assert_allclose(ours["state"].cpu(), theirs["state"], atol=1e-3)
    for name in ("fixtures", "progress", "privileged", "steps"):
        np.testing.assert_allclose(np.array(list(info[name])), np.array(list(expected[name])), atol=1e-3)
    for objects, expected_objects in zip(info["objects"], expected["objects"], strict=True):
        assert list(objects) == list(expected_objects)
        np.testing.assert_allclose(list(objects.values()), list(expected_objects.values()), atol=1e-3)
    assert np.abs(ours["agentview"].cpu().numpy() - theirs["agentview"].astype(int)).mean((1, 2, 3)).max() < 6


def test_train_completes_an_update(cloned, tmp_path):
    words = ["env.engine=warp", "env.num_envs=2", "env.max_steps=8", "reward=stage", "iterations=1", "episodes=1"]
    words += ["algorithm.groups=1", "algorithm.group_size=2", "validation_episodes=1"]
    assert main(["train", f"policy={cloned}", *words, f"out={tmp_path}"]) == 0
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["updates"] > 0 and last["ratio_gap"] < 1e-4


def test_contacts_are_never_dropped_in_silence(make_env):
    env = make_env(engine="warp", max_contacts=4)
    env.reset(options={"start": 0})
    with pytest.raises(UserError, match=r"env\.max_contacts=8"):
        env.step(IDLE[None])


def test_too_many_rows_are_refused(make_env):
    with pytest.raises(UserError, match="Lower num_envs to"):
        make_env(num_envs=60_000, engine="warp")


@pytest.mark.parametrize("name", ["controller", "goals", "worlds", "engine", "cameras", "rays"])
def test_the_kernels_compile_for_cuda(name, tmp_path):
    import warp

    module = warp.get_module(importlib.import_module(f"vla_rl.sim._warp.{name}").__name__)
    (path,) = warp.compile_aot_module(module, arch=90, module_dir=tmp_path, use_ptx=True)
    assert all(f".entry {kernel.get_mangled_name()}" in path.read_text() for kernel in module.kernels.values())


def test_gpu_checks_comparison_passes_and_fails_when_warp_is_given_other_actions(monkeypatch):
    monkeypatch.setattr(gpu_check, "_ROWS", {"cpu": 2, "warp": 2})
    monkeypatch.setattr(gpu_check, "_CHUNK", 2)
    cpu = torch.device("cpu")
    assert gpu_check._compare_engines(cpu).passed

    step = LiberoEnv.step
    signs = iter([1, 1, -1, -1])  # each engine plays one chunk to compare, and one to time
    monkeypatch.setattr(LiberoEnv, "step", lambda env, actions: step(env, next(signs) * actions))
    outcome = gpu_check._compare_engines(cpu)
    assert outcome.passed is False and outcome.figures["state_error"] > 0.005
