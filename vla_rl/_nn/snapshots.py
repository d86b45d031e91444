"""All that a training loop needs in order to go on exactly: weights, optimisers and random generators."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_rl._distributed import collective
from vla_rl._nn import storage
from vla_rl._output.journal import Journal
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl._support.signals import stop_deferred

FORMAT = 1
_FILE = "snapshot.safetensors"
_SECONDS = 30  # between saves
_WORK_PER_SAVE = 10  # where a save is slow, training runs for so many times as long before the next

Notes = dict[str, Any]  # the loop's own plain state, such as its step


class TrainingState(NamedTuple):
    """What training changes, apart from torch's own generators."""

    weights: Callable[[], Mapping[str, Tensor]]  # returns the live tensors
    optimizers: Sequence[torch.optim.Optimizer]
    schedules: Sequence[torch.optim.lr_scheduler.LambdaLR]
    rng: np.random.Generator


class Snapshots:
    """Saves a training state in a run's journal, and puts it back. Every rank calls each method."""

    def __init__(self, journal: Journal, state: TrainingState) -> None:
        self._journal = journal
        self._state = state
        self._path = journal.folder / _FILE
        self._due_at = time.monotonic() + _SECONDS

    @torch.no_grad()
    def restore(self) -> Notes:
        """Put the last snapshot back, and return its notes. They are empty if there is none."""
        if not self._path.exists():
            self._journal.begin()
            return {}
        header, tensors = storage.read(self._path, "snapshot", FORMAT, "a stopped run", mapped=True)
        saved = _under(tensors, "weights.")
        weights = self._state.weights()
        if _shapes(saved) != _shapes(weights):
            raise UserError(f"{self._path} is of another model. Give the one that the run began with.")
        for name, weight in weights.items():
            weight.copy_(saved[name])
        for number, optimizer in enumerate(self._state.optimizers):
            _restore_optimizer(optimizer, _under(tensors, f"optimizer{number}."), header["learning_rates"][number])
        for schedule, step in zip(self._state.schedules, header["schedules"], strict=True):
            schedule.last_epoch = step
        self._state.rng.bit_generator.state = header["rng"]
        _restore_generators(_under(tensors, f"generator{ranks.rank()}."))
        return header["snapshot"]

    @contextmanager
    def saving(self, notes: Callable[[], Notes]) -> Iterator[Callable[[], None]]:
        """Yield a function to call after each step. It saves now and then, and so does the end of the block.

        Ctrl-C and SIGTERM wait for that call, since a state from the middle of a step could not be gone on from.
        """
        with stop_deferred() as stop:

            def after_step() -> None:
                wishes = collective.gather({"stop": stop.is_set(), "save": time.monotonic() >= self._due_at})
                stops = any(wish["stop"] for wish in wishes)
                if stops or wishes[0]["save"]:
                    self._save(notes())
                if stops:
                    raise KeyboardInterrupt

            yield after_step
            self._save(notes())

    def _save(self, notes: Notes) -> None:
        started = time.monotonic()
        state = self._state
        tensors = {f"weights.{name}": weight for name, weight in state.weights().items()}
        for number, optimizer in enumerate(state.optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}.{index}.{name}": moment for name, moment in moments.items()}
        for rank, generators in enumerate(collective.gather(_generators())):
            tensors |= {f"generator{rank}.{device}": torch.tensor(bits) for device, bits in generators.items()}
        header = {
            "format": FORMAT,
            "snapshot": notes,
            "learning_rates": [[group["lr"] for group in optimizer.param_groups] for optimizer in state.optimizers],
            "schedules": [schedule.last_epoch for schedule in state.schedules],
            "rng": state.rng.bit_generator.state,
        }
        if ranks.leads():
            storage.write(self._path, header, tensors)
        collective.gather()  # torchrun kills the first rank soon after another has ended
        now = time.monotonic()
        self._due_at = now + max(_SECONDS, _WORK_PER_SAVE * (now - started))


def _restore_optimizer(optimizer: torch.optim.Optimizer, saved: Mapping[str, Tensor], rates: list[float]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, moment in saved.items():
        index, _, name = key.partition(".")
        device = parameters[int(index)].device if moment.ndim else "cpu"  # torch places the step count itself
        state[int(index)][name] = moment.to(device, copy=True)
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate


def _generators() -> dict[str, np.ndarray]:
    states = {"cpu": torch.get_rng_state().numpy()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().numpy()
    return states


def _restore_generators(saved: Mapping[str, Tensor]) -> None:
    """A rank or a device that the run did not have before keeps its seed."""
    if "cpu" in saved:
        torch.set_rng_state(saved["cpu"].clone())
    if "cuda" in saved and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["cuda"].clone())


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
