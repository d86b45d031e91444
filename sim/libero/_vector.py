"""LIBERO's two vector environments. The engine runs without the GIL, so threads take the place of its processes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.sim._scenes.bundle import usable_cores
from vla_rl.sim.libero._refusals import Partial, not_offered

Ids = int | Sequence[int] | np.ndarray | None  # some of the environments; None is all


class DummyVectorEnv(Partial):
    """Environments that take their turns, and share NumPy's global generator. Observations are arrays of dicts."""

    _called = "env"

    def __init__(self, env_fns: Sequence[Callable[[], Any]], **others: Any) -> None:
        for name in others:
            raise not_offered(f"A vector environment's {name}=")
        self._envs = [make() for make in env_fns]
        self.env_num = len(self._envs)

    def __len__(self) -> int:
        return self.env_num

    def seed(self, seed: int | Sequence[int] | None = None) -> list[None]:
        """Seed each environment. One number gives them successive seeds."""
        seeds = [None] * self.env_num if seed is None else seed
        if isinstance(seeds, int | np.integer):
            seeds = range(seeds, seeds + self.env_num)
        return [self._call(index, "seed", own) for index, own in zip(self._ids(None), seeds, strict=True)]

    def reset(self, id: Ids = None) -> np.ndarray:
        """Reset these environments, and return their observations."""
        return _objects([self._call(index, "reset") for index in self._ids(id)])

    def set_init_state(self, init_state: Any, id: Ids = None) -> np.ndarray:
        """Load a state into each of these environments, and return their observations."""
        ids = self._ids(id, len(init_state))
        return _objects([self._envs[index].set_init_state(state) for index, state in zip(ids, init_state, strict=True)])

    def step(self, action: Any, id: Ids = None) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Run an action in each of these environments. Each info has its `env_id`."""
        ids = self._ids(id, len(action))
        obs, rewards, dones, infos = zip(
            *self._map(lambda index, own: self._envs[index].step(own), ids, action), strict=True
        )
        infos = tuple(info | {"env_id": index} for info, index in zip(infos, ids, strict=True))
        return _objects(obs), np.array(rewards), np.array(dones), _objects(infos)

    def check_success(self) -> list[bool]:
        """Return whether each goal holds."""
        return [env.check_success() for env in self._envs]

    def get_sim_state(self) -> list[np.ndarray]:
        """Return each flat state."""
        return [env.get_sim_state() for env in self._envs]

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        """Return an attribute of each of these environments."""
        return [getattr(self._envs[index], key) for index in self._ids(id)]

    def close(self) -> None:
        """Close them all."""
        for env in self._envs:
            env.close()

    def _map(self, function: Callable, *columns: Any) -> Any:
        return map(function, *columns)

    def _call(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self._envs[index], method)(*arguments)

    def _ids(self, id: Ids, count: int | None = None) -> list[int]:
        ids = list(range(self.env_num)) if id is None else np.atleast_1d(id).tolist()
        if count not in (None, len(ids)):
            raise UserError(f"Give one entry for each of the {len(ids)} environments, not {count}.")
        return ids


class SubprocVectorEnv(DummyVectorEnv):
    """Environments that step at once. Each has a generator of its own, as it would in a forked process."""

    def __init__(self, env_fns: Sequence[Callable[[], Any]], **others: Any) -> None:
        self._generators: list[Any] = []
        at_the_fork = np.random.get_state()

        def forked(make: Callable[[], Any]) -> Any:
            env = make()
            self._generators.append(np.random.get_state())
            np.random.set_state(at_the_fork)
            return env

        super().__init__([lambda make=make: forked(make) for make in env_fns], **others)  # type: ignore[misc]
        self._pool = ThreadPoolExecutor(usable_cores())

    def close(self) -> None:
        """Close them all."""
        self._pool.shutdown()
        super().close()

    def _map(self, function: Callable, *columns: Any) -> Any:
        return self._pool.map(function, *columns)

    def _call(self, index: int, method: str, *arguments: Any) -> Any:
        callers = np.random.get_state()
        np.random.set_state(self._generators[index])
        try:
            return super()._call(index, method, *arguments)
        finally:
            self._generators[index] = np.random.get_state()
            np.random.set_state(callers)


def _objects(items: Sequence[Any]) -> np.ndarray:
    array = np.empty(len(items), object)
    array[:] = list(items)
    return array
