"""score, bench and curate, with models whose right answers are known."""

import json
import re
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import UserError, assess
from vla_rl.assess._bench import sample_frames
from vla_rl.cli import _config, main
from vla_rl.progress import FrameCounter


def test_bad_episodes_are_listed_and_the_rest_scored(progress, block_finder, blocks, film, refusal):
    film(blocks / "one.mp4", [0])
    film(blocks / "still.mp4", [0.5] * 9)
    film(blocks / "blank.mp4", [0, 1])
    (blocks / "torn.mp4").write_bytes((blocks / "a.mp4").read_bytes()[:500])
    with (blocks / "episodes.csv").open("a") as file:
        file.write(
            "".join(f"\n{name}.mp4,<script>go right</script>,1" for name in ("one", "still", "torn")) + "\nblank.mp4,,1"
        )
    result = progress("score", f"data={blocks}", block_finder)
    episodes = {entry["name"]: entry for entry in result["episodes"]}
    assert episodes["a.mp4"]["progress"] == pytest.approx(np.linspace(0, 1, 25), abs=1e-5)
    assert episodes["a.mp4"]["voc"] == pytest.approx(1) and episodes["a.mp4"]["problem"] is None
    for name, cause in {
        "one": "one frame",
        "still": "flat",
        "torn": "cannot be read",
        "blank": "blank instruction",
    }.items():
        assert episodes[f"{name}.mp4"]["voc"] is None and cause in episodes[f"{name}.mp4"]["problem"]
    report = (result["out"] / "report.html").read_text()
    assert report.count('class="clip"') == 6 and "<script>go" not in report and "&lt;script&gt;go" in report
    words = [f"data={blocks / 'a.mp4'}", block_finder, "cameras=[wrist]", "instruction=go", f"out={blocks / 'none'}"]
    assert "no camera 'wrist'" in refusal("progress", "score", *words)


@pytest.mark.parametrize(
    ("folder", "count", "unscored"),
    [
        ("libero-rollouts", 15, 1),
        ("droid", 11, 5),
        ("robometer-clips", 3, 0),
        ("robo-dopamine", 2, 0),
        ("lerobot-v2", 5, 0),
    ],
)
def test_real_folders_score_as_they_are(progress, data_dir, folder, count, unscored):
    episodes = progress("score", f"data={data_dir / folder}", "model=counter", "frames=2")["episodes"]
    assert len(episodes) == count and sum(entry["voc"] is None for entry in episodes) == unscored
    assert all(bool(entry["problem"]) == (entry["voc"] is None) for entry in episodes)


@pytest.mark.parametrize("folder", ["vlac-stills", "lerobot-v3"])
def test_real_folders_with_no_instruction_are_refused(data_dir, folder, refusal, tmp_path):
    words = [f"data={data_dir / folder}", "model=counter", "frames=2", f"out={tmp_path}"]
    assert "No episode can be scored" in refusal("progress", "score", *words)


def test_the_bench_exposes_a_frame_counter(progress, block_finder, blocks):
    yardsticks = progress("bench", f"data={blocks}", "model=counter,/no/such/critic,constant", "price=[1,2]")
    assert "no checkpoint" in yardsticks["failed"]["/no/such/critic"]
    counter, constant = yardsticks["models"].values()
    assert [counter[key]["value"] for key in ("voc", "vroc", "voc_f1", "auroc")] == pytest.approx([1, -1, 0, 0.5])
    assert constant["voc"]["value"] is None and constant["opengvl_voc"] == 0 and constant["undefined_voc"] == 3
    assert [entry["frames"] for entry in counter["episodes"]] == [entry["frames"] for entry in constant["episodes"]]
    assert yardsticks["verdict"].startswith("No model")
    (finder,) = progress("bench", f"data={blocks}", block_finder)["models"].values()
    assert finder["auroc"]["value"] == finder["accuracy"]["value"] == 1
    assert finder["voc_f1"]["interval"][0] < finder["voc_f1"]["value"] < finder["voc_f1"]["interval"][1] <= 1
    assert [entry["negative_rate"] > 0 for entry in finder["episodes"]] == [False, False, True, False, False]


def test_the_bench_counts_cost_and_keeps_concurrency_bounded(blocks, tmp_path):
    class Paid:
        concurrency, shots, lock = 2, 2, threading.Lock()
        busy = peak = calls = 0

        @property
        def usage(self):
            return {"queries": 4 * self.calls, "unparsed": self.calls, "prompt_tokens": 1000 * self.calls}

        def progress(self, clip, instruction):
            assert len(clip.examples) == 2 and clip.frames.shape[1:] == (244, 244, 3)
            with self.lock:
                self.calls, self.busy, self.peak = self.calls + 1, self.busy + 1, max(self.peak, self.busy + 1)
            time.sleep(0.05)
            with self.lock:
                self.busy -= 1
            return np.r_[0, np.nan, np.linspace(0.1, 1, len(clip) - 2)]

    result = assess.bench({"paid": (model := Paid())}, blocks, tmp_path / "out", price=[2, 9])["models"]["paid"]
    assert result["parse_failure_rate"] == 0.25 and result["cost"]["money"] == pytest.approx(model.calls * 0.002)
    assert model.peak <= 2 and result["episodes"][0]["progress"][1] is None


def test_the_bench_says_how_many_episodes_a_score_rests_on_and_keeps_each_models_colour(blocks, tmp_path, capsys):
    class Patchy:
        def progress(self, clip, instruction):
            return np.linspace(0, 1, len(clip)) if clip.seed in (0, 4) else np.full(len(clip), np.nan)

    assess.bench({"patchy": Patchy(), "counter": FrameCounter()}, blocks, tmp_path / "out", seed=0, frames=3)
    report = (tmp_path / "out/report.html").read_text()
    assert "Success accuracy 0.50 (0.00 to 1.00) on 2 of 5" in capsys.readouterr().err and " on 2 of 5" in report
    colours = re.findall(r"color:(#\w+)\">counter<", report)
    assert len(colours) == 5 and len(set(colours)) == 1


@given(st.integers(2, 400), st.integers(2, 40), st.sampled_from(["random", "even"]), st.integers(0, 99))
def test_sampled_frames_are_distinct_and_start_at_the_anchor(length, count, sampling, seed):
    frames = sample_frames(length, count, sampling, seed)
    assert (
        frames[0] == 0 and len(frames) == min(count + 1, length) and (np.diff(frames) > 0).all() and frames[-1] < length
    )


def test_curation_drops_failures_and_discounts_setbacks(progress, block_finder, blocks):
    result = progress("curate", f"data={blocks}", block_finder)
    assert result["labelled_failures"] == {"kept": 0, "episodes": 2} and result["kept"] == 3
    stored = {entry["name"]: entry for entry in json.loads((result["out"] / "curation.json").read_text())["episodes"]}
    assert stored["a.mp4"]["weights"] == pytest.approx([np.exp(5 / 24)] * 25, abs=1e-3)
    weights = np.array(stored["c.mp4"]["weights"])
    assert weights[15:25].max() < 1 < weights[:15].min() and stored["d.mp4"]["weights"] is None
    report = (result["out"] / "report.html").read_text()
    assert "Kept. a.mp4" in report and "Dropped. d.mp4" in report and report.count('class="clip"') == 5
    assert progress("curate", f"data={blocks}", block_finder, "keep=0.4")["kept"] == 2


def test_sft_takes_a_curation_of_the_simulators_episodes(progress, spoiled, tmp_path):
    curated = progress("curate", f"data={spoiled}", "model=truth")
    assert curated["labelled_failures"] == {"kept": 0, "episodes": 3}
    assert main(["sft", f"data={spoiled}", f"curation={curated['out']}", "steps=2", f"out={tmp_path / 'sft'}"]) == 0
    cloned = json.loads((tmp_path / "sft/result.json").read_text())
    assert cloned["failures"] == 0 and cloned["episodes"] == curated["kept"] >= 3


def test_a_model_is_named_with_its_vlm_and_keys():
    words = ["model=GVL:org/some-vlm,topreward,runs/a", "model.max_frames=5", "instruction=don't, [ever] = stop"]
    config = _config.parse("progress bench", words)
    gvl, top, critic = config["model"].values()
    assert (gvl["vlm"], gvl["max_frames"], top["max_frames"], critic["source"]) == ("org/some-vlm", 5, 5, "runs/a")
    assert config["instruction"] == "don't, [ever] = stop"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("scor", "Did you mean progress score"),
        ("score DATA", "Give model="),
        ("score model=counter", "Give data="),
        ("score DATA model=gvll", "Did you mean gvl"),
        ("score DATA model=pairwise", "fitted first"),
        ("score DATA model=/no/such/critic", "no checkpoint at"),
        ("score DATA model=gvl model.shot=2", "Did you mean model.shots"),
        ("score DATA model=gvl model.endpoint=http://me:secret@localhost/v1", "environment variable"),
        ("score DATA model=counter frames=1", "frames must be"),
        ("score data=/no/such/data model=gvl", "no data set"),
        ("bench DATA model=counter price=3", "two numbers"),
        ("curate DATA model=counter keep=2", "keep must be"),
        ("audit DATA model=counter env.perturb=[camera]", "Give env.tasks"),
        ("score DATA model=counter cameras=3", "cameras must be"),
        ("fit DATA encoder=", "encoder must be"),
        ("fit DATA steps=1000000000000", "steps must be"),
        ("fit DATA labels=guess", "Unknown kind of labels"),
        ("fit DATA labels=truth", "holds no true progress"),
        ("fit DATA cameras=[wrist]", "no camera 'wrist'"),
    ],
)
def test_refusals(refusal, blocks, tmp_path, words, message):
    said = refusal("progress", *words.replace("DATA", f"data={blocks}").split(), f"out={tmp_path / 'out'}")
    assert message in said and "secret" not in said and not (tmp_path / "out").exists()


def test_an_answer_of_the_wrong_shape_stops_the_run(blocks, tmp_path):
    class Short:
        def progress(self, clip, instruction):
            return [0.5]

    with pytest.raises(UserError, match=r"shape \[1\] for 25 frames"):
        assess.score(Short(), blocks, tmp_path / "out")


@pytest.mark.parametrize("command", ["score", "curate", "bench", "audit"])
def test_frames_are_turned_upright(progress, block_finder, film, tmp_path, command):
    mirrored = film(tmp_path / "mirrored.mp4", np.linspace(1, 0, 13))
    words = [f"data={mirrored}", block_finder, "instruction=push right", "orientation=mirrored"]
    result = progress(command, *words)
    if command == "audit":
        assert result["checks"]["voc"]["value"] > 0.99
    else:
        scored = next(iter(result["models"].values())) if command == "bench" else result
        assert scored["episodes"][0]["progress"] == pytest.approx(np.linspace(0, 1, 13), abs=0.02)
