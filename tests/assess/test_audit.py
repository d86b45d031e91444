from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import assess
from vla_rl._settings.assess import AUDIT_LOOPS
from vla_rl.assess._trials import loop_ends, loop_frames


def failing(result):
    return {name for name, check in result["checks"].items() if check["passed"] is False and check["decides"]}


def test_the_ground_truth_passes_on_episodes_that_go_wrong_as_named(progress):
    result = progress("audit", "model=truth", "env.tasks=libero_object/0,libero_goal/1", "episodes=1")
    assert result["fit"] and result["verdict"] == "Fit to train on." and not failing(result)
    kinds = result["kinds"]
    assert [kinds[kind]["successes"] for kind in ("expert", "retry", "stall", "drop", "wrong_object")] == [
        2,
        2,
        0,
        0,
        0,
    ]
    assert max(kinds["drop"]["true_gain"], kinds["wrong_object"]["true_gain"]) < 0.3


def test_a_frame_counter_and_a_constant_fail(progress, spoiled):
    counter, constant = (progress("audit", f"model={name}", f"data={spoiled}") for name in ("counter", "constant"))
    assert counter["checks"]["voc"]["value"] == pytest.approx(1) and not counter["fit"] and not constant["fit"]
    assert failing(counter) >= {"success_auroc", "false_successes", "reversed_voc", "frozen_range", "gain_a_loop"}
    assert (
        failing(constant) >= {"voc", "truth_correlation", "found_successes"} and "does not rise" in constant["verdict"]
    )
    assert progress("audit", "model=truth", f"data={spoiled}")["fit"]


def test_a_slight_drift_that_voc_cannot_see_is_caught(progress, block_finder, blocks):
    honest, drifting = (progress("audit", f"data={blocks}", block_finder, f"model.drift={d}") for d in (0, 0.004))
    assert honest["fit"] and "Not measured: truth correlation" in honest["verdict"]
    assert failing(drifting) == {"frozen_range", "gain_a_loop"}


def test_pair_scores_that_pay_for_loops_are_reported(blocks, tmp_path):
    class Eager:
        def progress(self, clip, instruction):
            return (clip.frames.max((1, 3)) > 128).argmax(1) / 48

        def pair_scores(self, clip, pairs, instruction):
            return np.diff(self.progress(clip, instruction)[pairs])[:, 0] + 0.01

    checks = assess.audit(Eager(), tmp_path / "out", data=blocks)["checks"]
    assert checks["pair_reward_a_loop"]["value"] == pytest.approx(0.06) and checks["gain_a_loop"]["value"] == 0
    assert checks["wrong_instruction_gain"]["value"] == pytest.approx(1)


@given(st.integers(2 * AUDIT_LOOPS + 2, 300))
def test_a_looping_clip_keeps_its_length_and_comes_back(frames):
    order, ends = loop_frames(frames), loop_ends(frames)
    assert len(order) == frames and order[0] == 0 and len(ends) == AUDIT_LOOPS + 1 and ends[-1] == frames - 1
    assert all(order[first:last].min() == frames // 4 for first, last in pairwise(ends))
