"""test_second_device.py runs this folder. Its files are so named that pytest does not collect them by itself."""

import os
from pathlib import Path

import pytest

from vla_rl._gpu_check import second_device
from vla_rl._gpu_check.models import Model


@pytest.fixture(scope="session", autouse=True)
def device():
    return second_device.install()


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="session")
def small(scratch):
    return lambda name: Model(name, scratch, full_size=False)


@pytest.fixture(scope="session")
def recorded():
    """The folder of recorded episodes, some of which fail."""
    return Path(os.environ["VLA_RL_TEST_EPISODES"])
