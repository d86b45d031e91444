import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

from vla_rl import UserError
from vla_rl.progress import Robometer
from vla_rl.types import Clip

CLIP = Clip({"main": np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)})


def save(qwen, folder, **changes):
    """Random weights, under the names and shapes that the authors' class gives them."""
    config = tf.AutoConfig.from_pretrained(qwen)
    config.text_config.vocab_size += 5
    config.save_pretrained(folder)
    torch.manual_seed(0)
    tensors = {f"model.{name}": tensor for name, tensor in tf.Qwen3VLModel(config).state_dict().items()}
    for head, outputs in {"progress_head": 10, "success_head": 1, "preference_head": 1}.items():
        for layer, shape in {0: (16, 32), 1: (16,), 4: (outputs, 16)}.items():
            tensors |= {f"{head}.{layer}.weight": torch.randn(shape), f"{head}.{layer}.bias": torch.zeros(shape[0])}
    tensors |= {"frame_pool_attn.weight": torch.zeros(1, 32), **changes}
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")
    return {"vlm": str(folder), "processor": qwen, "device": "cpu"}


def test_progress_is_the_histograms_mean_and_success_has_its_own_head(qwen, tmp_path):
    fixed = {"progress_head.4.weight": torch.zeros(10, 16), "success_head.4.weight": torch.zeros(1, 16)}
    fixed["progress_head.4.bias"] = torch.tensor([-50.0] * 3 + [0] + [-50] * 5 + [0])
    fixed["success_head.4.bias"] = torch.tensor([np.log(3)], dtype=torch.float32)
    model = Robometer(**save(qwen, tmp_path, **fixed))
    assert model.progress(CLIP, "stack") == pytest.approx([(3 / 9 + 1) / 2] * 3)
    assert model.success(CLIP.take([0, 1]), "stack", np.zeros(2)) == pytest.approx(0.75)


def test_a_frames_answer_reads_the_instruction_and_no_later_frame(qwen, tmp_path, capsys):
    model = Robometer(**save(qwen, tmp_path))
    assert "model.template" in capsys.readouterr().err
    whole = model.progress(CLIP, "stack")
    assert model.progress(CLIP.take([0, 1]), "stack") == pytest.approx(whole[:2], abs=1e-4)
    other = model.progress(CLIP, "pour <|prog_token|>")
    assert len(other) == 3 and np.abs(other - whole).max() > 1e-3 < np.ptp(whole)


def test_a_checkpoint_without_a_head_is_refused(qwen, tmp_path):
    with pytest.raises(UserError, match=r"lacks the tensor success_head\.0\.bias"):
        Robometer(**save(qwen, tmp_path, **{"success_head.0.bias": None}))
