"""Several data sets at once, and the keys that say how to read each."""

import subprocess
import sys

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vla_rl._support.draws import Draws
from vla_rl.data import read_episodes
from vla_rl.progress._clips import ClipReader


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6))
def test_rows_are_drawn_in_proportion_to_their_weights(weights):
    rows = Draws(weights).rows(np.random.default_rng(0), 20_000)
    shares = np.bincount(rows, minlength=len(weights)) / len(rows)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.015)


def test_an_instruction_fills_blanks_and_replaces_only_where_there_are_none(tmp_path, film):
    film(tmp_path / "open_the_drawer.mp4")
    film(tmp_path / "z.mp4")
    reader = ClipReader(tmp_path, "tidy up")
    assert [reader.instruction(episode) for episode in reader.recordings] == ["open the drawer", "tidy up"]
    episodes = read_episodes({"path": tmp_path, "instruction": "tidy up"})
    assert [episode.column("instruction")[0] for episode in episodes] == ["open the drawer", "tidy up"]
    reader = ClipReader(tmp_path / "open_the_drawer.mp4", "tidy up")
    assert reader.instruction(reader.recordings[0]) == "tidy up"


def test_reading_does_not_import_pandas():
    code = "import sys, vla_rl.data; sys.exit(bool({'pandas', 'torch', 'rosbags'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
