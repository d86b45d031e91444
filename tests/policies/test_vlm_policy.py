"""A VLM backbone, and through it what all pretrained policies share. It is SmolVLM's architecture, made tiny."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch
from contract import Contract, observe, update

from vla_rl import UserError, checkpoint
from vla_rl.cli import main
from vla_rl.policies._families import open_pretrained
from vla_rl.policies._source import Source
from vla_rl.policies._vlm import VlmPolicy
from vla_rl.types import LIBERO_ACTIONS

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LAYOUT = {"cameras": ["agentview", "wrist"], "image_size": 32, "state_size": 8, "action_spec": asdict(LIBERO_ACTIONS)}


def write_vlm(folder, seed):
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    config, sizes = AutoConfig.from_pretrained(SMOL), {"hidden_size": 16, "intermediate_size": 16}
    config.text_config.update(sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1})
    config.vision_config.update(sizes | {"num_hidden_layers": 1, "num_attention_heads": 2})
    config.text_config.head_dim = 8
    torch.manual_seed(seed)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoProcessor.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return write_vlm(tmp_path_factory.mktemp("vlm"), 0)


def new_policy(vlm, **settings):
    return open_pretrained(
        VlmPolicy, Source(str(vlm)), torch.device("cpu"), {"_layout": LAYOUT, "width": 16} | settings
    )


@pytest.mark.parametrize("settings", [{"head": "token", "lora": 2}, {"head": "flow_sde", "freeze_backbone": True}])
class TestContract(Contract):
    @pytest.fixture
    def make(self, vlm, settings):
        return lambda **more: new_policy(vlm, **settings, **more)


def test_checkpointing_and_accumulation_leave_the_gradient_alone(vlm):
    passes = []

    def gradient(microbatch, **settings):
        policy, found = new_policy(vlm, head="gaussian", **settings), []
        policy.repeated_layers()[-1].mlp.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        policy.repeated_layers()[0].mlp.fc1.weight.register_hook(found.append)
        update(policy, (1.0, -1.0, 0.5), microbatch_size=microbatch)
        return sum(found)

    torch.testing.assert_close(gradient(None), gradient(2, checkpointing=True), rtol=1e-3, atol=1e-6)
    assert sum(passes) == 1 + 2 * 2


def test_in_bfloat16_small_steps_are_kept_and_no_ratio_starts_clipped(vlm):
    policy = new_policy(vlm, head="token", dtype="bfloat16")
    weight = policy.repeated_layers()[-1].mlp.up_proj.weight
    before = weight.detach().clone()
    metrics, _ = update(policy, learning_rate=1e-6, clip_low=1e-4, clip_high=1e-4)
    assert before.dtype == torch.bfloat16 and metrics["clipped"] == 0 and metrics["ratio_gap"] > 0
    assert (weight != before.float()).float().mean() > 0.9
    (cloning := new_policy(vlm, head="residual", dtype="bfloat16")).prepare_training()
    assert {parameter.dtype for parameter in cloning.parameters()} == {torch.float32}


def test_cloning_reads_each_frame_once_and_stores_only_what_it_trained(vlm, demos, tmp_path, monkeypatch, refusal):
    pooled, frames = VlmPolicy._pooled, []
    monkeypatch.setattr(VlmPolicy, "_pooled", lambda self, x: frames.append(len(x["text"])) or pooled(self, x))
    base, cloned, rl = shutil.copytree(vlm, tmp_path / "base"), tmp_path / "cloned", tmp_path / "rl"
    frozen = ["policy.freeze_backbone=true", "policy.head=gaussian", "policy.width=16"]
    assert main(["sft", f"data={demos}", f"policy={base}", *frozen, "steps=100", f"out={cloned}"]) == 0
    assert sum(frames) == json.loads((cloned / "result.json").read_text())["frames"]

    words = ["policy.freeze_backbone=false", "policy.lora=2", "iterations=1", "algorithm.groups=1", "reward=stage"]
    words += ["algorithm.group_size=2", "env.max_steps=8", "episodes=1", "validation_episodes=1"]
    assert main(["train", f"policy={cloned}", *words, f"out={rl}"]) == 0
    stored = checkpoint.read(rl / "latest" / checkpoint.FILE)[1]
    adapters = [name for name in stored if name.startswith("vlm.")]
    assert all(".lora_" in name for name in adapters) and any(stored[name].any() for name in adapters if "_B" in name)

    policy = checkpoint.load_policy(rl)
    assert "has no place" in refusal("eval", f"policy={rl}", "policy.lora=4")
    assert "mean policy.lora" in refusal("eval", f"policy={rl}", "policy.loar=4")
    assert "vla-rl sft" in refusal("eval", f"policy={base}")
    base.rename(tmp_path / "moved")
    assert "policy.base=" in refusal("eval", f"policy={rl}")
    with pytest.raises(UserError, match="not what this policy was trained from"):
        checkpoint.load_policy(rl, base=str(write_vlm(tmp_path / "other", 1)))
    moved, obs = checkpoint.load_policy(rl, base=str(tmp_path / "moved")), observe(policy, [0])
    np.testing.assert_array_equal(moved.sample(obs, True).actions, policy.sample(obs, True).actions)


@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen"])
def test_a_tensor_that_does_not_fit_is_named(vlm, tmp_path, fault):
    from safetensors.torch import load_file, save_file

    path, name = shutil.copytree(vlm, tmp_path / "vlm") / "model.safetensors", "model.text_model.norm.weight"
    tensors = load_file(path)
    kept = tensors.pop(name)
    tensors |= {"missing": {}, "extra": {name: kept, f"{name}_2": kept.clone()}, "misshapen": {name: kept[1:]}}[fault]
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(UserError, match=rf"{fault} {name}"):
        new_policy(path.parent)


def test_a_hub_id_is_pinned_and_read_without_its_weights():
    source = Source(SMOL)
    assert len(source.revision) == 40 and sum(map(np.prod, source.shapes().values())) == 256_484_928
