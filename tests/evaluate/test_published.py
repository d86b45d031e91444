"""The commands that an owner of a published checkpoint runs."""

import json

import numpy as np
import openvla_tiny
import pytest
from safetensors.torch import load_file, save_file

from vla_rl._support.stats import tally
from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
from vla_rl.evaluate._published import describe_published, published_score


@pytest.fixture
def folder(tmp_path):
    openvla_tiny.write(path := tmp_path / "openvla-7b-finetuned-libero-object", "openvla")
    return path


def test_inspect_counts_the_weights_and_refuses_tensors_that_do_not_fit(folder, tmp_path, refusal):
    shards = sorted(folder.glob("*.safetensors"))
    count = sum(tensor.numel() for shard in shards for tensor in load_file(shard).values())
    assert main(["inspect", f"policy={folder}", f"out={tmp_path / 'out'}"]) == 0
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert result["checkpoint_parameters"] == count and result["tensors"] == "names and shapes fit"
    assert result["gigabytes"]["training as set"] > 3 * result["gigabytes"]["acting"]
    name, tensor = (tensors := load_file(shards[-1])).popitem()
    save_file(tensors | {name: tensor[None]}, shards[-1])
    assert name in refusal("inspect", f"policy={folder}")


def test_only_an_untouched_checkpoint_on_a_whole_suite_meets_its_published_score(folder):
    def compare(policy, successes=440, tasks=10, official=True):
        result = tally(np.arange(500) < successes) | {"tasks": {f"libero_object/{task}": {} for task in range(tasks)}}
        result["protocol"] = {"libero_score": official, "protocol": "openvla"}
        published = published_score(policy, result)
        return published and describe_published(published, result)

    policy = load_policy(folder)
    assert "88.4%" in compare(policy) and "inside" in compare(policy) and "outside" in compare(policy, 340)
    assert compare(policy, tasks=9) is None and compare(policy, official=False) is None
    policy.prepare_training()
    assert compare(policy) is None


def test_bench_splits_an_iteration(cloned, tmp_path):
    assert main(["bench", f"policy={cloned}", "env.num_envs=2", "repeats=1", f"out={tmp_path}"]) == 0
    parts = json.loads((tmp_path / "result.json").read_text())["iteration"]
    assert {f"{name}_seconds" for name in ("simulation", "rendering", "inference", "update")} < parts.keys()
    assert parts["gain_from_batched_decoding"]["median"] > 0
