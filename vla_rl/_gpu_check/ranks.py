"""Two ranks must take the steps that one process takes. Run as a program, this module is one of the ranks."""

import dataclasses
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from vla_rl._distributed import sharding
from vla_rl._gpu_check.models import Model, advantages_of, draw_episodes, joined_trace, log_probs
from vla_rl._gpu_check.plan import Outcome, Unavailable
from vla_rl._support import ranks
from vla_rl.algorithms import GRPO
from vla_rl.checkpoint import save_policy
from vla_rl.types import RunInfo

_RANKS = 2
_MODES = ("copied", "sharded")  # each rank holds the whole policy, or a share of it
_EPISODES = 5  # so that the ranks' shares differ
_ERROR_LIMIT = 0.25


def check_ranks(scratch: Path, device: torch.device) -> Outcome:
    """Train all of a small OFT on two ranks and in one process, and compare what the checkpoints learned."""
    if importlib.util.find_spec("msgpack") is None:
        raise Unavailable("Ranks talk through msgpack, which is not installed.")
    if device.type != "cuda":
        device = torch.device("cpu")  # torch.distributed cannot send the second device's tensors
    model = Model("oft", scratch, full_size=False)
    untrained = model.open(device, _dtype(device))
    trace = joined_trace(draw_episodes(untrained, _EPISODES))

    _train(model, device, "alone")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", str(_RANKS), "-m", __name__, str(scratch), device.type]
    job = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if job.returncode != 0:
        return Outcome(False, "a rank failed", {"traceback": job.stderr[-12000:]})

    expected = log_probs(model.load(_folder(scratch, "alone"), device), trace)
    learned = np.linalg.norm(expected - log_probs(untrained, trace))
    errors = {}
    for mode in _MODES:
        found = log_probs(model.load(_folder(scratch, mode), device), trace)
        errors[f"{mode}_error"] = float(np.linalg.norm(found - expected) / learned)
    worst = float(np.max(list(errors.values())))
    place = _placement(device)
    detail = f"{place} differ from one process by {worst:.1%} of what it learned (limit {_ERROR_LIMIT:.0%})"
    return Outcome(worst < _ERROR_LIMIT, detail, {**errors, "placement": place})


def _train(model: Model, device: torch.device, mode: str) -> None:
    policy = model.open(device, _dtype(device), checkpointing=True)
    policy.prepare_training()
    if mode == "sharded":
        sharding.shard(policy)
    algorithm = GRPO(epochs=3, ratio="token", learning_rate=1e-4, microbatch_size=2, max_kl=None)
    algorithm.setup(policy, RunInfo())
    with sharding.whole(policy):
        episodes = draw_episodes(policy, _EPISODES)
    for index, episode in enumerate(episodes):
        if index % ranks.size() != ranks.rank():  # only the rank that played an episode has its trace
            episodes[index] = dataclasses.replace(episode, trace={})
    algorithm.update(episodes, advantages_of(episodes), np.random.default_rng(0))
    save_policy(policy, _folder(model.scratch, mode))


def _folder(scratch: Path, mode: str) -> Path:
    return scratch / f"trained-{mode}"


def _dtype(device: torch.device) -> str:
    return "bfloat16" if device.type == "cuda" else "float32"


def _placement(device: torch.device) -> str:
    if device.type != "cuda":
        return "two ranks on the CPU"
    return "two GPUs over NCCL" if torch.cuda.device_count() >= _RANKS else "two ranks that share one GPU over Gloo"


def _run_rank(scratch: str, device_type: str) -> None:
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", ranks.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() < _RANKS:  # NCCL refuses two ranks on one GPU
            torch.distributed.init_process_group("cpu:gloo,cuda:gloo")
    for mode in _MODES:
        _train(Model("oft", Path(scratch), full_size=False), device, mode)


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
