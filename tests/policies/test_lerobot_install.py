"""What holds without lerobot."""

import importlib.metadata
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from vla_rl.policies._lerobot.libero import trained_suites
from vla_rl.policies._lerobot.resize import resize_bilinear
from vla_rl.policies._source import Source


def test_without_lerobot_a_checkpoint_is_described_and_the_install_command_named(tmp_path, refusal, monkeypatch):
    def missing(name, version=importlib.metadata.version):
        if name == "lerobot":
            raise importlib.metadata.PackageNotFoundError(name)
        return version(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    (tmp_path / "config.json").write_text('{"type": "pi05"}')
    save_file({"a": torch.ones(40, 50), "b": torch.ones(3)}, tmp_path / "model.safetensors")
    message = refusal("inspect", f"policy={tmp_path}")
    assert "pi0.5 checkpoint with 2,003 parameters" in message and "scripts/setup-lerobot" in message


@pytest.mark.parametrize(
    ("dataset", "suites"),
    [
        ({"repo_id": "HuggingFaceVLA/libero"}, []),
        ({"repo_id": "lerobot/libero_10_image"}, ["libero_10"]),
        ({"repo_id": "lab/LIBERO-Spatial-Long"}, ["libero_spatial", "libero_10"]),
        ({"repo_id": "lab/libero_100"}, []),
        (None, []),
    ],
)
def test_suites_are_read_from_the_training_datasets_name(tmp_path, dataset, suites):
    (tmp_path / "train_config.json").write_text(json.dumps({"dataset": dataset}))
    assert trained_suites(Source(str(tmp_path))) == suites


@pytest.mark.parametrize(
    ("shape", "size"), [((256, 256), (224, 224)), ((64, 64), (224, 224)), ((480, 640), (168, 224))]
)
def test_frames_are_resized_exactly_as_pil_does(shape, size):
    """Proportions are kept, as in padding. Where they are not, the order of PIL's two passes depends on its version."""
    frame = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    frame[:9] = 255
    wanted = np.array(Image.fromarray(frame).resize(size[::-1], Image.BILINEAR))
    np.testing.assert_array_equal(resize_bilinear(torch.tensor(frame), *size), wanted)
