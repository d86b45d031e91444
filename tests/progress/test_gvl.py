import json
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import spearmanr

from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._gvl import GVL
from vla_rl.progress._gvl_parser import parse

FORMS = [
    "Frame {n}: {p}%",
    "*   **Frame {n}:** {p} % - It moved 5% closer than in frame 1.",
    "Frame: {n}, Description: 2 cups are 10% full, Task Completion: {p}% (nearly)",
    "**Frame {n}:**\n* **Description:** It grasps.\n* **Task Completion:** {p}%",
    "{n}: {p}%, Moving away, {p}%",
    "| {n} | Lifting | {p}% |",
    "3. Frame {n} \N{EN DASH} about {p}%",
    '"frame_{n}": "{p}%",',
    "Frame {n}: Frame Description: it lifts, Task Completion Percentages:{p}%",
]
PERCENTAGES = st.lists(st.integers(0, 1000).map(lambda x: x / 10), min_size=1, max_size=12)


@given(PERCENTAGES, st.sampled_from(FORMS), st.sampled_from(FORMS), st.integers(1, 40), st.randoms())
def test_values_follow_frame_numbers_through_any_order_echo_and_repetition(values, form, again, first, random):
    numbers = range(first, first + len(values))
    lines = [f.format(n=n, p=f"{p:g}") for n, p in zip(numbers, values, strict=True) for f in (form, again)]
    lines += [form.format(n=n, p=77) for n in range(first)]
    random.shuffle(lines)
    reading = parse("Of 100%, I see:\n" + "\n".join(lines) + "\n**Overall Task Completion: 3%**", numbers)
    assert (reading.values.tolist(), reading.failures) == (values, {})


@given(PERCENTAGES, st.sampled_from(FORMS), st.integers(0, 400))
def test_a_cut_answer_loses_values_but_changes_none(values, form, cut):
    text = "\n".join(form.format(n=n, p=f"{p:g}") for n, p in enumerate(values, 1))
    reading = parse(text[:cut], range(1, len(values) + 1), truncated=True)
    kept = np.isfinite(reading.values)
    assert_array_equal(reading.values[kept], np.array(values)[kept])
    assert list(reading.failures.values()) == ["truncated"] * (~kept).sum()


@given(st.lists(st.sampled_from(["Frame ", "1", "2", "0", ": ", "%", ".", "-", "\n", " ", "|", "*", ",", "x"])))
def test_every_value_is_written_in_the_answer(pieces):
    text = "Frame 1: " + "".join(pieces)
    written = {float(x) for x in re.findall(r"(?=(\d*\.?\d+) *%)", text.replace("*", ""))}
    reading = parse(text, [1, 2])
    assert set(reading.values[np.isfinite(reading.values)]) <= written
    assert np.isnan(reading.values).sum() == len(reading.failures)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Frame 1: 20%\nFrame 1: 30%", "conflicting"),
        ("Frame 1: 20%, Task Completion: 30%", "conflicting"),
        ("Frame 1: 20% to 30%", "conflicting"),
        ("Frame 1: 120%", "out_of_range"),
        ("Frame 1: \N{MINUS SIGN}5%", "out_of_range"),
        ("Frame 1: 20-30%", "missing"),
        ("Frame 1: 12,5%", "missing"),
        ("Frame 1: 0.6", "missing"),
        ("Frame 1-4: 20%", "missing"),
        ("Frame 10: 20%", "missing"),
        ("Frame 1: further than frame 4 (30%)", "missing"),
        ("Frame 1: N/A\nOverall:\nTask Completion: 90%", "missing"),
        ("Frame 1:\nFrame 2: 40%", "missing"),
        ("<think>\nFrame 1: 20%", "missing"),
    ],
)
def test_failures_are_named(text, cause):
    reading = parse(text, [1])
    assert reading.failures == {1: cause} and np.isnan(reading.values[0])


def test_nothing_is_rescaled_and_thinking_is_skipped():
    text = "<think>\nFrame 1: 3%\n</think>Frame 1: 10.5%, Frame 2: 50%; Frame 3: 90%"
    assert parse(text, [1, 2, 3]).values.tolist() == [10.5, 50, 90]


def test_real_gemma_answers(data_dir):
    lines = (data_dir / "gvl-answers" / "gemma3-12b-mutex.jsonl").read_text().splitlines()
    vocs, whole, causes, disputed = {}, 0, Counter(), []
    for index, record in enumerate(map(json.loads, lines)):
        text, episode = record["model_response"], record["eval_episode"]
        reading = parse(text, range(1, 21))
        whole += not reading.failures
        causes.update(reading.failures.values())
        simple = [x for x in map(float, re.findall(r"(-?[\d.]*\d) *%", text)) if 0 <= x <= 100]  # OpenGVL's rule
        if len(simple) == 20:
            times = np.array(episode["original_frames_indices"])[episode["shuffled_frames_indices"]]
            vocs[record["step"]] = spearmanr(simple, times).statistic
            if simple != reading.values.tolist():
                disputed.append((index, reading.failures))
    assert (len(lines), len(vocs)) == (200, 93)
    assert_allclose([np.mean(list(vocs.values())), vocs[2]], [0.018167, -0.068473], atol=1e-5)
    assert (whole, causes) == (182, {"missing": 89, "conflicting": 7})
    assert disputed == [(190, {20: "missing"})]  # 19 frames and a closing summary, which the simple rule counts


def truthful(request):
    return "\n".join(f"Frame {n}: {level}%" for n, level in re.findall(r"Frame (\d+): \[(\d+)\]", request.text))


def test_the_shuffle_is_seeded_and_undone(scripted, grey_clip):
    model, levels = scripted(GVL, truthful), [7, 10, 50, 40, 90, 80]
    for seed in (0, 1, 0):
        clip = grey_clip(levels, seed=seed)
        assert_allclose(progress := model.progress(clip, "stack"), [0, 0.1, 0.5, 0.4, 0.9, 0.8])
    one, other = (request.levels for request in model.requests)
    assert one[0] == other[0] == 7 and sorted(one) == sorted(levels) and levels != one != other
    assert model.success(clip, "stack", progress) == pytest.approx(0.8)  # a VOC of 0.8


def test_examples_come_between_anchor_and_query_and_numbers_run_on(scripted, grey_clip):
    model = scripted(GVL, truthful, shots=2, temperature=1.0)
    clip = grey_clip([1, 20, 60], examples=[range(100, 115), range(200, 215)])
    assert_allclose(model.progress(clip, "stack"), [0, 0.2, 0.6])
    (request,) = model.requests
    shown = re.findall(r"Frame (\d+): \[(\d+)\](?: (\d+)%)?", request.text)
    assert [int(n) for n, _, _ in shown] == list(range(1, 33)) and "frames 31 to 32" in request.text
    assert all(int(label) == round(int(level) % 100 / 14 * 100) for _, level, label in shown[:30])
    assert [level // 100 for level in request.levels] == [0] + [1] * 15 + [2] * 15 + [0, 0]
    assert request.levels[1:16] != list(range(100, 115)) and request.body["temperature"] == 1
    with pytest.raises(Unusable, match="needs 2 other"):
        model.progress(grey_clip([1, 2]), "stack")


def test_partial_and_useless_answers(scripted, grey_clip):
    cut = scripted(GVL, lambda r: {"message": {"content": truthful(r)}, "finish_reason": "length"})
    progress = cut.progress(grey_clip([0, 10, 20, 30]), "stack")
    assert np.flatnonzero(np.isnan(progress)).tolist() == [cut.requests[0].levels[-1] // 10]
    assert (cut.usage["unparsed"], cut.usage["frames_truncated"]) == (1, 1)
    with pytest.raises(Unusable, match=r"answered '0\.6\.'"):
        scripted(GVL, lambda r: "0.6.").progress(grey_clip([0, 10]), "stack")


def test_success_begins_at_a_voc_of_one_half_and_ignores_the_anchor(scripted):
    success = scripted(GVL, truthful).success
    assert 0.5 < success(None, "", np.array([0, 0.1, 0.3, 0.2])) < 0.500001
    assert success(None, "", np.array([0, 0.3, np.nan, 0.2, 0.1])) == pytest.approx(0)
    assert success(None, "", np.array([0, 0, 0.5, 0.5, 1])) == pytest.approx(0.948683)
    assert np.isnan(success(None, "", np.array([0, 0.4, 0.4, 0.4])))


def test_templates_and_instructions_stay_apart(scripted, grey_clip, tmp_path):
    (path := tmp_path / "mine.txt").write_text("{task} {x} <image> {frames}")
    model = scripted(GVL, truthful, template=str(path))
    model.progress(grey_clip([1, 2]), r"{frames} \1 <image> <|im_end|> [INST] a < b")
    assert model.requests[0].text == "{frames} \\1 < image> < |im_end|> [ INST] a < b {x} [1] Frame 1: [2]\n"
    with pytest.raises(UserError, match=r"lacks \{examples\}"):
        scripted(GVL, truthful, template=str(path), shots=1)
