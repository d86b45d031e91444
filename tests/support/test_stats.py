import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl._benchmarks._seeds import pool
from vla_rl._support.stats import paired, tally, wilson


def outcomes(both, wins, losses, neither):
    return [1] * (both + wins) + [0] * (losses + neither), [1] * both + [0] * wins + [1] * losses + [0] * neither


def test_wilson_intervals():
    assert wilson(25, 50) == pytest.approx([0.366445, 0.633555], abs=1e-6)  # 0.5 -+ z / (2 sqrt(n + z^2))
    assert wilson(50, 50) == pytest.approx([0.928652, 1], abs=1e-6)  # n / (n + z^2)


def test_the_paired_test_counts_only_the_starts_that_differ():
    pair = paired(*outcomes(30, 9, 1, 10))
    assert (pair["difference"], pair["p_value"]) == pytest.approx((0.16, 2 * (1 + 10) / 2**10))


def test_agreement_narrows_the_interval():
    (low, high), (wide_low, wide_high) = (
        paired(*outcomes(*cells))["interval"] for cells in ((22, 5, 1, 22), (12, 15, 11, 12))
    )
    assert wide_low < low < 0.08 < high < wide_high


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_swapping_the_policies_mirrors_the_comparison(pairs):
    first, second = zip(*pairs, strict=True)
    forward, backward = paired(first, second), paired(second, first)
    low, high = forward["interval"]
    assert -1 - 1e-9 <= low <= forward["difference"] <= high <= 1 + 1e-9
    assert backward["interval"] == pytest.approx([-high, -low]) and backward["p_value"] == pytest.approx(
        forward["p_value"]
    )


def test_seeds_are_pooled_and_their_band_covers_how_runs_differ():
    def run(flags, final):
        score = tally(flags) | {"tasks": {"a": {"outcomes": flags}}, "curve": [[0, 0.0], [8, final]], "gain": {"x": 0}}
        return {"arms": {"x": score}, "validation_episodes": 8}

    arm = pool([run([1, 1], 1.0), run([0, 1], 1.0), run([0, 0], 0.0)])["arms"]["x"]
    assert (arm["successes"], arm["episodes"], arm["by_seed"]) == (3, 6, [2, 1, 0])
    assert arm["curve"] == [[0, 0, 0, 0], [8, pytest.approx(2 / 3), 0, 1]]
