"""Published checkpoints, by hub id and from a cache."""

import os

import pytest
import torch

from vla_rl import UserError
from vla_rl.checkpoint import load_policy, save_policy
from vla_rl.policies import Mini, Source


def test_offline_a_hub_id_opens_from_files_that_were_fetched_by_commit(tmp_path, monkeypatch):
    """Such a cache has snapshots, and no refs/main."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for time, commit in enumerate(["b" * 40, "a" * 40]):
        snapshot = tmp_path / "models--some--policy" / "snapshots" / commit
        snapshot.mkdir(parents=True)
        (snapshot / "config.json").write_text(f'{{"time": {time}}}')
        os.utime(snapshot, (time, time))

    assert Source("some/policy").config() == {"time": 1}
    assert Source("some/policy", "b" * 40).config() == {"time": 0}
    with pytest.raises(UserError, match="the hub did not serve it"):
        Source("some/policy", "c" * 40)


def test_a_checkpoints_folder_loads_by_hub_id_as_it_is(tmp_path, monkeypatch):
    """The hub's cache stands in for the hub: it holds the folder's files under a commit."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    policy = Mini(["lift"], cameras=(), width=8, _text_vectors=torch.randn(1, 4))
    save_policy(policy, tmp_path / "models--some--policy" / "snapshots" / ("a" * 40))
    assert Source("some/policy").files == ["README.md", "policy.safetensors"]
    torch.testing.assert_close(load_policy("some/policy").state_dict(), policy.state_dict(), rtol=0, atol=0)
