"""A writer that goes on after another must leave what one unbroken writer leaves."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from vla_rl import UserError
from vla_rl.data import LeRobotWriter, read_episodes
from vla_rl.types import LIBERO_ACTIONS


def add(writer, index, camera="wrist", state_size=8):
    columns = {
        "observation.state": np.full((4, state_size), index, np.float32),
        "action": np.full((4, 7), -index, np.float32),
        "human": np.arange(4) < index,
    }
    writer.add(f"task {index % 3}", columns, {camera: np.full((4, 16, 16, 3), 40 * index, np.uint8)})


def test_appending_equals_writing_at_once(tmp_path):
    whole = LeRobotWriter(tmp_path / "whole", LIBERO_ACTIONS, {}, episodes_a_file=1)
    for index in range(5):
        add(whole, index)
    whole.close()
    for indices in ([0, 1], [], [2, 3, 4]):
        writer = LeRobotWriter(tmp_path / "parts", LIBERO_ACTIONS, {}, episodes_a_file=1, append=True)
        for index in indices:
            assert writer.episodes == index
            add(writer, index)
        writer.close()
        add(writer, 6)  # and the process is killed before it closes this one

    for name in ("meta/episodes", "meta/tasks.parquet", "data/chunk-000/file-002.parquet"):
        pd.testing.assert_frame_equal(*(pd.read_parquet(tmp_path / root / name) for root in ("whole", "parts")))
    assert (tmp_path / "whole/meta/info.json").read_text() == (tmp_path / "parts/meta/info.json").read_text()
    expected, found = (json.loads((tmp_path / root / "meta/stats.json").read_text()) for root in ("whole", "parts"))
    for name, statistics in expected.items():
        for kind, values in statistics.items():
            np.testing.assert_allclose(found[name][kind], values, atol=1e-9)
    shades = [episode.frames("wrist", [3]).mean() for episode in read_episodes(tmp_path / "parts")]
    assert shades == pytest.approx([0, 40, 80, 120, 160], abs=2)


def test_other_episodes_are_not_appended(tmp_path):
    first = LeRobotWriter(tmp_path, LIBERO_ACTIONS, {})
    add(first, 0)
    first.close()
    with pytest.raises(UserError, match="rate_hz"):
        LeRobotWriter(tmp_path, replace(LIBERO_ACTIONS, rate_hz=10), {}, append=True)
    writer = LeRobotWriter(tmp_path, LIBERO_ACTIONS, {}, append=True)
    with pytest.raises(UserError, match=r"observation\.images\.front"):
        add(writer, 1, camera="front")
    with pytest.raises(UserError, match=r"observation\.state of shape \[8\]"):
        add(writer, 1, state_size=9)
    assert writer.episodes == 1
