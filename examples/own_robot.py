"""Your own robot: a two-joint arm, simulated here, that is checked, guarded and recorded as any other is.

    python examples/own_robot.py [OUT]

From the command line, in this folder, with PROFILE saved as arm.yaml:

    vla-rl deploy robot=arm.yaml driver._target_=own_robot.TwoJoints policy=operator instruction="reach out"
"""

import sys
import time
from pathlib import Path

import numpy as np

from vla_rl.deploy import deploy
from vla_rl.types import ActionSpec, RobotReading, Sample

PROFILE = """
transport: own
joints: [shoulder, elbow]
cameras: [top]
image_size: 32
actions: {space: joint_delta, rate_hz: 20, scale: [0.02, 0.02]}
limits: {joints: {shoulder: [-1, 1], elbow: [-1, 1]}, step: 0.1, speed: 1}
"""


class TwoJoints:
    """Servos that lag behind their goals, and a camera above them. A real driver would open its port here."""

    def __init__(self):
        self.angles = np.zeros(2)
        self.goals = np.zeros(2)
        self.read_at = time.monotonic()

    def read(self):
        now = time.monotonic()
        self.angles += (self.goals - self.angles) * (1 - np.exp((self.read_at - now) / 0.05))
        self.read_at = now
        frame = np.zeros((48, 64, 3), np.uint8)
        frame[..., :2] = 128 + 127 * self.angles
        return RobotReading(dict(zip(["shoulder", "elbow"], self.angles, strict=True)), {"top": frame})

    def send(self, target):
        self.goals = target
        return target

    def hold(self):
        pass  # a servo keeps its last goal

    def stop(self):
        pass  # a real driver would close its port

    def fault(self):
        return None


class Unattended(TwoJoints):
    """Presses its own buttons, which only a simulation may. Without `buttons`, the keyboard does that."""

    def buttons(self):
        if self.angles[0] > 0.3:
            return {"success"}
        return {"arm", "start"} if time.monotonic() % 0.4 < 0.2 else set()


class ReachOut:
    """A policy that turns the shoulder."""

    action_spec = ActionSpec("joint_delta", 2, 20.0, "none", 1.0, (0.02, 0.02))
    cameras = ("top",)

    def sample(self, obs, greedy):
        return Sample(np.tile([1.0, 0.0], (1, 4, 1)))


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/own-robot")
    out.mkdir(parents=True)
    (out / "arm.yaml").write_text(PROFILE)
    deploy(ReachOut(), out / "arm.yaml", out / "run", driver=Unattended(), instruction="reach out", episodes=1)
