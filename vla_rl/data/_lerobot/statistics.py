"""The entries of meta/stats.json, with which LeRobot normalises its inputs."""

import numpy as np

Statistics = dict[str, list]

_PERCENTILES = (1, 10, 50, 90, 99)
FRAME_STRIDE = 4  # neighbouring frames are alike, so only some are counted


def column_statistics(values: np.ndarray) -> Statistics:
    """Return the statistics of each number in a column [N, ...]. One that is not finite counts as 0."""
    table = np.nan_to_num(values.reshape(len(values), -1).astype(np.float64), posinf=0, neginf=0)
    statistics = {"min": table.min(0), "max": table.max(0), "mean": table.mean(0), "std": table.std(0)}
    for percent in _PERCENTILES:
        statistics[f"q{percent:02d}"] = np.percentile(table, percent, axis=0)
    return {name: value.tolist() for name, value in statistics.items()} | {"count": [len(values)]}


def pixel_counts(frames: np.ndarray) -> np.ndarray:
    """Return [3, 256]: how often each channel has each level, in uint8 [..., 3]."""
    return np.stack([np.bincount(frames[..., channel].ravel(), minlength=256) for channel in range(3)])


class PixelStatistics:
    """One camera's statistics for each channel, from 0 to 1. `earlier` are those of frames that are on disk already."""

    def __init__(self, earlier: Statistics | None = None) -> None:
        self._earlier = earlier
        self._histogram = np.zeros((3, 256))
        self._frames = 0

    def add(self, counts: np.ndarray, frames: int) -> None:
        """Add the `pixel_counts` that stand for so many frames."""
        self._histogram += counts
        self._frames += frames

    def summary(self) -> Statistics:
        """Return the statistics, each shaped [3, 1, 1] as LeRobot has them."""
        if self._earlier and not self._frames:
            return self._earlier
        levels = np.linspace(0, 1, 256)
        shares = self._histogram / self._histogram.sum(axis=1, keepdims=True)
        low = levels[(shares > 0).argmax(axis=1)]
        high = 1 - levels[(shares[:, ::-1] > 0).argmax(axis=1)]
        mean = shares @ levels
        mean_square = shares @ levels**2
        count = self._frames
        if self._earlier:
            earlier = {name: np.ravel(value) for name, value in self._earlier.items()}
            counts = [count, self._earlier["count"][0]]
            low = np.minimum(low, earlier["min"])
            high = np.maximum(high, earlier["max"])
            mean = np.average([mean, earlier["mean"]], axis=0, weights=counts)
            mean_square = np.average([mean_square, earlier["mean"] ** 2 + earlier["std"] ** 2], axis=0, weights=counts)
            count = sum(counts)
        statistics = {"min": low, "max": high, "mean": mean, "std": np.sqrt(np.maximum(mean_square - mean**2, 0))}
        return {name: value.reshape(3, 1, 1).tolist() for name, value in statistics.items()} | {"count": [count]}
