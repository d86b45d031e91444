"""A model's own training episodes give no verdict."""

import json
import shutil

import numpy as np
import pytest

from vla_rl._output.video import VideoWriter
from vla_rl.assess import fit
from vla_rl.assess._held_out import hold_out
from vla_rl.data import read_episodes
from vla_rl.progress import ClipReader, FittedEpisodes

PUSH = "push the block right"


@pytest.fixture(scope="module")
def fitted(film, tmp_path_factory):
    """Four successes and two failures, all as long, of which half are held out."""
    folder = tmp_path_factory.mktemp("seen")
    rows = ["video,instruction,success"]
    for index in range(6):
        film(folder / f"data/{index}.mp4", np.linspace(0, 1 if index < 4 else 0.3, 12), row=6 * index)
        rows.append(f"{index}.mp4,{PUSH},{int(index < 4)}")
    (folder / "data/episodes.csv").write_text("\n".join(rows))
    fit(folder / "data", folder / "model", steps=3, image_size=32, held_out=0.5)
    return folder


def held_out_names(fitted):
    return json.loads((fitted / "model/result.json").read_text())["held_out"]["episodes"]


@pytest.fixture
def own(fitted, tmp_path):
    """Renamed copies of the episodes that were fitted on."""
    (tmp_path / "own").mkdir()
    for video in (fitted / "data").glob("*.mp4"):
        if video.name not in held_out_names(fitted):
            shutil.copy(video, tmp_path / "own" / f"copy-{video.name}")
    return tmp_path / "own"


def test_fit_scores_what_it_held_out_and_score_marks_the_rest(fitted, progress):
    result = json.loads((fitted / "model/result.json").read_text())
    assert result["episodes"] == 3 and result["failures"] == 1
    assert result["held_out"]["voc"]["episodes"] == 2 and result["held_out"]["auroc"]["episodes"] == 3
    scored = progress("score", f"data={fitted / 'data'}", f"model={fitted / 'model'}")
    assert {entry["name"] for entry in scored["episodes"] if not entry["seen"]} == set(held_out_names(fitted))
    assert scored["seen"] == {"episodes": 3, "of_episodes": 6, "tasks": [PUSH], "new_tasks": []}


def test_verdicts_rest_on_unseen_episodes(fitted, progress):
    data = f"data={fitted / 'data'}"
    bench = progress("bench", data, f"model={fitted / 'model'},counter", "frames=4")
    assert bench["models"]["counter"]["voc"]["episodes"] == 2 and bench["models"]["counter"]["seen"] is None
    assert "left out of every score" in bench["verdict"]
    audit = progress("audit", data, f"model={fitted / 'model'}", "frames=8")
    assert audit["kinds"]["recorded"]["clips"] == 3 and audit["fit"] is False and "3 of these 6" in audit["verdict"]
    curated = progress("curate", data, f"model={fitted / 'model'}", "frames=4", "keep=1")
    assert curated["labelled_successes"]["episodes"] == 2 and len(curated["episodes"]) == 6


def test_seen_episodes_alone_give_no_verdict(fitted, own, progress):
    words = (f"data={own}", f"model={fitted / 'model'}", "instruction=fold the towel")
    audit = progress("audit", *words, "frames=8")
    assert audit["fit"] is None and audit["verdict"].startswith("No verdict")
    assert audit["seen"] == {"episodes": 3, "of_episodes": 3, "tasks": [], "new_tasks": ["fold the towel"]}
    assert progress("bench", *words, "frames=4")["verdict"].startswith("No verdict")


def test_a_larger_compressed_copy_is_recognised_and_a_near_twin_is_not(film, tmp_path):
    (original,) = read_episodes(film(tmp_path / "a.mp4", np.linspace(0, 1, 12)))
    writer = VideoWriter(tmp_path / "copy.mp4", 5, 224, 224, exact=False)
    writer.write(original.frames("main", range(12), 224))
    writer.close()
    remembered = FittedEpisodes.of([original])
    assert remembered.includes(read_episodes(tmp_path / "copy.mp4")[0])
    assert not remembered.includes(read_episodes(film(tmp_path / "b.mp4", np.linspace(0, 1, 12), row=26))[0])


def test_a_task_keeps_its_last_success(film, tmp_path):
    rows = ["video,instruction"]
    for index, task in enumerate("aaabcd"):
        film(tmp_path / f"{index}.mp4", [0, 1])
        rows.append(f"{index}.mp4,{task}")
    (tmp_path / "episodes.csv").write_text("\n".join(rows))
    for seed in range(10):
        reader = ClipReader(tmp_path, seed=seed)
        assert [each.instruction for each in hold_out(reader, reader.recordings, 0.5)] == ["a", "a"]
