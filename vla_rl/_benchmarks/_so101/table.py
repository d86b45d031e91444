"""The arm and its task in MuJoCo: put the cube on the mat. Positions are in metres, in the frame of the arm's base."""

import threading
from collections.abc import Sequence
from pathlib import Path

import mujoco
import numpy as np

from vla_rl._benchmarks._so101.bus import CENTRE, STEPS_A_RADIAN, Servo

INSTRUCTION = "put the cube on the mat"
JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
HOME = np.array([0, -0.5, 0.3, 1.4, 0, 0.5])
_MODEL = Path(__file__).parents[2] / "assets" / "so101.xml"
_CUBE = np.array([0.22, -0.07])
_MAT = np.array([0.21, 0.07])
_SCATTER = 0.015  # of the cube, along each axis


class Table:
    """`lock` is held by whoever reads or writes `data`. `mat_shift` moves the mat from where it usually lies."""

    def __init__(self, mat_shift: Sequence[float] = (0, 0)) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(_MODEL))
        self.data = mujoco.MjData(self.model)
        self.lock = threading.Lock()
        self.mat = _MAT + mat_shift
        self._time = 0.0
        self.data.mocap_pos[0, :2] = self.mat
        self.data.qpos[:6] = self.data.ctrl[:] = HOME
        self.place_cube(np.random.default_rng(0))

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """Each joint's lowest and highest encoder step."""
        return [(round(low), round(high)) for low, high in CENTRE + STEPS_A_RADIAN * self.model.jnt_range[:6]]

    def move(self, servos: Sequence[Servo], seconds: float) -> None:
        """Drive the joints towards the servos' goals, and set their positions. A servo that is off holds its last."""
        with self.lock:
            for joint, servo in enumerate(servos):
                if servo.has_torque:
                    self.data.ctrl[joint] = (servo.goal - CENTRE) / STEPS_A_RADIAN
            self._time += seconds
            while self.data.time < self._time:
                mujoco.mj_step(self.model, self.data)
            for servo, angle in zip(servos, self.data.qpos[:6], strict=True):
                servo.position = CENTRE + STEPS_A_RADIAN * angle

    def place_cube(self, rng: np.random.Generator) -> np.ndarray:
        """Put the cube down anew, and return its x and y."""
        place = _CUBE + rng.uniform(-_SCATTER, _SCATTER, 2)
        yaw = rng.uniform(-0.5, -0.2)  # roughly square to the jaws
        with self.lock:
            height = self.model.geom("cube").size[2]
            self.data.joint("cube").qpos = [*place, height, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
            self.data.joint("cube").qvel = 0
            mujoco.mj_forward(self.model, self.data)
        return place

    def is_done(self) -> bool:
        """Return whether the cube's centre is over the mat, and it touches the table and nothing else."""
        with self.lock:
            distance = np.linalg.norm(self.data.joint("cube").qpos[:2] - self.mat)
            cube = self.model.geom("cube").id
            touching = {geom for pair in self.data.contact.geom.tolist() if cube in pair for geom in pair}
        return distance < self.model.geom("mat").size[0] and touching == {cube, self.model.geom("table").id}
