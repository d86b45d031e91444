"""One episode's rows of a Parquet file that may hold many."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vla_rl.data._recording import FileVersion


class _Contents(NamedTuple):
    columns: list[str]
    group_starts: np.ndarray  # the first row of each row group, and then the number of rows
    episodes: np.ndarray | None  # each row's episode, if the file says


class Rows:
    """An episode's rows. Parquet is read a row group at a time; the last few stay in memory for the next episode."""

    def __init__(self, path: Path, episode: int) -> None:
        self._file = FileVersion.of(path)
        contents = _read_contents(self._file)
        self.columns = contents.columns
        self._group_starts = contents.group_starts
        if contents.episodes is None:
            self._rows = np.arange(contents.group_starts[-1])
        else:
            self._rows = np.flatnonzero(contents.episodes == episode)

    def __len__(self) -> int:
        return len(self._rows)

    def array(self, column: str) -> np.ndarray:
        """Return a column of numbers, or of nested lists of them, as [T, ...]."""
        parts = [_read_numbers(self._file, column, group).take(rows) for group, rows in self._by_group(self._rows)]
        values = pa.chunked_array([chunk for part in parts for chunk in part.chunks]).combine_chunks()
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        shape = [len(values)]
        while pa.types.is_nested(values.type) and not pa.types.is_struct(values.type):
            widths = set(values.value_lengths().to_pylist())
            if len(widths) != 1 or None in widths:
                raise ValueError(f"the rows of {column} differ in size")
            shape.append(widths.pop())
            values = values.flatten()
        return np.array(values.to_numpy(zero_copy_only=False)).reshape(shape)

    def cells(self, column: str, indices: list[int]) -> Iterator[Any]:
        """Yield the cells of a column of images, at ascending `indices`."""
        for group, rows in self._by_group(self._rows[indices]):
            cells = _read_images(self._file, column, group)
            for row in rows.tolist():
                yield cells[row].as_py()

    def _by_group(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each row group that holds some of `rows`, with their numbers within it."""
        groups = np.searchsorted(self._group_starts, rows, "right") - 1
        for group in np.unique(groups).tolist():
            yield group, rows[groups == group] - self._group_starts[group]


def episodes_in(path: Path) -> list[int]:
    """Return the episodes that have rows in this file, if it says."""
    episodes = _read_contents(FileVersion.of(path)).episodes
    return [] if episodes is None else np.unique(episodes).tolist()


def read_records(path: Path) -> list[dict[str, Any]]:
    """Return a table of metadata, without the statistics that are most of its bulk."""
    with pq.ParquetFile(path) as file:
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist()


@functools.lru_cache(8)
def _read_contents(version: FileVersion) -> _Contents:
    with pq.ParquetFile(version.path) as file:
        columns = file.schema_arrow.names
        group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        group_starts = np.cumsum([0, *group_sizes])
        if "episode_index" not in columns:
            return _Contents(columns, group_starts, None)
        episodes = file.read(["episode_index"], use_threads=False)[0].combine_chunks()
    if pa.types.is_nested(episodes.type):
        episodes = episodes.flatten()
    return _Contents(columns, group_starts, np.array(episodes))


def _read_group(version: FileVersion, column: str, group: int) -> pa.ChunkedArray:
    with pq.ParquetFile(version.path) as file:
        return file.read_row_group(group, [column], use_threads=False)[column]


# Two caches, because a group of images is far larger than one of numbers.
_read_numbers = functools.lru_cache(16)(_read_group)
_read_images = functools.lru_cache(3)(_read_group)
