"""An SO-101 and its leader, through lerobot's own driver classes, on simulated motor buses. It needs .venv-lerobot."""

import json
import os
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from vla_rl import UserError, checkpoint
from vla_rl._benchmarks._so101.bus import Bus
from vla_rl.algorithms import OffPolicy
from vla_rl.data import read_episodes
from vla_rl.deploy import deploy
from vla_rl.real._operator import Input
from vla_rl.sft import sft

if os.environ.get("VLA_RL_TEST_LEROBOT") != "required":
    pytest.importorskip("lerobot")

JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
STEPS_A_DEGREE = 4095 / 360


class Camera:
    is_connected, height, width = True, 24, 32

    def connect(self):
        pass

    disconnect = connect

    def read_latest(self):
        return np.random.default_rng().integers(256, size=(24, 32, 3), dtype=np.uint8)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Two arms, a camera and an operator, who does `lab.meanwhile` once an episode runs."""
    with ExitStack() as stack:
        arm, leader = (stack.enter_context(closing(Bus())) for _ in range(2))
        motor = {"drive_mode": 0, "homing_offset": 0, "range_min": 1024, "range_max": 3072}
        (tmp_path / "ours.json").write_text(json.dumps({name: motor | {"id": n} for n, name in enumerate(JOINTS, 1)}))
        device = {"id": "ours", "calibration_dir": str(tmp_path)}
        values = {
            "extends": "so101",
            "lerobot": {
                "robot": {"type": "so101_follower", "port": arm.port, **device},
                "leader": {"type": "so101_leader", "port": leader.port, **device},
            },
            "cameras": ["front"],
            "image_size": 16,
            "limits": {"joints": {name: [-1.5, 1.75] for name in JOINTS}, "step": 0.15, "speed": 2},
            "timeouts": {"watchdog": 1, "data": 1, "policy": 10, "stall": 2},  # for a busy machine
            "first_motion": False,
        }
        lab = SimpleNamespace(arm=arm, leader=leader, values=values, meanwhile=lambda steps: set(), clutch=False)

        class Keys:
            def __init__(self, size):
                self.pressed_at = 0.0

            def read(self):
                env = lab.env
                if not env.episode.ended:
                    return Input(lab.meanwhile(len(env.episode.steps)))
                if env.stop_reason:
                    return Input({"arm"})
                events = {"start", "clutch"} if lab.clutch else {"start"}
                lab.clutch = False
                return Input(events)

            def close(self):
                pass

        def run(policy, out, **settings):
            (tmp_path / "arm.yaml").write_text(yaml.safe_dump(values))
            return deploy(policy, tmp_path / "arm.yaml", tmp_path / out, instruction="go", **settings)

        from vla_rl.real import ArmEnv

        open_env = ArmEnv.open
        monkeypatch.setattr(ArmEnv, "open", lambda env, *rest: (setattr(lab, "env", env), open_env(env, *rest)))
        monkeypatch.setattr("vla_rl.real._env.Keyboard", Keys)
        monkeypatch.setattr("vla_rl.deploy._deploy.has_keyboard", lambda: True)
        monkeypatch.setattr(
            "lerobot.robots.so_follower.so_follower.make_cameras_from_configs", lambda _: {"front": Camera()}
        )
        monkeypatch.setattr("vla_rl.policies._mini.embed", lambda encoder, text: torch.ones(4))
        lab.run = run
        yield lab


def test_record_by_the_leader_then_clone_deploy_and_learn(lab, tmp_path):
    def lead(steps):
        """Pan by 20 degrees, and close the gripper on an object."""
        lab.leader.servos[1].position = 2048 + min(steps, 20) * STEPS_A_DEGREE
        lab.leader.servos[6].position = 2048 - 40 * min(steps, 20)
        return {"success"} if steps >= 40 else set()

    lab.values["first_motion"] = True
    lab.arm.servos[6].blocked_below = 1800
    lab.meanwhile, lab.clutch = lead, True
    assert lab.run(None, "demos", episodes=1)["successes"] == 1
    (demo,) = read_episodes(tmp_path / "demos")
    assert demo.column("human").all()
    # In lerobot's units. The gripper's target stays a step within the object, which it meets at 37.9 of 100.
    assert demo.column("state")[-1, [0, 5]] == pytest.approx([20, 37.9], abs=0.5)
    assert demo.column("action")[-1, [0, 5]] == pytest.approx([20, 37.9 - np.degrees(0.15)], abs=0.5)
    assert all(servo.has_torque for servo in lab.arm.servos.values()), "the arm would fall"

    sft(tmp_path / "demos", tmp_path / "cloned", steps=5, batch_size=4, policy_settings={"width": 16, "horizon": 4})
    lab.values["first_motion"] = False
    lab.meanwhile = lambda steps: {"success"} if steps >= 8 else set()
    algorithm = OffPolicy(episodes=2, warmup=2)
    result = lab.run(checkpoint.load_policy(tmp_path / "cloned"), "rl", episodes=2, algorithm=algorithm)
    assert (result["stopped"], result["learned_from"]) == (0, 2)
    assert checkpoint.load_policy(tmp_path / "rl").editor.scaler.is_fitted


@pytest.mark.parametrize("which", ["arm", "leader"])
def test_a_dead_port_holds_the_arm(lab, which):
    def lead(steps):
        lab.leader.servos[1].position += STEPS_A_DEGREE
        vars(lab)[which].is_dead = steps >= 10
        return set()

    lab.meanwhile, lab.clutch = lead, True
    (take,) = lab.run(None, "run", episodes=1)["takes"]
    assert "ConnectionError" in take["stopped"]
    time.sleep(0.2)
    assert lab.arm.servos[1].position < 2048 + 20 * STEPS_A_DEGREE


def test_connecting_leaves_the_arm_where_it_was(lab):
    lab.run(None, "dry", dry_run=True)
    # It sinks a little while lerobot has the motors off. The goals that an earlier program left are 300 steps away.
    assert [servo.position for servo in lab.arm.servos.values()] == pytest.approx([2048] * 6, abs=150)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "other"}, "has no calibration in .*other.json"),
        ({"port": "/no/such/port"}, "cannot be connected"),
        ({"type": "so999"}, "not as lerobot takes it"),
        ({"use_degrees": False}, "use_degrees"),
    ],
)
def test_an_arm_that_is_not_as_described_is_refused(lab, change, message):
    lab.values["lerobot"]["robot"] |= change
    with pytest.raises(UserError, match=message):
        lab.run(None, "dry", dry_run=True)
    assert not any(servo.has_torque for servo in lab.arm.servos.values())
