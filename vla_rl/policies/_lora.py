"""LoRA layers that launch few kernels. Importing this needs peft, which makes the adapters and names their tensors.

An adapted layer gives x W' + (x A') B', for a frozen weight W and trained A [rank, inputs] and B [outputs, rank].
B A is never added to W for acting: in bfloat16, that would round away most of what the adapter has learned.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional as F

from vla_rl._distributed import sharding

_ALIGNMENT = 8  # a GPU's fast kernels need rows whose length is a multiple of this


class LoRALinear(lora.Linear):
    """peft's layer, for one adapter of scale 1 and no dropout, without its casts of the activations."""

    base_layer: nn.Linear
    out_features: int
    lora_A: Any
    lora_B: Any

    @property
    def down(self) -> Tensor:
        """A, [rank, inputs]."""
        return self.lora_A["default"].weight

    @property
    def up(self) -> Tensor:
        """B, [outputs, rank]."""
        return self.lora_B["default"].weight

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Return the base layer's output plus the adapter's, in the base layer's precision or autocast's."""
        packed = _packed_pass.get()
        if packed is not None and self in packed.packs:
            return packed.output(self, x)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # once, for both products
        output = self.base_layer(x)
        low_rank = F.linear(x, self.down.to(x.dtype))
        total = torch.addmm(_as_rows(output), _as_rows(low_rank), self.up.to(x.dtype).T)
        return total.view(output.shape)


def add_adapters(model: nn.Module, layers: set[nn.Linear], rank: int) -> None:
    """Replace these layers of `model` by adapted ones, which at first give the same."""
    targets = [name for name, module in model.named_modules() if module in layers]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), model)
    for module in model.modules():
        if type(module) is lora.Linear:
            module.__class__ = LoRALinear


@contextmanager
def packed(model: nn.Module, shared_inputs: Iterable[Sequence[LoRALinear]]) -> Iterator[None]:
    """Within the block, each of the model's adapters costs one kernel, and has no gradient. Autocast must be off.

    Each group in `shared_inputs` holds layers that are given the same tensor, as attention's query, key and value are.
    """
    groups = [tuple(group) for group in shared_inputs]
    grouped = {layer for group in groups for layer in group}
    groups += [(layer,) for layer in model.modules() if isinstance(layer, LoRALinear) and layer not in grouped]
    adapters = [weight for group in groups for layer in group for weight in (layer.down, layer.up)]
    if any(map(sharding.is_shard, adapters)):  # FSDP gathers them only as their layers run
        yield
        return

    packs = [_pack_of(group) for group in groups]
    # The adapters are read afresh for each pass, so no change to them can be missed.
    torch._foreach_copy_([copy for pack in packs for copy in pack.adapter_copies], adapters)
    token = _packed_pass.set(_PackedPass(groups, packs))
    try:
        yield
    finally:
        _packed_pass.reset(token)


class _Member(NamedTuple):
    """One layer's place in a pack."""

    outputs: slice  # the rows that hold W
    low_rank: slice  # the rows that hold A
    up: Tensor  # B, in the pack's precision


class _Pack:
    """Every W and A of some layers as the rows of one matrix, so that one product serves them all.

    Each W becomes a view of that matrix, and takes no memory of its own.
    """

    def __init__(self, layers: Sequence[LoRALinear]) -> None:
        first = layers[0].base_layer
        rank = len(layers[0].down)
        outputs = sum(layer.out_features for layer in layers)
        rows = outputs + rank * len(layers)
        rows += -rows % _ALIGNMENT
        self.weight = first.weight.new_zeros(rows, first.in_features)
        self.bias = None if first.bias is None else first.bias.new_zeros(rows)
        self.members: list[_Member] = []
        self.adapter_copies: list[Tensor] = []  # A and B of each layer

        start = 0
        for index, layer in enumerate(layers):
            member = _Member(
                outputs=slice(start, start + layer.out_features),
                low_rank=slice(outputs + rank * index, outputs + rank * (index + 1)),
                up=self.weight.new_empty(layer.out_features, rank),
            )
            _move_into(layer.base_layer.weight, self.weight[member.outputs])
            if self.bias is not None:
                _move_into(layer.base_layer.bias, self.bias[member.outputs])
            self.members.append(member)
            self.adapter_copies += [self.weight[member.low_rank], member.up]
            start = member.outputs.stop
        self._addresses = _addresses(layers)

    def holds(self, layers: Sequence[LoRALinear]) -> bool:
        """Return whether the layers' weights are still views of this pack. Moving or casting a model ends that."""
        return _addresses(layers) == self._addresses

    def outputs(self, x: Tensor) -> list[Tensor]:
        """Return each layer's output for `x`."""
        product = F.linear(_as_rows(x), self.weight, self.bias)
        return [
            product[:, member.outputs].addmm_(product[:, member.low_rank], member.up.T).unflatten(0, x.shape[:-1])
            for member in self.members
        ]


class _PackedPass:
    """One pass through packed layers. The first of a group to be called computes the outputs of all."""

    def __init__(self, groups: Sequence[tuple[LoRALinear, ...]], packs: Sequence[_Pack]) -> None:
        self.packs = {layer: (group, pack) for group, pack in zip(groups, packs, strict=True) for layer in group}
        self._ready: dict[LoRALinear, tuple[Tensor, Tensor]] = {}  # the input and output of layers not yet called

    def output(self, layer: LoRALinear, x: Tensor) -> Tensor:
        """Return the layer's output for `x`."""
        if layer not in self._ready or self._ready[layer][0] is not x:
            group, pack = self.packs[layer]
            for member, output in zip(group, pack.outputs(x), strict=True):
                self._ready[member] = (x, output)
        return self._ready.pop(layer)[1]


# Both are kept outside the model, so that another thread, or a copy of the model, is not affected.
_packed_pass: ContextVar[_PackedPass | None] = ContextVar("packed_pass", default=None)
_packs: weakref.WeakKeyDictionary[LoRALinear, _Pack] = weakref.WeakKeyDictionary()  # by each group's first layer


def _pack_of(group: Sequence[LoRALinear]) -> _Pack:
    pack = _packs.get(group[0])
    if pack is None or not pack.holds(group):
        with torch.inference_mode(False), torch.no_grad():  # the weights must stay fit for a backward pass
            pack = _Pack(group)
        _packs[group[0]] = pack
    return pack


def _move_into(parameter: Tensor, place: Tensor) -> None:
    place.copy_(parameter)
    parameter.data = place


def _addresses(layers: Sequence[LoRALinear]) -> list[tuple[int, torch.dtype]]:
    return [(layer.base_layer.weight.data_ptr(), layer.base_layer.weight.dtype) for layer in layers]


def _as_rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])
