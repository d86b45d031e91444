"""The prompts for advice, plans and comparisons, through a local endpoint and a small real VLM."""

from dataclasses import replace

import numpy as np
import pytest

from vla_rl import UserError
from vla_rl._settings.preferences import LabellerSettings
from vla_rl.algorithms._off_policy.varl import MOVES, read_move
from vla_rl.preferences import Labeller, Segment
from vla_rl.progress import Helper, VideoValues
from vla_rl.rewards import StagedReward
from vla_rl.types import Clip


def test_an_answer_that_does_not_parse_is_counted_and_asked_again(scripted, grey_clip):
    answers = iter(["left or right", "Left.", *["no idea"] * 3])
    helper = scripted(Helper, lambda request: next(answers))
    frames = grey_clip([1, 2]).frames
    assert MOVES[helper.ask("varl", read_move, frames, task="a <image>", moves="")] == "left"
    assert "exactly one of" in helper.requests[1].text and helper.requests[1].levels == [1, 2]
    assert helper.ask("varl", read_move, frames, task="b", moves="") is None and helper.usage["unparsed"] == 4


def test_a_plan_is_mended_by_its_error_saved_and_not_asked_for_again(scripted, make_episode, tmp_path):
    marker = tmp_path / "ran"
    answers = iter([f"a | open('{marker}', 'w') | 1", "Here:\n```\n- lift | height(cup) | 0\n```", *["no"] * 3])
    helper = scripted(Helper, lambda request: next(answers))
    episode = replace(make_episode(False), objects={"cup": np.array([[0, 0, 0.0], [0, 0, 0.3]])})
    settings = {"plan": tmp_path / "plan.txt", "vlm": "scripted", "endpoint": helper.endpoint}
    for _ in range(2):
        assert StagedReward(**settings).judge([episode])[0].progress == pytest.approx([0, 0.3])
    assert len(helper.requests) == 2 and "is not allowed" in helper.requests[1].text and not marker.exists()
    saved = (tmp_path / "plan.txt").read_text()
    assert saved.endswith("task: go\nlift | height(cup) | 0\n")
    with pytest.raises(UserError, match="no usable plan in 3 tries"):
        StagedReward(**settings).judge([replace(episode, instruction="stop")])
    assert (tmp_path / "plan.txt").read_text() == saved


@pytest.mark.parametrize(("always_a", "expected"), [(False, 0.0), (True, None)])
def test_a_comparison_counts_only_if_both_orders_agree(always_a, expected, scripted, grey_clip):
    helper = scripted(Helper, lambda request: "A" if always_a or request.levels[1] > request.levels[3] else "Clip B.")
    labeller = Labeller(LabellerSettings(labeller="vlm", vlm="scripted", endpoint=helper.endpoint))
    darker, lighter = (Segment(grey_clip(levels).frames, None, None) for levels in ([0, 10], [0, 90]))
    assert labeller.compare(darker, lighter, "brighten", None).preference == expected


def test_a_small_real_vlm_is_asked_in_process(smolvlm, answer_cache, grey_clip):
    helper = Helper(vlm=smolvlm, device="cpu")
    said = helper.ask("varl", str, grey_clip([1, 2]).frames, max_tokens=4, task="lift it", moves=", ".join(MOVES))
    assert said.strip() and helper.usage["prompt_tokens"] > 128


def test_values_from_video_rise_towards_the_goal(demos):
    from vla_rl.data import read_episodes

    model = VideoValues(videos=demos, steps=300, device="cpu")
    episode = read_episodes(demos)[0]
    frames = episode.frames("agentview", np.linspace(0, episode.length - 1, 12).astype(int), 64)
    curve = model.progress(Clip({"main": frames}), "")
    assert curve[-1] > 0.6 and np.corrcoef(curve, range(12))[0, 1] > 0.8
