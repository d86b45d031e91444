"""Two CPU ranks against one process. Run as a program, this file is one of the ranks."""

import copy
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

from vla_rl import checkpoint
from vla_rl._distributed import collective, sharding
from vla_rl._support import ranks
from vla_rl._support.precision import Autocasting
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample, Score

STATES = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
OBS = Observation({}, STATES, [""] * 4, np.zeros((4, 2), int))


class Own(Autocasting):
    """As a user might write it: its methods call `forward` and each other, and read a weight afterwards."""

    action_spec = LIBERO_ACTIONS
    cameras = ()
    temperature = 1.0

    def __init__(self, mixed):
        super().__init__()
        self.mixed = mixed
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(2))
        self.scale = nn.Parameter(torch.rand(7))
        for layer in self.layers:
            nn.init.normal_(layer[0].weight)  # values that bfloat16 would round

    @property
    def linear_dtype(self):
        return torch.bfloat16 if self.mixed else None

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.mixed, cache_enabled=False):
            for layer in self.layers:
                x = x + layer(x)
        return x[:, None, :7].clone()

    def score(self, trace):
        log_prob = -(self(torch.from_numpy(trace["state"])) * self.scale).square()
        return Score(log_prob, torch.zeros_like(log_prob))

    @torch.no_grad()
    def sample(self, obs, greedy):
        return Sample((self.score({"state": obs.state}).log_prob * self.scale).numpy())

    def rl_parameters(self):
        return self.parameters()

    def repeated_layers(self):
        return list(self.layers)


def step(policy, parts):
    for states in parts:
        sharding.backward(policy, policy.score({"state": states}).log_prob.sum())
    sharding.sum_gradients(policy, list(policy.parameters()))
    torch.optim.SGD(policy.parameters(), 0.01).step()


def run_rank(folder):
    own = [STATES[ranks.rank() :: 2]]
    for name, mixed in (("sharded", False), ("mixed", True)):
        policy = checkpoint.new_policy(Own, mixed=mixed)
        sharding.shard(policy)
        step(policy, own)
        with sharding.whole(policy):
            assert policy.layers[0][1].weight.dtype == (torch.bfloat16 if mixed else torch.float32)
            actions = policy.sample(OBS, True).actions
        checkpoint.save_policy(policy, folder / name)
        np.testing.assert_array_equal(load(folder / name).sample(OBS, True).actions, actions)

    policy = checkpoint.new_policy(Own, mixed=False)
    distributed = collective.connect()
    with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as all_reduce:
        step(policy, own)
    assert all_reduce.call_count == 1
    checkpoint.save_policy(policy, folder / "copied")


def load(folder):
    return checkpoint.load_policy(folder, policy_class=Own)


def test_a_users_policy_learns_on_two_ranks_as_on_one_and_acts_as_its_checkpoint(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-P", *launcher, __file__, str(tmp_path)]
    job = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert job.returncode == 0, job.stderr
    for name in ("sharded", "mixed", "copied"):
        alone = checkpoint.new_policy(Own, mixed=name == "mixed")
        before = copy.deepcopy(alone.state_dict())
        step(alone, [STATES[0::2], STATES[1::2]])
        assert not any(weight.equal(before[key]) for key, weight in alone.state_dict().items())
        torch.testing.assert_close(load(tmp_path / name).state_dict(), alone.state_dict())


def test_buckets_keep_to_one_type_and_their_size(monkeypatch):
    monkeypatch.setattr(sharding, "BUCKET_BYTES", 40)
    gradients = [torch.zeros(size) for size in (4, 6, 1, 20, 2)] + [torch.zeros(2, dtype=torch.bfloat16)]
    assert [list(map(len, bucket)) for bucket in sharding._buckets(gradients)] == [[4, 6], [1], [20], [2], [2]]


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
