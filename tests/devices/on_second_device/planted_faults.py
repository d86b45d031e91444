"""Each of gpu-check's checks fails when the fault that it looks for is planted."""

import dataclasses
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vla_rl._gpu_check import hardware, models, policy_checks, ranks, worker
from vla_rl.algorithms import GRPO
from vla_rl.policies import Mini


@pytest.fixture
def run(scratch, device):
    def run_check(name):
        worker._policy_checks.cache_clear()
        return worker.run_check(name, scratch, device)

    return run_check


def assert_fails(outcome, words):
    assert outcome.passed is False
    assert words in outcome.detail


def test_a_gpu_that_torch_cannot_use(run, monkeypatch):
    monkeypatch.setattr(hardware, "gpu_problem", lambda: "The driver is too old.")
    assert_fails(run("device"), "The driver is too old.")


def test_a_device_that_multiplies_wrongly(run, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.matmul(b if a.is_cpu else b.T))
    assert_fails(run("device"), "is off by")


def test_a_tensor_that_is_left_on_the_host(run, monkeypatch):
    monkeypatch.setattr(Mini, "on_device", lambda self, array: torch.as_tensor(array))
    outcome = run("mini.ratios_start_at_1")
    assert_fails(outcome, "same device")
    assert "Traceback" in outcome.figures["traceback"]


@pytest.mark.parametrize("model", ["mini", "openvla_chunk"])
def test_frames_whose_colours_are_swapped_on_the_device(run, small, device, monkeypatch, model):
    family = type(small(model).open(device))
    prepare = family.prepare_inputs

    def swapped(policy, obs):
        if not next(policy.parameters()).is_cpu:
            obs = dataclasses.replace(obs, images={name: np.roll(each, 1, -1) for name, each in obs.images.items()})
        return prepare(policy, obs)

    assert run(f"{model}.agrees_with_cpu").passed
    monkeypatch.setattr(family, "prepare_inputs", swapped)
    assert_fails(run(f"{model}.agrees_with_cpu"), "differs from the CPU")


@pytest.mark.parametrize("model", ["mini", "vlm"])  # in bfloat16, the update's own ratios would hide this
def test_scoring_at_another_temperature_than_drawing(run, small, device, monkeypatch, model):
    family = type(small(model).open(device))
    score = family.score

    def hotter(policy, trace):
        with monkeypatch.context() as patch:
            patch.setattr(policy, "temperature", 1.6)
            return score(policy, trace)

    monkeypatch.setattr(family, "score", hotter)
    assert_fails(run(f"{model}.ratios_start_at_1"), "KL divergence")


@pytest.mark.parametrize("factor", [-1, 0])
def test_an_update_that_goes_the_wrong_way_or_nowhere(run, monkeypatch, factor):
    update = GRPO.update

    def wrong(algorithm, episodes, advantages, rng):
        return update(algorithm, episodes, [factor * advantage for advantage in advantages], rng)

    monkeypatch.setattr(GRPO, "update", wrong)
    assert_fails(run("mini.updates"), "moved log-probabilities")


def test_trained_weights_that_are_rounded_on_loading(run, monkeypatch):
    load = models.load_policy
    monkeypatch.setattr(models, "load_policy", lambda *args, **kwargs: load(*args, **kwargs).bfloat16().float())
    assert_fails(run("mini.save_and_load"), "differ by")


def test_an_update_that_does_not_catch_running_out_of_memory(run, monkeypatch):
    score = Mini.score

    def uncaught(policy, trace):
        try:
            return score(policy, trace)
        except torch.OutOfMemoryError:
            raise RuntimeError("no room") from None

    assert run("mini.out_of_memory").passed
    monkeypatch.setattr(Mini, "score", uncaught)
    assert_fails(run("mini.out_of_memory"), "no room")


@pytest.mark.parametrize(("plain", "passed"), [(10.0, True), (30.0, False)])
def test_acting_that_is_slower_than_the_plain_loop(plain, passed):
    rates = {"acting": 10.0, "plain_acting": plain, "update": 5.0, "plain_update": 5.0}
    speeds = {name: hardware.Speed(rate, rate, rate, 1.0) for name, rate in rates.items()}
    assert policy_checks.compare_speeds(speeds).passed is passed


def test_ranks_that_do_not_sum_their_gradients(run, small, monkeypatch):
    """Ranks are slow to start, so this process saves what they would: the copied ones use only one rank's episodes."""
    advantages_of = ranks.advantages_of

    def job(command, **options):
        monkeypatch.setattr(ranks, "advantages_of", lambda episodes: np.maximum(advantages_of(episodes), 0))
        ranks._train(small("oft"), torch.device("cpu"), "copied")
        scratch = small("oft").scratch
        shutil.copytree(scratch / "trained-alone", scratch / "trained-sharded", dirs_exist_ok=True)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(ranks, "subprocess", SimpleNamespace(run=job, DEVNULL=None))
    outcome = run("ranks")
    assert_fails(outcome, "differ from one process")
    assert outcome.figures["sharded_error"] == 0
