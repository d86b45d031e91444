"""Replay a function as a CUDA graph: one launch, in place of the thousands that Python would make one at a time."""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]  # from tensors [rows, ...] to tensors [rows, ...], each row on its own

_MAX_GRAPHS = 32
_MAX_FAILURES = 3
_CAPTURE_LOCK = threading.Lock()  # torch captures one graph at a time in a process


@dataclass
class Graph:
    """Recorded work. Replaying it reads the tensors that it was recorded with, and overwrites `outputs`."""

    replay: Callable[[], None]
    outputs: Sequence[Tensor]


class CaptureError(RuntimeError):
    """A capture was cut short, as it is when another thread synchronises the whole device."""


class CudaRecorder:
    """Captures graphs that share their working memory, and so must run one after another."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Sequence[Tensor]]) -> Graph:
        """Return a graph of `work`."""
        with _CAPTURE_LOCK, torch.cuda.device(self._device):  # a new thread starts on device 0
            caller_stream = torch.cuda.current_stream()
            self._stream.wait_stream(caller_stream)
            try:
                with torch.cuda.stream(self._stream):
                    work()  # libraries load kernels and make their workspaces at first use, which cannot be captured
                    return self._capture(work)
            finally:
                caller_stream.wait_stream(self._stream)

    def _capture(self, work: Callable[[], Sequence[Tensor]]) -> Graph:
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # a collection could destroy another graph, which is forbidden during a capture
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads keep using the GPU
            try:
                outputs = work()
            finally:
                graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(str(error)) from error
        finally:
            if was_collecting:
                gc.enable()
        return Graph(graph.replay, outputs)


RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}  # by the type of device


class GraphCache:
    """Runs a function through graphs, which it captures as they are needed. Any thread may call it.

    A graph fixes shapes, addresses and Python values. So rows are padded to a power of two, there is a graph for each
    such size and each set of options, and all are dropped when a weight moves. Weights that change in place, as they
    do under an optimiser, are read anew by each replay.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._graphs: dict[Hashable, Graph] = {}
        self._inputs: dict[Hashable, list[Tensor]] = {}  # by their shapes: graphs with other options share them
        self._recorder: Any = None
        self._addresses: list[tuple[int, torch.dtype]] = []
        self._failures = 0

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy of a policy has other weights, so a copy of this starts empty."""
        return GraphCache, ()

    def run(
        self, function: Function, arguments: Sequence[Tensor], options: Hashable, weights: Iterable[Tensor]
    ) -> Sequence[Tensor]:
        """Return `function(*arguments)`, without gradients.

        `options` must hold every Python value that the function depends on, and `weights` every other tensor. The
        function must keep nothing from one call to the next, not even in autocast's cache.
        """
        if arguments[0].device.type not in RECORDERS or self._failures >= _MAX_FAILURES:
            return function(*arguments)
        with self._lock, torch.no_grad():
            addresses = [(weight.data_ptr(), weight.dtype) for weight in weights]
            if addresses != self._addresses or len(self._graphs) >= _MAX_GRAPHS:
                self._clear()
                self._addresses = addresses
            try:
                return self._replay(function, arguments, options)
            except CaptureError as error:
                self._clear()
                self._failures += 1
                if self._failures == _MAX_FAILURES:
                    warnings.warn(f"Acting without CUDA graphs, which could not be captured: {error}", stacklevel=2)
        return function(*arguments)

    def _replay(self, function: Function, arguments: Sequence[Tensor], options: Hashable) -> list[Tensor]:
        rows = len(arguments[0])
        padded_rows = 1 << (rows - 1).bit_length()
        shapes = tuple(((padded_rows, *argument.shape[1:]), argument.dtype) for argument in arguments)
        device = arguments[0].device
        if shapes not in self._inputs:
            with torch.inference_mode(False):  # or else they could not be written to outside that mode
                self._inputs[shapes] = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in shapes]
        inputs = self._inputs[shapes]
        for target, argument in zip(inputs, arguments, strict=True):
            target[:rows] = argument

        key = (shapes, options, torch.is_autocast_enabled(device.type))
        if key not in self._graphs:
            self._recorder = self._recorder or RECORDERS[device.type](device)
            self._graphs[key] = self._recorder.record(lambda: function(*inputs))
        graph = self._graphs[key]
        graph.replay()
        return [output[:rows].clone() for output in graph.outputs]

    def _clear(self) -> None:
        """The graphs share memory and workspaces, so they are dropped together."""
        self._graphs.clear()
        self._inputs.clear()
        self._recorder = None
