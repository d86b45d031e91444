"""Q critics and progress models are fitted on the second device, and judge there as on the CPU."""

import contextlib

import numpy as np
import pytest
import torch
import transformers

from vla_rl import Unusable
from vla_rl._gpu_check import vlm
from vla_rl._gpu_check.models import observe
from vla_rl.assess import fit
from vla_rl.critic import train_critic
from vla_rl.critics import QCritic
from vla_rl.policies import Mini
from vla_rl.progress import GVL, VLAC, Dopamine, LatentDistance, PairwiseCritic, TOPReward
from vla_rl.types import Clip, Example

INSTRUCTION = "pick up the alphabet soup and place it in the basket"
TOWER = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODERS = {
    "images": transformers.Dinov2Config(**TOWER, image_size=32, patch_size=16),
    "videos": transformers.VJEPA2Config(**TOWER, crop_size=32, frames_per_clip=2, pred_num_hidden_layers=1),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Small random encoders, and a VLM."""
    folders = {name: tmp_path_factory.mktemp(name) for name in (*ENCODERS, "vlm")}
    torch.manual_seed(0)
    for name, config in ENCODERS.items():
        transformers.AutoModel.from_config(config).save_pretrained(folders[name])
    vlm.write(folders["vlm"], full_size=False)
    return {name: str(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def clip():
    own, other = np.random.default_rng(0).integers(256, size=(2, 2, 32, 32, 3), dtype=np.uint8)
    return Clip({"agentview": own}, (Example(Clip({"agentview": other}), INSTRUCTION, np.array([0.0, 1.0])),))


@pytest.mark.parametrize("method", ["calql", "iql", "deas"])
def test_a_q_critic(recorded, device, tmp_path, method):
    policy = Mini([INSTRUCTION], image_size=32, width=16).to(device)
    train_critic(policy, recorded, tmp_path, method=method, steps=2)
    obs = observe(policy, [0, 1])
    chunks = policy.candidates(obs, 3)
    found, expected = (QCritic.load(tmp_path, place).q(obs, chunks) for place in (str(device), "cpu"))
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("reader", "tolerance"), [("encoder", 1e-5), ("vlm", 0.05)])
def test_a_pairwise_critic(recorded, folders, clip, device, tmp_path, reader, tolerance):
    folder = folders["vlm" if reader == "vlm" else "images"]
    fit(recorded, tmp_path, cameras=["agentview"], steps=2, device=str(device), **{reader: folder})
    on_device, on_cpu = (PairwiseCritic.load(tmp_path, place) for place in (str(device), "cpu"))
    progress = on_cpu.progress(clip, INSTRUCTION)
    np.testing.assert_allclose(on_device.progress(clip, INSTRUCTION), progress, atol=tolerance)
    success = on_cpu.success(clip, INSTRUCTION, progress)
    assert on_device.success(clip, INSTRUCTION, progress) == pytest.approx(success, abs=tolerance)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_latent_distance(folders, clip, device, encoder):
    on_device, on_cpu = (LatentDistance(folders[encoder], device=place) for place in (str(device), "cpu"))
    np.testing.assert_allclose(on_device.progress(clip, INSTRUCTION), on_cpu.progress(clip, INSTRUCTION), atol=1e-4)
    np.testing.assert_allclose(on_device.embed(clip), on_cpu.embed(clip), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (GVL, {"max_tokens": 2, "temperature": 1.0}),
        (TOPReward, {}),
        (VLAC, {"soft": True}),
        (Dopamine, {"max_tokens": 2, "mode": "forward"}),
    ],
)
def test_a_vlm_answers(folders, clip, device, tmp_path, monkeypatch, kind, settings):
    """A random VLM's answers mean nothing, but it must read the prompt and give them."""
    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path))
    model = kind(vlm=folders["vlm"], device=str(device), **settings)
    with contextlib.suppress(Unusable):
        model.progress(clip, INSTRUCTION)
    assert model.usage["completion_tokens"] > 0
