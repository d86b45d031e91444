"""SmolVLA, pi0 and pi0.5 on the second device, in bfloat16. These tests need lerobot."""

import pytest

from vla_rl._gpu_check.plan import LEROBOT_MODELS
from vla_rl._gpu_check.worker import run_check


@pytest.mark.parametrize("check", ["agrees_with_cpu", "ratios_start_at_1", "updates", "save_and_load"])
@pytest.mark.parametrize("model", LEROBOT_MODELS, scope="module")
def test_the_check_passes(scratch, device, model, check):
    outcome = run_check(f"{model}.{check}", scratch, device)
    assert outcome.passed, outcome.figures.get("traceback", outcome.detail)
