import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from vla_rl._support.errors import Unusable
from vla_rl.progress._vlac import VLAC, accumulate, read_number, reference_frames
from vla_rl.progress._vlm.queries import Answer
from vla_rl.types import Clip

RULES = ("default", "inverse", "mixed")
PAIR = (
    "Image-1: [{}]\nImage-2: [{}]\nCompare two images and evaluate whether the second image is closer to achieving "
    "task objectives compared to the first image. + score means the second image is closer, - score means the first "
    "image is closer\nResponse the relative progressing of target task follow <score>. The target task is: "
    "<task> stack </task> <score>"
)


@pytest.mark.parametrize(
    ("rule", "scores", "values"),
    [
        ("default", [20, 50, -25, 40], [0, 20, 60, 50, 70]),
        ("mixed", [20, 50, -25, 40], [0, 20, 60, 46.666667, 68]),
        ("inverse", [20, 50, -25, 40], [0, 20, 60, 46.666667, 68]),
        ("default", [20, -25], [0, 20, 0]),
        ("mixed", [20, -25], [0, 20, 15]),
        ("inverse", [20, -25], [0, 20, -6.666667]),
        ("default", [20, 25, -33.333333], [0, 20, 40, 20]),
        ("mixed", [60, -100], [0, 60, 10]),
        ("inverse", [100, -50], [0, 100, 98]),
    ],
)
def test_accumulation(rule, scores, values):
    assert_allclose(100 * accumulate(np.array(scores) / 100, rule), values, atol=1e-5)


@given(st.lists(st.floats(0, 0.95), min_size=1, max_size=20))
def test_exact_labels_give_back_any_path(path):
    path = np.array([0, *path])
    assert_allclose(accumulate(np.diff(path) / (1 - path[:-1])), path, atol=1e-9)


@given(st.lists(st.floats(-1, 1), max_size=20), st.sampled_from(RULES))
def test_values_are_finite_and_move_with_the_score(scores, rule):
    values = accumulate(np.array(scores), rule)
    assert np.isfinite(values).all() and values.max() <= 1
    assert (np.diff(values) * np.sign(scores) >= -1e-12).all()


def spoken(*steps):
    tokens = [next(iter(step)) for step in steps]
    return Answer("".join(tokens), False, tokens, [[(t, math.log(p)) for t, p in step.items()] for step in steps])


def test_soft_numbers():
    digit = {"3": 0.6, "4": 0.3, "9": 0.05}
    assert read_number(spoken(digit), soft=True) == pytest.approx(3.333333)
    assert read_number(spoken(digit)) == 3
    assert read_number(spoken({"-": 1}, {"12": 0.5, "8": 0.25, "x": 0.25}), soft=True) == pytest.approx(-32 / 3)
    assert read_number(spoken(digit, {"0": 0.5, "5": 0.5}), soft=True) == pytest.approx(35.833333)
    assert read_number(spoken({"1": 1}, {".": 1}, digit), soft=True) == pytest.approx(1.3333333)


@pytest.mark.parametrize(
    "answer", [Answer(""), Answer("Image 2"), Answer("2 is closer"), Answer("nan"), Answer("1", True)]
)
def test_only_a_whole_bare_number_is_read(answer):
    assert math.isnan(read_number(answer))


def critic(request):
    """Exact labels, for frames whose level is their progress in percent."""
    before, after = request.levels[-2:]
    return f"{100 * (after - before) / (100 - before):+.6f}"


def test_pairs_curves_and_the_released_format(scripted, grey_clip):
    model, clip = scripted(VLAC, critic), grey_clip([0, 20, 40, 20, 90])
    assert_allclose(model.pair_scores(clip, np.array([[1, 2]]), "stack"), [0.25])
    (request,) = model.requests
    assert request.text == PAIR.format(20, 40) and request.body["temperature"] == 0
    assert request.body["messages"][0] == {
        "role": "system",
        "content": "You are a visual-language assistant designed to interpret spatial and task-related information "
        "from images and text. Provide precise, context-aware responses and actionable guidance to assist in "
        "achieving task objectives.",
    }
    assert_allclose(model.pair_scores(clip, np.array([[2, 1], [4, 0]]), "stack"), [-1 / 3, -1], atol=1e-6)
    assert_allclose(model.progress(clip, "stack"), [0, 0.2, 0.4, 0.2, 0.9], atol=1e-6)
    assert_allclose(model.swapped_progress(clip.take([0, 1, 2]), "stack"), [0, 0.25, 0.5], atol=1e-6)


def test_one_shot_format(scripted, grey_clip):
    assert reference_frames(100, 6) == list(zip([0, 19, 39, 59, 79, 99], [0, 20, 40, 60, 80, 100], strict=True))
    model = scripted(VLAC, critic, shots=1, example_frames=4)
    model.pair_scores(grey_clip([1, 2, 3], examples=[range(200, 204)]), np.array([[1, 2]]), "stack")
    assert model.requests[0].text == (
        "<trajectory> <task> the example's task </task>: 0% [200]\n 33% [201]\n 66% [202]\n 100% [203]\n</trajectory>"
        "0% [1]\nThis image is the trajectory beginning of the following two images\n" + PAIR.format(2, 3)
    )


def test_done_sees_the_last_frame_stretched_by_lanczos(scripted):
    frames = np.random.default_rng(0).integers(0, 256, (2, 30, 50, 3), np.uint8)
    model = scripted(VLAC, lambda r: "1")
    assert model.success(Clip({"front": frames}), "stack", None) == 1
    (request,) = model.requests
    assert_array_equal(request.images, [Image.fromarray(frames[1]).resize((448, 448), Image.Resampling.LANCZOS)])
    assert request.text.partition("]")[2] == (
        "The 1 means yes, the 0 means no. Check if the robot has completed its task: <task> stack </task> <done>"
    )


def test_soft_done_counts_from_nine_tenths(scripted, grey_clip):
    def unsure(request):
        p = request.levels[0] / 100
        return [{"1": math.log(p), "0": math.log(1 - p)}, {"<|im_end|>": 0}]

    model = scripted(VLAC, unsure, soft=True)
    assert model.success(grey_clip([0, 72]), "stack", None) == pytest.approx(0.4)
    assert model.success(grey_clip([0, 95]), "stack", None) == 1
    assert np.isnan(scripted(VLAC, lambda r: "7").success(grey_clip([0, 1]), "stack", None))


@pytest.mark.parametrize("fault", ["no idea", "250", (400, "the image is refused", {})])
def test_a_lost_step_is_bridged_by_asking_across_it(scripted, grey_clip, fault):
    model = scripted(VLAC, lambda r: fault if 40 in r.levels else critic(r))
    assert_allclose(model.progress(grey_clip([0, 20, 40, 60, 80]), "stack"), [0, 0.2, np.nan, 0.6, 0.8], atol=1e-6)
    assert model.requests[-1].levels == [20, 60] and model.usage["unparsed"] == 2
    with pytest.raises(Unusable, match=r"no idea|250|image is refused"):
        model.progress(grey_clip([0, 40]), "stack")
