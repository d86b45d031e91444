"""A GPU that torch cannot use is named, with its remedy. nvidia-smi is a script of the test's own."""

import json
from types import SimpleNamespace

import pytest
import torch

from vla_rl import UserError
from vla_rl._nn import devices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(answer, cuda):
        tool = tmp_path / "nvidia-smi"
        tool.write_text(f"#!/bin/sh\necho '{answer}'\n")
        tool.chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "gpu_problem", devices.gpu_problem.__wrapped__)
    devices._warn_once.cache_clear()
    return set_up


@pytest.mark.parametrize(
    ("answer", "cuda", "words"),
    [
        ("NVIDIA A100, 535.104.05", "13.0", r"A100 has NVIDIA driver 535\.104\.05.*needs 580.*whl/cu126"),
        ("NVIDIA A100, 470.1", "12.6", r"needs 525 or later\. Update the driver\."),
        ("NVIDIA A100, 580.1", None, "built without CUDA"),
        ("NVIDIA A100, 580.1", "13.0", "--gpus"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", "Restart"),
    ],
)
def test_an_unusable_gpu_stops_a_large_model_and_warns_for_a_small_one(machine, capsys, answer, cuda, words):
    machine(answer, cuda)
    assert devices.resolve_device("auto").type == "cpu"
    assert "models run on the CPU" in capsys.readouterr().err
    devices.check_large_model("auto", 10**6, "mini")
    devices.check_large_model("cpu", 7 * 10**9, "openvla")
    with pytest.raises(UserError, match=f"7.0 billion.*{words}.*device=cpu"):
        devices.check_large_model("auto", 7 * 10**9, "openvla")
    with pytest.raises(UserError, match=words):
        devices.describe_gpus()


def test_without_a_gpu_only_a_large_model_is_warned_of(machine, capsys):
    devices.check_large_model("auto", 10**6, "mini")
    assert capsys.readouterr().err == ""
    devices.check_large_model("auto", 7 * 10**9, "openvla")
    assert "no GPU was found" in capsys.readouterr().err


@pytest.mark.parametrize(("major", "words"), [(6, "too old"), (8, "None"), (12, "too new")])
def test_a_gpu_that_torch_has_no_kernels_for_is_named(machine, monkeypatch, major, words):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="X", major=major, minor=1))
    assert words in str(devices.gpu_problem())


@pytest.mark.parametrize("name", ["meta", "gpu", "cuda:99", None])
def test_a_device_that_cannot_compute_is_refused(name):
    with pytest.raises(UserError, match=r"not available|holds no weights"):
        devices.resolve_device(name)


def test_a_placement_is_plain_json():
    placement = json.loads(json.dumps(devices.describe_placement(torch.nn.Linear(1000, 1000, False).bfloat16())))
    assert devices.placement_in_words(placement) == "cpu; 2 MB of weights in bfloat16"
