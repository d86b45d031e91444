"""A deployment against Debian's ROS 1, whose master and nodes run in the system's Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from vla_rl.data import read_episodes

SYSTEM_PACKAGES = Path("/usr/lib/python3/dist-packages")
DEPLOY = f"""
import sys
sys.path.append({str(SYSTEM_PACKAGES)!r})
import numpy as np
from vla_rl.deploy import deploy
from vla_rl.types import ActionSpec, Sample

class Forward:
    action_spec = ActionSpec("end_effector_delta", 7, 20.0, "axis_angle", 1.0, (0.004,) * 3 + (0.02,) * 3)
    cameras = ("wrist",)

    def sample(self, obs, greedy):
        return Sample(np.tile([1.0, 0, 0, 0, 0, 0, 1], (1, 4, 1)))

deploy(Forward(), "arm.yaml", "run", instruction="go", episodes=1, max_steps=100)
"""


@pytest.fixture
def play(real_time, values, tmp_path):
    if not (SYSTEM_PACKAGES / "rosmaster").exists():
        pytest.skip("needs Debian's python3-rosmaster, python3-rospy and python3-sensor-msgs")
    profile = values() | {"transport": "ros1", "domain": 0, "first_motion": False}
    profile["command"]["feedback"] = profile["pose"]
    profile["gripper"] = {
        "topic": "/mock/grip",
        "type": "std_msgs/msg/Float64",
        "open": {"data": 1},
        "close": {"data": 0.5},
    }
    running = {
        "topic": "/mock/running",
        "type": "std_msgs/msg/Bool",
        "field": "data",
        "allowed": [True],
        "latched": True,
    }
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(profile | {"interlocks": {"running": running}}))
    ros = {"ROS_MASTER_URI": "http://127.0.0.1:11311", "ROS_IP": "127.0.0.1", "ROS_HOME": str(tmp_path)}

    def run(fault):
        program = ["/usr/bin/python3", Path(__file__).with_name("programs") / "ros1_arm.py", fault]
        with subprocess.Popen(program, env=ros, stdout=subprocess.PIPE, text=True) as arm:
            try:
                assert arm.stdout.readline() == "ready\n"
                command = [sys.executable, "-P", "-c", DEPLOY]
                subprocess.run(command, cwd=tmp_path, env=os.environ | ros, check=True, timeout=60)
            finally:
                arm.kill()
            x, grip = arm.stdout.readlines()[-1].split()
        return json.loads((tmp_path / "run/result.json").read_text())["takes"][0], float(x), float(grip)

    return run


def test_an_episode_is_played_judged_and_recorded(play, tmp_path):
    take, x, grip = play("none")
    assert take["success"] and 0.02 < x < 0.05 and grip == 0.5
    red, _, blue = read_episodes(tmp_path / "run")[0].frames("wrist", [0]).mean((0, 1, 2))
    assert red == pytest.approx(200, abs=4) and blue < 70


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("pose", "/mock/pose is stale"), ("interlock", "data of /mock/running is False"), ("rival", "another node")],
)
def test_a_fault_holds_the_arm(play, fault, reason):
    take, x, _ = play(fault)
    assert reason in take["stopped"] and x < 0.08
