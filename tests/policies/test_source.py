"""Published checkpoints, by hub id and from a cache."""

import os

import pytest

from vla_rl import UserError
from vla_rl.policies import Source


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
