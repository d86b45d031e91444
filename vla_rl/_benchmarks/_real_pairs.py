"""From one real episode to another, on videos that public repositories hold. None of them is kept in this one."""

import hashlib
import json
import statistics
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import urlopen

import numpy as np

from vla_rl._benchmarks._stages import Result, stage
from vla_rl._output.video import VideoWriter
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic, cache_dir
from vla_rl._support.stats import tally
from vla_rl.data import read_episodes

_FRAMES = 32
_SIZE = 224
_GOOD_VOC = 0.75


def real_pairs(out: Path, seed: int) -> Result:
    """Fit on the first episode of each pair in the blind half. Score the second forwards, reversed and frozen."""
    pairs = json.loads((files("vla_rl.assets") / "real_pairs.json").read_text(encoding="utf-8"))
    vocs = {pair["name"]: _score(pair, out / pair["name"], seed) for pair in pairs if pair["half"] == "blind"}
    forwards = {model: [own[model]["forward"] or 0 for own in vocs.values()] for model in next(iter(vocs.values()))}
    return {
        "arms": {model: tally(np.greater_equal(own, _GOOD_VOC)) for model, own in forwards.items()},
        "mean_voc": {model: statistics.mean(own) for model, own in forwards.items()},
        "voc": vocs,
        "note": f"Each line counts the pairs with a VOC of {_GOOD_VOC} or more.",
    }


def _score(pair: dict[str, Any], out: Path, seed: int) -> dict[str, dict[str, float | None]]:
    instruction = f"instruction={pair['instruction']}"
    stage(out / "model", "progress fit", f"data={_fetch(pair, 'first')}", instruction, f"seed={seed}")
    if not (out / "clips").exists():
        _write_copies(_fetch(pair, "second"), out / "clips")
    fitted = f"model={out / 'model'}"
    models = {"aligned": [fitted], "pairwise": [fitted, "model.align=false"], "counter": ["model=counter"]}
    vocs = {}
    for name, words in models.items():
        scored = stage(out / name, "progress score", f"data={out / 'clips'}", *words, instruction, "videos=1")
        vocs[name] = {Path(episode["name"]).stem: episode["voc"] for episode in scored["episodes"]}
    return vocs


def _write_copies(video: Path, folder: Path) -> None:
    (episode,) = read_episodes(video)
    frames = episode.frames(episode.cameras[0], np.linspace(0, episode.length - 1, _FRAMES).round().astype(int), _SIZE)
    copies = {"forward": frames, "reversed": frames[::-1], "frozen": frames[[_FRAMES // 2] * _FRAMES]}
    with atomic(folder) as scratch:
        scratch.mkdir()
        for name, copy in copies.items():
            writer = VideoWriter(scratch / f"{name}.mp4", 5, _SIZE, _SIZE, exact=True)
            writer.write(copy)
            writer.close()


def _fetch(pair: dict[str, Any], which: str) -> Path:
    source = pair[which]
    path = cache_dir() / "real-pairs" / (source["sha256"] + Path(source["path"]).suffix)
    if not path.exists():
        address = f"https://raw.githubusercontent.com/{pair['repository']}/{pair['commit']}/{quote(source['path'])}"
        with urlopen(address, timeout=60) as reply:
            content = reply.read()
        if hashlib.sha256(content).hexdigest() != source["sha256"]:
            raise UserError(f"{address} is not the video that was listed. Put the right one at {path}.")
        with atomic(path) as scratch:
            scratch.write_bytes(content)
    return path
