import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from vla_rl import UserError, checkpoint
from vla_rl._output.video import VideoWriter
from vla_rl.assess import _fit
from vla_rl.data import read_episodes
from vla_rl.progress import PairwiseCritic
from vla_rl.types import Clip


def test_one_real_episode_is_enough_to_score_another(progress, data_dir, tmp_path):
    critic = progress("fit", f"data={data_dir / 'robo-dopamine/episode_001/cam_high.mp4'}")["out"]
    (other,) = read_episodes(data_dir / "robo-dopamine/episode_002")
    frames = other.frames("cam_high", np.linspace(0, other.length - 1, 40).astype(int), 224)
    (tmp_path / "copies").mkdir()
    for name, order in {"forward": range(40), "frozen": [17] * 40, "reversed": range(39, -1, -1)}.items():
        writer = VideoWriter(tmp_path / f"copies/{name}.mp4", 5, 224, 224, exact=False)
        writer.write(frames[order])
        writer.close()
    shutil.copy(data_dir / "robometer-clips/jaco_play_pick_up_green_cup.mp4", tmp_path / "copies/unlike.mp4")
    for aligned, frames in ((True, 32), (False, 40)):
        words = [f"data={tmp_path / 'copies'}", f"model={critic}", f"model.align={aligned}", "instruction=tidy up"]
        forward, frozen, backward, unlike = progress("score", *words, "videos=0")["episodes"]
        assert forward["voc"] >= 0.8 and backward["voc"] <= -0.8 and forward["problem"] is None
        assert frozen["progress"] == [0] * frames and frozen["voc"] is None and "frozen" in frozen["problem"]
        assert unlike["progress"] and "unlike the videos" in unlike["problem"]


def test_the_critic_follows_the_instruction_and_streams_its_data(progress, film, tmp_path, monkeypatch, refusal):
    rows = ["video,instruction", "torn.mp4,push the block up"]
    for index in range(6):
        way, end = ("right", 1) if index % 2 else ("left", 0)
        film(tmp_path / f"data/{index}.mp4", np.linspace(0.5, end, 13), row=20 + index)
        rows.append(f"{index}.mp4,push the block {way}")
    (tmp_path / "data/torn.mp4").write_bytes(b"\0" * 99)
    (tmp_path / "data/episodes.csv").write_text("\n".join(rows))
    pools, train = [], _fit.PairwiseTrainer.train
    monkeypatch.setattr(_fit, "_POOL_BYTES", 4e6)
    monkeypatch.setattr(
        _fit.PairwiseTrainer, "train", lambda self, pool, steps: pools.append(len(pool)) or train(self, pool, steps)
    )
    fitted = progress("fit", f"data={tmp_path / 'data'}", "steps=500")
    assert (
        len(pools) > 1 and fitted["episodes"] == 6 and [entry["name"] for entry in fitted["problems"]] == ["torn.mp4"]
    )

    critic = PairwiseCritic.load(fitted["out"])
    (unseen,) = read_episodes(film(tmp_path / "unseen.mp4", np.linspace(0.5, 1, 9), row=23))
    clip = Clip({"another name": unseen.frames("main", range(9))})
    right, left = (critic.progress(clip, f"push the block {way}") for way in ("right", "left"))
    assert right[-1] > 0.7 and abs(left[-1]) < 0.4 and critic.progress(clip, "Push the block to the right.")[-1] > 0.6
    assert (
        critic.success(clip, "push the block right", right)
        > 0.5
        > critic.success(clip.take([0, 3]), "push the block right", right)
    )
    there, back = critic.pair_scores(clip, np.array([[0, 4], [4, 0]]), "push the block right")
    assert there == pytest.approx(right[4]) and there + back <= 0

    card = (fitted["out"] / "checkpoint/README.md").read_text()
    assert "base_model: microsoft/resnet-18" in card and "push the block left" in card
    assert fitted["device"]["precision"] == "float32"

    file = fitted["out"] / "checkpoint/progress.safetensors"
    with pytest.raises(UserError, match="holds no policy"):
        checkpoint.load_policy(file)
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert "damaged" in refusal(
        "progress", "score", f"data={tmp_path / 'data'}", f"model={file}", f"out={tmp_path / 'x'}"
    )


def test_the_same_seed_gives_the_same_critic(progress, blocks):
    def weights(seed):
        out = progress("fit", f"data={blocks / 'a.mp4'}", "instruction=go", "steps=3", "image_size=32", f"seed={seed}")[
            "out"
        ]
        return PairwiseCritic.load(out).head.level.weight

    assert weights(0).equal(weights(0)) and not weights(0).equal(weights(1))


def test_a_vlm_is_fitted_through_lora_alone(progress, blocks, tmp_path):
    name, folder = "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "small-vlm"
    config, processor = AutoConfig.from_pretrained(name), AutoProcessor.from_pretrained(name)
    small = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.text_config.update(small | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2})
    config.vision_config.update(small | {"image_size": 64})
    processor.image_processor.max_image_size, processor.image_seq_len = {"longest_edge": 64}, 1
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)

    fitted = progress("fit", f"data={blocks / 'a.mp4'}", "instruction=push <image> right", f"vlm={folder}", "steps=100")
    losses = [json.loads(line)["loss"] for line in (fitted["out"] / "metrics.jsonl").read_text().splitlines()]
    stored = {
        name: value for name, value in PairwiseCritic.load(fitted["out"]).learned_tensors().items() if ".vlm." in name
    }
    assert losses[-1] < 0.9 * losses[1] and all("lora" in name and "vision" not in name for name in stored)
    assert len(stored) == 8 and all(value.any() for value in stored.values())
    scored = progress("score", f"data={blocks / 'b.mp4'}", "instruction=push <image> right", f"model={fitted['out']}")
    assert scored["episodes"][0]["voc"] > 0.3


def test_turned_videos_give_the_same_model_as_upright_ones(progress, film, tmp_path):
    def weights(video, *words):
        out = progress("fit", f"data={video}", "instruction=go", "steps=2", "image_size=32", *words)["out"]
        return PairwiseCritic.load(out).head.level.weight

    upright = film(tmp_path / "upright.mp4", [0, 0.5, 1], row=8)
    rotated = film(tmp_path / "rotated.mp4", [1, 0.5, 0], row=40)
    assert weights(upright).equal(weights(rotated, "orientation=rotated"))


def test_alignment_is_for_a_few_episodes_of_one_task(blocks, tmp_path, refusal):
    (blocks / "episodes.csv").write_text("video,instruction\na,push\nb,pull\nc,push\nd,push\ne,push")
    assert "of one task" in refusal("progress", "fit", f"data={blocks}", "align=true", f"out={tmp_path / 'x'}")
