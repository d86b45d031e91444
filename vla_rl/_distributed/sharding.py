"""One policy on several ranks: a copy on each, or with FSDP2 a share of the trained weights on each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl._distributed import collective
from vla_rl._support import ranks
from vla_rl._support.errors import UserError


def shard(policy: Any) -> None:
    """Frozen weights stay whole: they have no gradient or optimiser state, which is what fills a device."""
    if ranks.size() == 1:
        raise UserError("shard=true divides a policy among ranks. Start it with torchrun, or leave that out.")
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    collective.connect()
    trained = set(policy.rl_parameters())
    frozen = {parameter.requires_grad_(False) for parameter in policy.parameters() if parameter not in trained}
    mesh = init_device_mesh(next(iter(trained)).device.type, (ranks.size(),))
    for module in [*policy.repeated_layers(), policy]:
        if not trained.isdisjoint(module.parameters()):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=frozen)
    for method in ("sample", "score", "loss_on_inputs"):
        register_fsdp_forward_method(policy, method)


def is_sharded(policy: Any) -> bool:
    return hasattr(policy, "unshard")


@contextmanager
def whole(policy: Any) -> Iterator[None]:
    """Gather the weights once, so that each rank can act as often as it needs without waiting for the others."""
    modules = [module for module in policy.modules() if is_sharded(module)] if is_sharded(policy) else []
    for module in modules:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    yield
    for module in modules:
        module.set_reshard_after_forward(True, recurse=False)
        module.reshard()


def backward(policy: Any, loss: Tensor) -> None:
    """Each rank's loss is its part of a sum. FSDP would take their mean."""
    (loss * ranks.size() if is_sharded(policy) else loss).backward()


def sum_gradients(policy: Any, parameters: Sequence[nn.Parameter]) -> None:
    if ranks.size() == 1 or is_sharded(policy):
        return
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
    for work in [collective.connect().all_reduce(parameter.grad, async_op=True) for parameter in parameters]:
        work.wait()


def is_shard(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def place(tensor: Tensor, like: Any) -> Tensor:
    """A whole tensor, divided as `like` is. Every rank has it already, so nothing is sent."""
    if not is_shard(like) or tensor.shape != like.shape:
        return tensor.clone()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
