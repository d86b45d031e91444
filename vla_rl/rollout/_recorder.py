"""An episode under way."""

from collections import defaultdict

import numpy as np

from vla_rl.types import Episode, EpisodeSpec, Sample


class Recorder:
    """Copies one row out of each batch, so that whole batches are not kept alive."""

    def __init__(self, index: int, spec: EpisodeSpec) -> None:
        self.index = index  # the episode's place among those asked for
        self.spec = spec
        self.snapshots: list[object] = []
        self._columns: dict[str, list] = defaultdict(list)
        self._images: dict[str, list] = defaultdict(list)
        self._objects: dict[str, list] = defaultdict(list)
        self._trace: dict[str, list] = defaultdict(list)

    @property
    def key(self) -> tuple[int, int]:
        """The episode's seed and its steps so far, from which an actor draws its noise."""
        return self.spec.seed, sum(self._columns["steps"])

    def add_moment(self, obs: dict, info: dict, row: int) -> None:
        """Note what the row sees, before the first decision and after each."""
        self._columns["state"].append(obs["state"][row].copy())
        self._columns["progress"].append(info["progress"][row])
        self._columns["stage"].append(info["stage"][row])
        self._columns["privileged"].append(np.array(info["privileged"][row]))
        for name, pose in info["objects"][row].items():
            self._objects[name].append(np.array(pose))
        for camera, frames in obs.items():
            if camera != "state":
                self._images[camera].append(frames[row].copy())

    def add_decision(self, sample: Sample, index: int, info: dict, row: int, reward: float) -> None:
        """Note row `index` of `sample`, and what came of it in the environment's `row`."""
        self._columns["rewards"].append(reward)
        self._columns["actions"].append(np.atleast_2d(sample.actions[index]))
        self._columns["steps"].append(int(info["steps"][row]))
        self._columns["costs"].append(float(info["cost"][row]))
        if sample.log_prob is not None:
            self._columns["log_prob"].append(sample.log_prob[index])
        for name, values in sample.trace.items():
            self._trace[name].append(values[index].copy())

    def finish(self, info: dict, row: int, action_size: int) -> Episode:
        """Return the episode, with the outcome that `info` gives."""
        columns = self._columns
        return Episode(
            spec=self.spec,
            task=info["task"][row],
            instruction=info["instruction"][row],
            success=bool(info["success"][row]),
            diverged=bool(info["diverged"][row]),
            failed=bool(info["failed"][row]),
            costs=np.array(columns["costs"]),
            actions=np.array(columns["actions"]) if columns["actions"] else np.empty((0, 1, action_size), np.float32),
            steps=np.array(columns["steps"], np.int64),
            trace=_stacked(self._trace),
            log_prob=np.array(columns["log_prob"]) if columns["log_prob"] else None,
            rewards=np.array(columns["rewards"]),
            state=np.array(columns["state"]),
            progress=np.array(columns["progress"]),
            privileged=np.array(columns["privileged"]),
            images=_stacked(self._images),
            objects=_stacked(self._objects),
            snapshots=tuple(self.snapshots),
            stage=columns["stage"][np.argmax(columns["progress"])],
        )


def _stacked(columns: dict[str, list]) -> dict[str, np.ndarray]:
    return {name: np.array(rows) for name, rows in columns.items()}
