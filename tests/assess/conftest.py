import json

import numpy as np
import pytest

from vla_rl._output.video import VideoWriter
from vla_rl.cli import main


@pytest.fixture(scope="session")
def film():
    """A video of a block that stands at `positions`, from 0 (left) to 1 (right)."""

    def write(path, positions, row=24):
        frames = np.full((len(positions), 64, 64, 3), 40, np.uint8)
        for frame, position in zip(frames, positions, strict=True):
            frame[row : row + 16, round(48 * position) : round(48 * position) + 16] = 230
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = VideoWriter(path, 5, 64, 64, exact=True)
        writer.write(frames)
        writer.close()
        return path

    return write


@pytest.fixture
def progress(tmp_path):
    """Run `vla-rl progress ...` into a new folder, and return its result, with the folder as "out"."""

    def run(*words):
        out = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        assert main(["progress", *map(str, words), f"out={out}"]) == 0
        return json.loads((out / "result.json").read_text()) | {"out": out}

    return run


@pytest.fixture
def block_finder(tmp_path, monkeypatch):
    """A user's own model, with nothing but `progress`: the word that selects it."""
    (tmp_path / "my_models.py").write_text(
        "import numpy as np\n"
        "class Finder:\n"
        "    def __init__(self, drift=0.0):\n"
        "        self.drift = drift\n"
        "    def progress(self, clip, instruction):\n"
        "        left = (clip.frames.max((1, 3)) > 128).argmax(1) / (0.75 * clip.frames.shape[2])\n"
        "        return left * ('right' in instruction) + self.drift * np.arange(len(clip))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return "model._target_=my_models.Finder"


@pytest.fixture
def blocks(film, tmp_path):
    """Three successes, and two failures that rise all the same."""
    folder = tmp_path / "blocks"
    paths = {
        "a": np.linspace(0, 1, 25),
        "b": np.linspace(0, 1, 49),
        "c": np.interp(range(41), [0, 15, 25, 40], [0, 0.7, 0.2, 1]),
    }
    paths |= {"d": np.linspace(0, 0.4, 20), "e": np.linspace(0, 0.5, 25)}
    for name, positions in paths.items():
        film(folder / f"{name}.mp4", positions)
    rows = [f"{name}.mp4,push the block right,{int(name < 'd')}" for name in paths]
    (folder / "episodes.csv").write_text("\n".join(["video,instruction,success", *rows]))
    return folder
