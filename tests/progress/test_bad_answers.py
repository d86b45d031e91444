"""One bad answer from a VLM costs one frame, and is not cached, whichever model asked."""

import itertools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from vla_rl import Unusable
from vla_rl.progress import GVL, VLAC, Dopamine, TOPReward

LEVELS = [0, 10, 30, 45, 60, 80]  # each frame's grey level is its progress in percent


def percentages(request):
    return "\n".join(f"Frame {n}: {level}%" for n, level in re.findall(r"Frame (\d+): \[(\d+)\]", request.text))


def share_of_the_rest(request):
    before, after = request.levels[-2:]
    return f"{100 * (after - before) / (100 - before):+.6f}"


def hop(request):
    before, after = request.levels[2], request.levels[5]
    return f"<score>{100 * (after - before) / (100 - before if after > before else before):+.6f}%</score>"


def log_prob(request):
    return [{" True": (request.levels[-1] - 80) / 8}]


TRUTHFUL = {GVL: percentages, VLAC: share_of_the_rest, Dopamine: hop, TOPReward: log_prob}
BAD = {"prose": "A robot is on a table.", "filtered": {"finish_reason": "content_filter"}}


@pytest.mark.parametrize("bad", BAD.values(), ids=BAD)
@pytest.mark.parametrize(("kind", "turn"), [(GVL, 0), (VLAC, 2), (Dopamine, 2), (Dopamine, 7), (TOPReward, 2)])
def test_one_bad_answer_costs_one_frame_and_is_asked_again(scripted, grey_clip, kind, turn, bad):
    turns = itertools.count()
    model = scripted(kind, lambda r: bad if next(turns) == turn else TRUTHFUL[kind](r), concurrency=1)
    clip = grey_clip(LEVELS, examples=[[0, 100]])
    truth = np.divide(LEVELS, 80 if kind is TOPReward else 100)

    progress = model.progress(clip, "stack")
    known = np.isfinite(progress)
    assert known.sum() >= len(LEVELS) - 1 and model.usage["unparsed"] == 1
    assert_allclose(progress[known], truth[known], atol=1e-6)

    asked = len(model.requests)
    assert_allclose(model.progress(clip, "stack"), truth, atol=1e-6)
    assert model.requests[asked].body == model.requests[turn].body


@pytest.mark.parametrize("spoiled", [1, 4])
def test_a_frame_that_spoils_every_gvl_answer_costs_only_itself(scripted, grey_clip, spoiled):
    model = scripted(GVL, lambda r: BAD["filtered"] if LEVELS[spoiled] in r.levels else percentages(r))
    wanted = np.where(np.arange(len(LEVELS)) == spoiled, np.nan, np.divide(LEVELS, 100))
    assert_allclose(model.progress(grey_clip(LEVELS), "stack"), wanted)


def test_a_gvl_answer_that_stops_early_is_filled_in(scripted, grey_clip):
    replies = [lambda r: percentages(r).splitlines()[0], percentages]
    model = scripted(GVL, lambda r: replies.pop(0)(r))
    assert_allclose(model.progress(grey_clip(LEVELS), "stack"), np.divide(LEVELS, 100))


def test_gvl_soon_gives_up_on_a_vlm_that_never_answers_in_form(scripted, grey_clip, answer_cache):
    model = scripted(GVL, lambda r: BAD["prose"])
    with pytest.raises(Unusable, match="A robot is on a table"):
        model.progress(grey_clip(range(16)), "stack")
    assert len(model.requests) == 4 and not answer_cache.exists()
