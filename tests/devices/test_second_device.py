"""Runs the tests in on_second_device/ in a process of their own, since torch cannot forget a device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("on_second_device")


def run_tests(*files, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--confcutdir", FOLDER]
    done = subprocess.run(
        [*command, *(FOLDER / file for file in files)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_part_runs_on_the_second_device(spoiled):
    run_tests("rules.py", "planted_faults.py", "training.py", "judging.py", VLA_RL_TEST_EPISODES=str(spoiled))


def test_lerobot_families_run_on_the_second_device():
    if os.environ.get("VLA_RL_TEST_LEROBOT") != "required":
        pytest.importorskip("lerobot")
    run_tests("flow_families.py")
