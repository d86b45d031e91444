"""One policy on several ranks: a copy on each, or with FSDP2 a share of the trained weights on each."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl._adapters.policy import policy_traits
from vla_rl._adapters.weights import methods_that_run_weights
from vla_rl._distributed import collective
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl._support.precision import Autocasting, tf32
from vla_rl.types import Score

BUCKET_BYTES = 2**26  # of gradients in one message


def shard(policy: Any) -> None:
    """Divide the weights that RL trains among the ranks, in place.

    Frozen weights stay whole: they have no gradient or optimiser state, which is what fills a device.
    """
    if ranks.size() == 1:
        raise UserError("shard=true divides a policy among ranks. Start it with torchrun, or leave that out.")
    layers = policy_traits(policy).repeated_layers()
    trained = set(policy.rl_parameters())
    for name, parameter in policy.named_parameters():
        if parameter in trained and parameter.ndim == 0:
            raise UserError(f"shard=true cannot divide the scalar weight `{name}`. Give it the shape [1].")
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    collective.connect()
    _register_score()
    frozen = {parameter.requires_grad_(False) for parameter in policy.parameters() if parameter not in trained}
    mesh = init_device_mesh(next(iter(trained)).device.type, (ranks.size(),))

    def divide(module: nn.Module, dtype: torch.dtype | None = None) -> None:
        """Make one unit, gathered in `dtype`, of the module's trained weights that are in none yet."""
        if trained.isdisjoint(module.parameters()):
            return
        precision = fsdp.MixedPrecisionPolicy()
        if dtype is not None:
            precision = fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision, ignored_params=frozen)

    # Weights that would be cast anyway are sent in that precision, at half the size. Norms and scales are not cast, so
    # they stay in float32: a sharded policy must act exactly as its checkpoint will.
    dtype = policy.linear_dtype if isinstance(policy, Autocasting) else None
    for layer in layers:
        if dtype is not None:
            for module in _other_than_linear(layer):
                divide(module)
        divide(layer, dtype)
    with _no_new_forward_hooks(policy):  # `forward` is treated as the other methods are
        divide(policy)
    _gather_for_methods(policy)


def is_sharded(policy: Any) -> bool:
    """Return whether FSDP has divided this module."""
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
    """Add the gradient of this rank's part of a loss that is summed over the ranks."""
    if is_sharded(policy):
        loss = loss * ranks.size()  # FSDP takes the mean
    with tf32(True):  # the rounding of a gradient moves no probability ratio
        loss.backward()


def sum_gradients(policy: Any, parameters: Sequence[nn.Parameter]) -> None:
    """Give every rank the sum of all ranks' gradients, in few messages. FSDP has done so for a sharded policy."""
    if ranks.size() == 1 or is_sharded(policy):
        return
    gradients = []
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        parameter.grad = gradient.contiguous()
        gradients.append(parameter.grad.view(-1))
    for bucket in _buckets(gradients):
        if len(bucket) == 1:
            collective.connect().all_reduce(bucket[0])
            continue
        joined = torch.cat(bucket)
        collective.connect().all_reduce(joined)
        torch._foreach_copy_(bucket, joined.split([len(gradient) for gradient in bucket]))


def is_shard(tensor: Tensor) -> bool:
    """Return whether this rank holds only a part of the tensor."""
    return hasattr(tensor, "to_local")


def place(tensor: Tensor, like: Any) -> Tensor:
    """Return a copy of a whole tensor, divided as `like` is. Every rank has it already, so nothing is sent."""
    if not is_shard(like) or tensor.shape != like.shape:
        return tensor.clone()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


def _buckets(gradients: Sequence[Tensor]) -> list[list[Tensor]]:
    """Group neighbours of one type and device, up to `BUCKET_BYTES`. A larger tensor is a bucket of its own."""
    buckets: list[list[Tensor]] = []
    kind = None
    room = 0
    for gradient in gradients:
        if (gradient.dtype, gradient.device) != kind or gradient.nbytes > room:
            buckets.append([])
            kind = (gradient.dtype, gradient.device)
            room = BUCKET_BYTES
        buckets[-1].append(gradient)
        room -= gradient.nbytes
    return buckets


def _other_than_linear(layer: nn.Module) -> list[nn.Module]:
    """Return the modules within `layer` that have weights of their own, and are no linear layers."""
    owners = [module for module in layer.modules() if list(module.parameters(recurse=False))]
    return [module for module in reversed(owners) if module is not layer and not isinstance(module, nn.Linear)]


def _gather_for_methods(policy: Any) -> None:
    """Let FSDP gather the policy's own weights for each method that runs them.

    Such methods may call each other. Only the outermost call goes through FSDP, which would otherwise divide the
    weights again while that one still needs them.
    """
    from torch.distributed.fsdp import register_fsdp_forward_method

    is_running = False

    def run(plain: Callable, gathering: Callable, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return plain(*args, **kwargs)
        is_running = True
        try:
            return gathering(*args, **kwargs)
        finally:
            is_running = False

    for name in methods_that_run_weights(policy):
        plain = getattr(policy, name)
        register_fsdp_forward_method(policy, name)
        setattr(policy, name, functools.partial(run, plain, getattr(policy, name)))


@contextmanager
def _no_new_forward_hooks(module: nn.Module) -> Iterator[None]:
    """Remove the forward hooks that the block adds to `module`."""
    registries: list[dict[int, Any]] = [module._forward_pre_hooks, module._forward_hooks]
    earlier = {key for registry in registries for key in registry}
    yield
    for registry in registries:
        for key in registry.keys() - earlier:
            del registry[key]


@functools.cache
def _register_score() -> None:
    """FSDP hooks the tensors that a method returns, and older releases of torch do not look into a dataclass."""
    torch.export.register_dataclass(Score)
