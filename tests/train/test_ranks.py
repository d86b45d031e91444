"""Real torchrun jobs of two CPU ranks, against the same commands in one process."""

import json
import os
import subprocess
import sys
from itertools import takewhile

import openvla_tiny
import psutil
import pytest
import torch

from vla_rl import checkpoint
from vla_rl.cli import main

SHORT = ["env.num_envs=2", "episodes=1", "validation_episodes=1", "reward=stage", "algorithm.epochs=2"]
SEVERAL = """
import gc, json, sys
from vla_rl.cli import main

for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
    gc.freeze()  # as in conftest.py
"""
SHORT_OF_MEMORY = """
import os, torch
from vla_rl.algorithms import GRPO

def loss(self, batch, rows, minibatch, usual=GRPO._loss):
    if os.environ["RANK"] == "1" and len(rows) > 2:
        raise torch.OutOfMemoryError
    return usual(self, batch, rows, minibatch)

GRPO._loss = loss
"""


def torchrun(*commands, fault="", restarts=0):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    program = [sys.executable, "-P", "-c", fault + SEVERAL, json.dumps(commands)]
    command = [sys.executable, "-P", *launcher, f"--max-restarts={restarts}", "--no-python", *program]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables)


def same_run(first, second):
    """Adam's first moments hold the gradients themselves. Its steps would look alike for any multiple of them."""
    (ours, tensors), (theirs, wanted) = (checkpoint.read(out / "latest" / checkpoint.FILE) for out in (first, second))
    moments = [name for name in wanted if name.startswith("trainer.actor") and name.endswith("exp_avg")]
    found, expected = (torch.cat([each[name].flatten() for name in moments]) for each in (tensors, wanted))
    assert (found - expected).norm() < 0.02 * expected.norm()
    for name in wanted.shapes():
        assert (tensors[name] - wanted[name]).abs().mean() < 1e-5  # Adam magnifies a tiny gradient's rounding
    for row, other in zip(ours["trainer"]["metrics"][1:], theirs["trainer"]["metrics"][1:], strict=True):
        for key in ("episodes", "updates", "return", "grad_norm", "entropy"):
            assert row[key] == pytest.approx(other[key], rel=0.01)


def interrupted_run(cloned):
    return ["train", f"policy={cloned}", "env.max_steps=16", *SHORT, "algorithm.groups=2", "algorithm.group_size=2"]


@pytest.fixture(scope="module")
def jobs(cloned, demos, tmp_path_factory):
    """Every case in one job, since starting the ranks is what takes time. In the last, a rank is killed."""
    root = tmp_path_factory.mktemp("ranks")
    openvla_tiny.write(root / "base", "simplevla_rl")
    mini = ["train", f"policy={cloned}", "env.max_steps=16", "iterations=2", *SHORT]
    large = ["train", f"policy={root / 'base'}", "env.tasks=libero_object/0", "env.max_steps=8", *SHORT]
    large += ["algorithm.group_size=2", "algorithm.ratio=token"]
    ppo = ["algorithm=ppo", "algorithm.episodes=3", "algorithm.critic_warmup=0", "algorithm.minibatch_size=3"]
    ppo += [f"demos={demos}", "algorithm.imitation=0.5", "algorithm.entropy_bonus=0.01"]
    cases = {
        "uneven": [*mini, *ppo],
        "one group, LoRA": [*large, "iterations=1", "algorithm.groups=1", "policy.lora=2"],
        "one group, sharded": [*mini, "algorithm.groups=1", "algorithm.group_size=2", f"demos={demos}", ppo[-2]],
        "uneven, sharded": [*large, "iterations=2", "algorithm.groups=3"],
        "off-policy": [*mini[:-1], "algorithm=off_policy", "algorithm.episodes=3", "algorithm.warmup=2"],
        "sft": ["sft", f"data={demos}", f"policy={cloned}", "steps=6", "batch_size=9"],
        "eval": ["eval", f"policy={cloned}", "episodes=3", "env.max_steps=16", "env.num_envs=2"],
    }
    for name, words in cases.items():
        assert main([*words, f"out={root / name / 'one'}"]) == 0
    # One rank begins this run, and two sharded ones go on with it.
    assert main([*cases["uneven, sharded"], "iterations=1", f"out={root / 'uneven, sharded' / 'two'}"]) == 0
    cases["uneven, sharded"] = ["train", "resume=true", "iterations=2", "shard=true", "policy.checkpointing=true"]
    cases["uneven, sharded"].append("algorithm.microbatch_size=1")
    cases["one group, sharded"].append("shard=true")
    cases["killed"] = [*interrupted_run(cloned), "iterations=1000", "shard=true"]
    with torchrun(*([*words, f"out={root / name / 'two'}"] for name, words in cases.items())) as job:
        log = "".join(takewhile(lambda line: not line.startswith("Iteration 1/1000"), job.stderr))
        ranks = {rank.environ()["RANK"]: rank for rank in psutil.Process(job.pid).children()}
        assert "1" in ranks, log
        ranks["1"].kill()
        job.communicate(timeout=120)
    assert job.returncode != 0
    return root


@pytest.mark.parametrize("case", ["uneven", "one group, LoRA", "one group, sharded", "uneven, sharded"])
def test_two_ranks_make_the_update_of_one(jobs, case):
    same_run(jobs / case / "two", jobs / case / "one")
    assert len(list((jobs / case / "two" / "latest").glob("shards-*/*"))) == 2 * ("sharded" in case)
    assert json.loads((jobs / case / "two" / "result.json").read_text())["ranks"] == 2


def test_two_ranks_fill_one_replay(jobs):
    one, two = (
        checkpoint.algorithm_state(jobs / "off-policy" / name / "latest" / checkpoint.FILE) for name in ("one", "two")
    )
    assert len(two["replay"]["edits"]) == 12
    torch.testing.assert_close(two["replay"], one["replay"], atol=1e-2, rtol=0)


def test_two_ranks_clone_as_one_does(jobs):
    one, two = (checkpoint.load_policy(jobs / "sft" / name).state_dict() for name in ("one", "two"))
    assert all((one[name] - two[name]).abs().mean() < 1e-7 for name in one)


def test_two_ranks_share_an_evaluation(jobs):
    one, two = (json.loads((jobs / "eval" / name / "result.json").read_text()) for name in ("one", "two"))
    assert two["episodes"] == 3 and two["mean_progress"] == pytest.approx(one["mean_progress"], abs=1e-5)


def test_a_sharded_checkpoint_opens_whole_or_not_at_all(jobs, refusal, tmp_path):
    run = jobs / "uneven, sharded" / "two"
    assert main(["export", f"policy={run / 'latest'}", f"out={tmp_path / 'export'}"]) == 0
    trained, exported, base = (
        checkpoint.load_policy(path).state_dict() for path in (run / "latest", tmp_path / "export", jobs / "base")
    )
    torch.testing.assert_close(exported, trained)
    assert not all(base[name].equal(tensor) for name, tensor in trained.items())
    shard = next((run / "latest").glob("shards-*/1.safetensors"))
    shard.rename(tmp_path / "aside")
    try:
        assert "1.safetensors is damaged or incomplete" in refusal("inspect", f"policy={run / 'latest'}")
    finally:
        (tmp_path / "aside").rename(shard)


def test_a_killed_rank_ends_the_job_which_resumes_on_one(jobs, cloned, tmp_path):
    broken = jobs / "killed" / "two"
    assert not (broken / "result.json").exists()
    done = len(checkpoint.read(broken / "latest" / checkpoint.FILE)[0]["trainer"]["metrics"])
    assert main(["train", "resume=true", "shard=false", f"iterations={done}", f"out={broken}"]) == 0
    assert main([*interrupted_run(cloned), f"iterations={done}", f"out={tmp_path}"]) == 0
    same_run(broken, tmp_path)


def test_what_ranks_cannot_do_is_refused(cloned, tmp_path, refusal, monkeypatch):
    assert "torchrun" in refusal("train", f"policy={cloned}", "shard=true", f"out={tmp_path}")
    for name, value in {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert "without torchrun" in refusal("demos", "env.tasks=libero_object/0")


def test_sharded_ranks_that_run_out_of_memory_go_on_with_smaller_passes(cloned, tmp_path):
    words = [*interrupted_run(cloned), "iterations=1", "resume=true"]
    assert main([*words, f"out={tmp_path / 'one'}"]) == 0
    with torchrun([*words, "shard=true", f"out={tmp_path / 'two'}"], fault=SHORT_OF_MEMORY, restarts=1) as job:
        try:
            log = job.communicate(timeout=300)[1]
        finally:
            job.terminate()
    assert job.returncode == 0 and "goes on with passes of 2 rows" in log, log
    same_run(tmp_path / "two", tmp_path / "one")
