"""A `Robot` of one's own, under the guard in this process, in real time."""

import json
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from vla_rl import UserError
from vla_rl.algorithms import OffPolicy
from vla_rl.cli import main
from vla_rl.data import read_episodes
from vla_rl.deploy import deploy
from vla_rl.policies import Mini
from vla_rl.preferences import PreferenceModel
from vla_rl.real._profile_checks import make_profile
from vla_rl.rewards import MilestoneReward
from vla_rl.types import ActionSpec, RobotReading, Sample

PROFILE = {
    "transport": "own",
    "joints": ["lift", "claw"],
    "gripper": {"joints": ["claw"]},
    "cameras": ["top"],
    "image_size": 16,
    "actions": {"space": "joint_delta", "rate_hz": 20, "scale": [0.02, 0.02]},
    "limits": {"joints": {"lift": [-1, 1], "claw": [-1, 1]}, "step": 0.1, "speed": 1},
    "first_motion": False,
}


class Servos:
    """They lag, and the claw meets an object at 0.05. The operator arms once, starts, and then does `meanwhile`."""

    def __init__(self, meanwhile=lambda robot: None):
        self.angles, self.goals, self.sent, self.calls = np.zeros(2), np.zeros(2), [], []
        self.meanwhile, self.reads, self.complaint, self.lead = meanwhile, 0, None, np.array([0.7, 0.0])

    def read(self):
        self.reads += 1
        self.angles = np.minimum(self.angles + 0.5 * (self.goals - self.angles), [1, 0.05])
        frame = np.full((12, 16, 3), self.reads % 256, np.uint8)
        return RobotReading(dict(zip(PROFILE["joints"], self.angles, strict=True)), {"top": frame})

    def send(self, target):
        self.goals = target
        self.sent.append((time.monotonic(), target))
        return target

    def hold(self):
        self.calls.append("hold")

    def stop(self):
        self.calls.append("stop")

    def fault(self):
        return self.complaint

    def leader(self):
        return self.lead

    def buttons(self):
        if not self.sent:
            return {"arm", "start"} if self.reads % 8 < 4 else ()
        return self.meanwhile(self) or ()


class Steady:
    action_spec, cameras = ActionSpec("joint_delta", 2, 20.0, "none", 1.0, (0.02, 0.02)), ("top",)

    def __init__(self, action=(1.0, 0.0)):
        self.action = action

    def sample(self, obs, greedy):
        return Sample(np.tile(self.action, (1, 4, 1)))


@pytest.fixture
def play(real_time, tmp_path):
    def run(robot, policy=None, max_steps=30, **changes):
        (tmp_path / "arm.yaml").write_text(yaml.safe_dump(PROFILE | changes))
        settings = {"instruction": "go", "episodes": 1, "max_steps": max_steps, "driver": robot}
        return deploy(policy or Steady(), tmp_path / "arm.yaml", tmp_path / "run", **settings)["takes"][0]

    return run


def test_a_claw_may_be_blocked_and_keeps_its_grip_when_the_arm_stops(play):
    robot = Servos()
    assert play(robot, Steady((0.0, 1.0)))["stopped"] is None
    assert robot.goals == pytest.approx([0, 0.05 + 0.1], abs=1e-3)
    assert robot.calls == ["hold", "stop"]


def test_any_other_joint_may_not(play):
    assert "did not follow a target +0.100 rad in claw" in play(Servos(), Steady((0.0, 1.0)), gripper=None)["stopped"]


def test_a_reward_from_preferences_pays_an_arm_that_learns(real_time, tmp_path):
    torch.manual_seed(0)
    model = PreferenceModel("pebble", 0)
    model.features.fit(np.arange(0, 256, 8, np.uint8)[:, None, None, None] * np.ones((12, 16, 3), np.uint8))
    fitting = {"state_size": 2, "action_spec": Steady.action_spec, "_text_vectors": torch.ones(1, 4)}
    policy = Mini(["go"], cameras=["top"], image_size=16, head="gaussian", horizon=2, width=32, **fitting)
    learning = {"algorithm": OffPolicy(episodes=1, warmup=1), "reward": MilestoneReward(model=model), "audit": "skip"}
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(PROFILE | {"gripper": None}))
    robot = Servos(lambda robot: {"failure"} if len(robot.sent) >= 20 else None)
    deploy(policy, tmp_path / "arm.yaml", tmp_path / "run", episodes=1, driver=robot, **learning)
    update = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert update["sampled_success"] == 0 and update["return"] > 0 and update["critic_loss"] > 0


def unplug(robot):
    raise OSError("the port is gone")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda robot: {"stop"}, "stop"),
        (lambda robot: setattr(robot, "complaint", "its brake is on"), "Servos reports: its brake is on"),
        (unplug, "Servos raised OSError: the port is gone"),
        (lambda robot: setattr(robot, "lead", np.full(2, np.nan)), "Servos.leader must return 2 finite numbers"),
        (lambda robot: setattr(robot, "send", lambda target: robot.goals - 0.05), "changed a target by"),
    ],
    ids=["button", "hardware", "port", "leader", "its own limits"],
)
def test_a_fault_holds_the_arm_and_is_named(play, fault, reason):
    robot = Servos(lambda robot: fault(robot) if len(robot.sent) >= 8 else None)
    take = play(robot)
    assert reason in take["stopped"] and take["steps"] <= 12
    assert robot.goals[0] <= 10 * 0.02 and "hold" in robot.calls


def test_the_leader_takes_over_from_where_the_arm_is(play, tmp_path):
    """It lies 0.7 rad away. Once it has the arm, it moves back by 0.1."""

    def take_over(robot):
        if len(robot.sent) >= 12:
            robot.lead = np.array([0.6, 0.0])
        return {"guide"} if len(robot.sent) >= 5 else None

    robot = Servos(take_over)
    play(robot)
    (episode,) = read_episodes(tmp_path / "run")
    human, moves = episode.column("human").ravel(), 0.02 * episode.column("action")[:, 0]
    assert not human[:4].any() and human[8:].all()
    assert moves[human].sum() == pytest.approx(-0.1, abs=1e-3) and moves[human].max() < 1e-3


def test_the_command_line_names_the_class_and_a_dry_run_moves_nothing(real_time, tmp_path, monkeypatch, refusal):
    made = []
    monkeypatch.setitem(
        sys.modules, "lab", SimpleNamespace(Arm=lambda port: made.append((port, Servos())) or made[-1][1])
    )
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(PROFILE))
    words = ["deploy", f"robot={tmp_path / 'arm.yaml'}", "policy=operator", "instruction=go", "dry_run=true"]
    assert "driver._target_=" in refusal(*words, f"out={tmp_path / 'none'}")
    assert main([*words, "driver._target_=lab.Arm", "driver.port=COM3", f"out={tmp_path / 'dry'}"]) == 0
    ((port, robot),) = made
    assert (port, robot.sent) == ("COM3", []) and robot.calls[-1] == "stop"
    assert json.loads((tmp_path / "dry/result.json").read_text())["checks"][0]["state"] == [0, 0]


@pytest.mark.parametrize(
    ("member", "value", "message"),
    [
        ("hold", None, r"lacks `hold\(\)`"),
        ("read", lambda: RobotReading({"a": 0}, {}), "no joint lift. It has: a"),
        ("read", lambda: RobotReading({"lift": 0, "claw": 0}, {"top": np.zeros((4, 4))}), "uint8"),
        ("fault", lambda: "no power", "nothing was moved. Servos reports: no power"),
    ],
)
def test_a_robot_that_is_not_ready_is_refused(tmp_path, member, value, message):
    setattr(robot := Servos(), member, value)
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(PROFILE))
    with pytest.raises(UserError, match=message):
        deploy(Steady(), tmp_path / "arm.yaml", tmp_path / "run", instruction="go", driver=robot)
    assert not robot.sent


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"command": {"topic": "/a"}}, "command does not apply to transport: own"),
        ({"cameras": {"top": "/top"}}, "by name"),
        ({"gripper": {"joints": ["lift", "claw"]}}, "some of the profile's joints"),
        ({"actions": PROFILE["actions"] | {"rate_hz": 50}}, "40 times a second"),
        ({"transport": "lerobot"}, "lerobot.robot must hold"),
        ({"transport": "ros1", "command": {"type": "twist"}}, "a twist would go on"),
    ],
)
def test_a_profile_has_only_its_transports_keys(changes, message):
    with pytest.raises(UserError, match=message):
        make_profile(PROFILE | changes)
