import json
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import yaml

from vla_rl.real import load_profile, write_guard
from vla_rl.real._profile import BUTTONS
from vla_rl.types import Sample, Score

PROGRAMS = Path(__file__).with_name("programs")


def profile_values(command="pose", prefix="/mock"):
    """For `mock_arm`. A full action is 4 mm or 4 mrad, so 0.08 a second."""
    values = {
        "domain": 77,
        "namespace": f"{prefix}/guard",
        "joint_states": f"{prefix}/joints",
        "joints": list("abc"),
        "cameras": {"wrist": f"{prefix}/camera"},
        "image_size": 16,
        "command": {"type": command, "topic": f"{prefix}/drive"},
        "gripper": {"action": f"{prefix}/gripper", "type": "test_msgs/action/Fibonacci"},
        "joy": {"topic": f"{prefix}/joy", "buttons": {name: number for number, name in enumerate(BUTTONS)}},
        "limits": {"step": 0.01, "speed": 0.2},
    }
    values["gripper"] |= {"open": {"order": 0}, "close": {"order": 1}}
    if command == "trajectory":
        values["limits"]["joints"] = {name: [-1, 1] for name in "abc"}
        return values | {"actions": {"space": "joint_delta", "rate_hz": 20, "scale": [0.004] * 3}}
    values["limits"] |= {"workspace": {axis: [-1, 1] for axis in "xyz"}, "turn": 0.1, "turn_speed": 1}
    actions = {"space": "end_effector_delta", "rate_hz": 20, "scale": [0.004] * 3 + [0.02] * 3}
    return values | {"frame": "base", "pose": f"{prefix}/pose", "actions": actions}


@pytest.fixture(scope="session")
def values():
    return profile_values


@pytest.fixture(scope="session")
def own_policy():
    """A user's class: a plain module that meets the Policy protocol."""
    import torch

    class Linear(torch.nn.Module):
        cameras = ("wrist",)
        temperature = 1.0

        def __init__(self, action_spec, state_size):
            super().__init__()
            self.action_spec = action_spec
            self.weight = torch.nn.Parameter(torch.zeros(state_size, action_spec.size))
            self.bias = torch.nn.Parameter(torch.zeros(action_spec.size))

        def rl_parameters(self):
            return self.parameters()

        def distribution(self, state):
            return torch.distributions.Normal((torch.tensor(state) @ self.weight + self.bias)[:, None], 0.3)

        @torch.no_grad()
        def sample(self, obs, greedy):
            normal = self.distribution(obs.state)
            actions = normal.mean if greedy else normal.sample()
            trace = {"state": obs.state, "actions": actions.numpy()}
            return Sample(actions.numpy(), trace, normal.log_prob(actions).numpy())

        def score(self, trace):
            normal = self.distribution(trace["state"])
            return Score(normal.log_prob(torch.tensor(trace["actions"])), normal.entropy())

    return Linear


@pytest.fixture(scope="session")
def ros_python(real_time):
    """DDS is started only in the private network of scripts/isolated."""
    python = Path(__file__).parents[2] / ".venv-ros" / "bin" / "python"
    assert [name for _, name in socket.if_nameindex() if name != "lo" and is_up(name)] == []
    return python


def is_up(interface):
    return "UP" in subprocess.run(["ip", "link", "show", interface], capture_output=True, text=True).stdout


class Rig:
    """A mock arm and its guard, as rclpy processes, with what the arm has logged."""

    def __init__(self, stack, python, folder, command="pose", edit=None, **settings):
        self._stack, self.prefix, self.events = stack, f"/t{uuid.uuid4().hex[:8]}", []
        self.values = profile_values(command, self.prefix)
        self.values["first_motion"] = "physics" in settings  # it takes seconds, so only an arm with dynamics has it
        if edit:
            edit(self.values)
        self.file, self.out = folder / f"{self.prefix[1:]}.yaml", folder / "run"
        self.file.write_text(yaml.safe_dump(self.values))
        write_guard(load_profile(str(self.file)), app := self.file.with_suffix(".pyz"))
        settings |= {"prefix": self.prefix, "command": command}
        self.arm = self.start(python, PROGRAMS / "mock_arm.py", json.dumps(settings), stdout=subprocess.PIPE)
        self.guard = self.start(python, app)
        threading.Thread(
            target=lambda: [self.events.append(json.loads(line)) for line in self.arm.stdout], daemon=True
        ).start()

    def start(self, *command, **options):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **options)
        self._stack.callback(lambda: (process.kill(), process.wait()))
        return process

    def deploy(self, robot=None, out=None, **settings):
        actions, cartesian = self.values["actions"], "pose" in self.values
        spec = [actions["space"], len(actions["scale"]) + 1, 20.0, "axis_angle" if cartesian else "none", 1.0]
        settings |= {"robot": robot or str(self.file), "out": str(out or self.out), "spec": [*spec, actions["scale"]]}
        return self.start(sys.executable, "-P", PROGRAMS / "drive.py", json.dumps(settings))

    def tell(self, process=None, **settings):
        """Returns the time."""
        print(json.dumps(settings), file=(process or self.arm).stdin, flush=True)
        return time.time()

    def hold(self, *buttons, **settings):
        self.tell(buttons=[BUTTONS.index(name) for name in buttons], **settings)

    def press(self, button):
        for buttons in ([button], []):
            self.hold(*buttons)
            time.sleep(0.12)

    def logged(self, name, since=0, until=np.inf):
        return [(when, value) for kind, when, value in self.events[:] if kind == name and since <= when < until]

    def last(self, name):
        return next((value for kind, _, value in reversed(self.events[:]) if kind == name), None)

    def wait(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (self.last("status"), self.last("episode"))
            time.sleep(0.01)

    @property
    def x(self):
        return self.last("position")[0]

    @property
    def armed(self):
        return bool((self.last("status") or {}).get("armed_at"))

    def begin(self, episode=1, start=True):
        """As a person would: arm if need be, wait for the arm to be home, and start."""
        self.wait(lambda: (self.last("episode") or {}).get("episode") == episode)
        self.wait(lambda: self.armed or self.press("arm"))
        self.wait(lambda: self.last("episode")["phase"] == "waiting")
        self.wait(lambda: not start or self.last("episode")["phase"] == "running" or self.press("start"))

    def moves(self, distance=0.015):
        start = self.x
        self.wait(lambda: self.x > start + distance, 10)


@pytest.fixture
def new_rig(ros_python, tmp_path):
    with ExitStack() as stack:
        yield lambda *args, **settings: Rig(stack, ros_python, tmp_path, *args, **settings)
