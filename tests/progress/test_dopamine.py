import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._dopamine import Dopamine, advance, fuse, read_hop
from vla_rl.progress._vlm.queries import Answer

MODES = ("fused", "incremental", "forward", "backward")
UNIT = st.floats(0, 1)


def test_worked_values():
    assert advance(0.4, 0.25) == pytest.approx(0.55)
    assert fuse(0.4, 0.25, 0.5, 0.7) == pytest.approx(0.583333, abs=1e-5)
    assert fuse(0.4, 0.25, 0.5, 0.7, guard=1) == pytest.approx(0.556597, abs=1e-5)


@given(UNIT, st.floats(-1, 1), UNIT, UNIT, st.floats(0, 50))
def test_fusion_stays_in_range_and_the_guard_only_shortens_the_step(previous, hop, forward, backward, guard):
    plain, guarded, free = (fuse(previous, hop, forward, backward, alpha) for alpha in (None, guard, 0))
    assert all(-1e-12 <= value <= 1 + 1e-12 for value in (plain, guarded))
    assert abs(guarded - previous) <= abs(free - previous) + 1e-12


@given(st.integers(-300, 300), st.sampled_from(["", "I see 3 cups, 50% done. "]))
def test_hops_are_read_and_clipped(percentage, preamble):
    assert read_hop(Answer(f"{preamble}<score>{percentage:+}%</score>")) == max(-100, min(percentage, 100)) / 100


@pytest.mark.parametrize(
    "text", ["", "+20%", "<score>+2", "<score>0.4</score>", "<score>+NN%</score>", "<score>1%</score><score>2%</score>"]
)
def test_an_unparsable_answer_is_not_zero(text):
    assert math.isnan(read_hop(Answer(text))) and read_hop(Answer("<score>0</score>")) == 0


def judge(request):
    """Exact hops, for frames whose level is their progress in percent."""
    before, after = request.levels[2], request.levels[5]
    hop = (after - before) / (100 - before if after > before else before or 1)
    return f"<score>{100 * hop:+.6f}%</score>"


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"guard": 1}])
def test_exact_hops_give_the_truth_even_across_a_lost_frame(scripted, grey_clip, settings):
    model = scripted(Dopamine, lambda r: "?" if 33 in r.levels else judge(r), **settings)
    clip = grey_clip([0, 20, 60, 33, 45, 67], examples=[[0, 100]])
    assert_allclose(model.progress(clip, "fold"), [0, 0.2, 0.6, np.nan, 0.45, 0.67], atol=1e-6)
    assert {request.levels[1] for request in model.requests} == {100}
    assert_allclose(
        model.pair_scores(clip, np.array([[0, 1], [1, 2], [2, 4], [4, -1]]), "fold"), [0.2, 0.5, -0.25, 0.4]
    )
    with pytest.raises(Unusable, match=r"answered '\?'"):
        model.progress(clip.take([0, 3]), "fold")


def test_disagreeing_estimates_are_fused(scripted, grey_clip):
    hops = {(0, 1): 40, (100, 1): -60, (1, 2): 25, (0, 2): 50, (100, 2): -30}
    for guard, last in [(None, 0.583333), (1, 0.556597)]:
        model = scripted(Dopamine, lambda r: f"<score>{hops[r.levels[2], r.levels[5]]}%</score>", guard=guard)
        assert_allclose(model.progress(grey_clip([0, 1, 2], examples=[[0, 100]]), "fold"), [0, 0.4, last], atol=1e-5)
        assert len(model.requests) == 5
    assert model.success(None, "", np.array([0, 0.94])) < 0.5 < model.success(None, "", np.array([0, 0.95]))
    assert np.isnan(model.success(None, "", np.array([0, np.nan])))


@pytest.mark.parametrize(("cameras", "after"), [(3, [2, 102, 202]), (2, [2, 102, 102]), (1, [2, 2, 2])])
def test_the_eight_images(scripted, grey_clip, cameras, after):
    model = scripted(Dopamine, judge)
    model.progress(grey_clip([1, 2], cameras, examples=[[0, 99]], size=(480, 640)), "fold")
    assert sorted(r.levels for r in model.requests) == [
        [1, 99, *(level - 1 for level in after), *after],
        [1, 99, 99, 99, 99, *after],
    ]
    assert [image.shape[:2] for image in model.requests[0].images[:2]] == [(240, 320), (97, 130)]


def test_a_goal_and_template_of_the_users(scripted, grey_clip, tmp_path):
    Image.new("L", (200, 100), 90).save(goal := tmp_path / "goal.png")
    (template := tmp_path / "mine.txt").write_text("\n`{task}` {}" + "<image>" * 8 + "{task}\n")
    model = scripted(Dopamine, judge, goal=str(goal), template=str(template), mode="forward")
    model.progress(grey_clip([1, 2]), "<image>")
    assert model.shots == 0 and model.requests[0].text == "\n`< image>` {}[1][90][1][1][1][2][2][2]< image>\n"
    with pytest.raises(Unusable, match="other successful"):
        scripted(Dopamine, judge).progress(grey_clip([1, 2]), "fold")
    template.write_text("{task}<image>")
    with pytest.raises(UserError, match="needs 8 of <image>, but has 1"):
        scripted(Dopamine, judge, template=str(template))


def test_the_prompt_is_read_from_its_authors_program_without_running_it(scripted, grey_clip, tmp_path):
    program = tmp_path / "inference.py"
    program.write_text(f'raise SystemExit\nNAME = "x"\nPROMPT = """\nDo `{{task}}`{"<image>" * 8}\n"""\n')
    model = scripted(Dopamine, judge, template=program, mode="forward")
    model.progress(grey_clip([1, 2], examples=[[0, 90]]), "fold")
    assert model.requests[0].text == "\nDo `fold`[1][90][1][1][1][2][2][2]\n"
    for text, said in [("<!DOCTYPE html>", "is not Python"), ("A = '{task}'\nB = '{task}'", "has 2 string constants")]:
        program.write_text(text)
        with pytest.raises(UserError, match=said):
            scripted(Dopamine, judge, template=program)


def test_released_weights_with_our_prompt_are_warned_of(scripted, capsys, tmp_path):
    def warnings(**settings):
        Dopamine(endpoint=endpoint, **settings)
        return capsys.readouterr().err

    endpoint = scripted(Dopamine, judge).endpoint
    template = tmp_path / "prompt.txt"
    template.write_text("{task}" + "<image>" * 8)
    assert "give it as model.template" in warnings() and "advise" not in warnings()
    assert not warnings(template=template) and not warnings(vlm="Qwen/Qwen3-VL-8B-Instruct")
    assert "advise tanhuajie2001/Robo-Dopamine-GRM-2.0" in warnings(vlm="x/Robo-Dopamine-GRM-3B", template=template)
