import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._topreward import TOPReward, normalise


def believer(request):
    """The probability of True is the last frame's level, in percent. At 0 it is not among those listed."""
    level = request.levels[-1]
    return [{" False": -0.1} | ({" True": math.log(level / 200), "True": math.log(level / 200)} if level else {})]


@given(st.lists(st.floats(-30, 0), min_size=2, max_size=16), st.floats(-5, 0))
def test_the_curve_keeps_order_and_ignores_level(scores, shift):
    scores = np.array(scores)
    curve = normalise(scores, 0.5)
    assert curve.min() == 0 and curve.max() == pytest.approx(min(np.ptp(scores) / 0.5, 1))
    assert (np.diff(curve[np.argsort(scores)]) >= 0).all()
    assert_allclose(normalise(scores + shift, 0.5), curve, atol=1e-9)


def test_a_constant_score_stays_flat():
    assert normalise(np.array([-3, -3 + 1e-6, -3]), 0.5).max() < 1e-5


def test_prefixes_curve_and_raw_success(scripted, grey_clip):
    model, clip = scripted(TOPReward, believer), grey_clip([5, 0, 10, 20, 40])
    progress = model.progress(clip, "stack")
    assert_allclose(progress, [0, np.nan, 1 / 3, 2 / 3, 1])
    assert model.success(clip, "stack", progress) == pytest.approx(0.2)
    assert (model.usage["queries"], model.usage["unparsed"]) == (5, 1)
    assert sorted(r.levels for r in model.requests) == [[5, 0, 10, 20, 40][:n] for n in range(1, 6)]
    body = model.requests[0].body
    assert body["continue_final_message"] and not body["add_generation_prompt"] and body["max_tokens"] == 1
    assert model.success(grey_clip([9, 9]), "stack", progress) == pytest.approx(0.09)
    assert model.success(grey_clip([4, 0, 9]), "stack", progress) == pytest.approx(0.06)
    assert np.isnan(model.success(grey_clip([9, 0]), "stack", progress))


def test_long_prefixes_are_thinned_and_keep_their_ends(scripted, grey_clip):
    model = scripted(TOPReward, believer, new_turn=True)
    model.success(grey_clip(range(1, 32)), "stack", None)
    assert list(range(1, 32, 2)) in [r.levels for r in model.requests]
    assert "continue_final_message" not in model.requests[0].body


def test_what_an_endpoint_cannot_give_is_said(scripted, grey_clip):
    with pytest.raises(Unusable, match=r"no probability for True.*False"):
        scripted(TOPReward, believer).progress(grey_clip([0, 0]), "stack")
    with pytest.raises(UserError, match="no log-probabilities") as caught:
        scripted(TOPReward, lambda r: "True").progress(grey_clip([0, 1]), "stack")
    assert caught.type is UserError
