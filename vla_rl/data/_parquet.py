"""One episode's rows of a Parquet file that may hold many."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vla_rl.data._recording import stamp


class Rows:
    """Parquet is read a row group at a time. The last few stay in memory, since the next episode shares them."""

    def __init__(self, path: Path, episode: int) -> None:
        self._file = path, stamp(path)
        self.columns, self._starts, episodes = _layout(*self._file)
        self._rows = np.arange(self._starts[-1]) if episodes is None else np.flatnonzero(episodes == episode)

    def __len__(self) -> int:
        return len(self._rows)

    def array(self, column: str) -> np.ndarray:
        parts = [_numbers(*self._file, column, group).take(rows) for group, rows in self._groups(self._rows)]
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
        for group, rows in self._groups(self._rows[indices]):
            cells = _images(*self._file, column, group)
            yield from (cells[row].as_py() for row in rows.tolist())

    def _groups(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        groups = np.searchsorted(self._starts, rows, "right") - 1
        for group in np.unique(groups).tolist():
            yield group, rows[groups == group] - self._starts[group]


def read_records(path: Path) -> list[dict[str, Any]]:
    """A table of metadata, without the statistics that are most of its bulk."""
    with pq.ParquetFile(path) as file:
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist()


@functools.lru_cache(8)
def _layout(path: Path, _: tuple[int, int]) -> tuple[list[str], np.ndarray, np.ndarray | None]:
    """The columns, the first row of each group, and each row's episode."""
    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        starts = np.cumsum([0] + [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
        if "episode_index" not in names:
            return names, starts, None
        episodes = file.read(["episode_index"], use_threads=False)[0].combine_chunks()
        return names, starts, np.array(episodes.flatten() if pa.types.is_nested(episodes.type) else episodes)


def _group(path: Path, _: tuple[int, int], column: str, group: int) -> pa.ChunkedArray:
    with pq.ParquetFile(path) as file:
        return file.read_row_group(group, [column], use_threads=False)[column]


_numbers, _images = functools.lru_cache(16)(_group), functools.lru_cache(3)(_group)
