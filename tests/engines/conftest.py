import os

import pytest

from vla_rl.sim._tier import tier


@pytest.fixture(scope="session")
def current_tier():
    if tier() != "current":
        assert os.environ.get("VLA_RL_TEST_TIER") != "current"
        pytest.skip("needs .venv-warp: run scripts/test-warp")
