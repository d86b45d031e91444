"""Try the update before the first episode, so that a policy that does not fit is known at once."""

import time

import numpy as np
import torch
from torch import Tensor

from vla_rl._distributed import sharding
from vla_rl._nn.microbatch import Microbatch, largest_size
from vla_rl.protocols import Policy
from vla_rl.types import Sample

_CPU_TRIAL_SECONDS = 2.0
_ADAM_COPIES = 3  # of the trained weights: two moments, and the step's scratch


def try_update(policy: Policy, trial: Sample, microbatch: Microbatch, most_rows: int) -> float:
    """Score copies of `trial` and differentiate, and return the seconds that one row takes. No weight changes.

    On a GPU, this sets `microbatch` to the largest size that fits, if it had none or was too large.
    """
    parameters = list(policy.rl_parameters())
    device = parameters[0].device

    def run_pass(rows: int) -> None:
        copies = np.arange(rows) % len(trial.actions)
        score = policy.score({name: values[copies] for name, values in trial.trace.items()})
        sharding.backward(policy, score.log_prob.float().mean())

    def seconds_per_row(most: int) -> float:
        rows = min(microbatch.size or most, most)
        started = time.perf_counter()
        run_pass(rows)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return (time.perf_counter() - started) / rows

    can_retry = not sharding.is_sharded(policy)
    first_seconds = microbatch.run(lambda: seconds_per_row(1), 1, can_retry)  # this pass also warms up
    if device.type != "cuda":  # there is no size to find, so only a quick pass is worth timing
        most_rows = int(np.clip(_CPU_TRIAL_SECONDS / first_seconds, 1, most_rows))
    elif microbatch.size is None:
        set_aside = _ADAM_COPIES * sum(map(_local_bytes, parameters))
        microbatch.size = largest_size(run_pass, most_rows, device, set_aside)
    seconds = microbatch.run(lambda: seconds_per_row(most_rows), most_rows, can_retry)
    for parameter in parameters:
        parameter.grad = None
    return seconds


def _local_bytes(parameter: Tensor) -> int:
    local = parameter.to_local() if sharding.is_shard(parameter) else parameter  # type: ignore[attr-defined]
    return local.nbytes
