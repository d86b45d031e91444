"""Run `vla-rl deploy` on the simulated SO-101, in real time. It needs lerobot's environment, and OpenGL through EGL.

`starts=` seeds the cube's places, and `mat=X,Y` moves the mat, in metres. All other words go to `deploy`.
"""

import json
import os
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo reads it when it is imported
os.environ.setdefault("LP_NUM_THREADS", "0")  # for frames this small, Mesa's threads cost more than they save

import pexpect

from vla_rl._benchmarks._so101.bus import Bus
from vla_rl._benchmarks._so101.cameras import NAMES, SIDE, Cameras
from vla_rl._benchmarks._so101.person import Person
from vla_rl._benchmarks._so101.table import HOME, INSTRUCTION, JOINTS, Table

_LIMITS = [[-1, 1], [-1, 1], [-1, 1.2], [0, 1.6], [-1, 1], [0, 1.6]]


def main(words: list[str]) -> int:
    """Return the exit status of `deploy`."""
    settings = dict(word.split("=", 1) for word in words)
    starts = int(settings.pop("starts", "0"))
    table = Table([float(metres) for metres in settings.pop("mat", "0,0").split(",")])
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        arm = stack.enter_context(closing(Bus(table.ranges, table.move)))
        leader = stack.enter_context(closing(Bus(table.ranges)))
        cameras = stack.enter_context(closing(Cameras(table)))
        settings["robot"] = str(_write_profile(folder, table, arm, leader, cameras))
        settings["instruction"] = INSTRUCTION
        command = ["-P", "-m", "vla_rl", "deploy", *(f"{key}={value}" for key, value in settings.items())]
        with pexpect.spawn(sys.executable, command, encoding="utf-8", echo=False) as terminal:
            terminal.logfile_read = sys.stderr
            terminal.delaybeforesend = None
            Person(terminal, table, leader, starts, demonstrates=settings.get("policy") == "operator").work()
            terminal.wait()
    return 1 if terminal.exitstatus is None else terminal.exitstatus


def _write_profile(folder: Path, table: Table, arm: Bus, leader: Bus, cameras: Cameras) -> Path:
    """Write what `lerobot-calibrate` would, and the profile."""
    calibration = {
        joint: {"id": number, "drive_mode": 0, "homing_offset": 0, "range_min": low, "range_max": high}
        for number, (joint, (low, high)) in enumerate(zip(JOINTS, table.ranges, strict=True), 1)
    }
    (folder / "simulated.json").write_text(json.dumps(calibration))
    calibrated = {"id": "simulated", "calibration_dir": str(folder)}
    profile = {
        "extends": "so101",
        "lerobot": {
            "robot": {"type": "so101_follower", "port": arm.port, "cameras": cameras.settings, **calibrated},
            "leader": {"type": "so101_leader", "port": leader.port, **calibrated},
        },
        "cameras": NAMES,
        "image_size": SIDE,
        "home": HOME.tolist(),
        "limits": {"joints": dict(zip(JOINTS, _LIMITS, strict=True)), "step": 0.2, "speed": 2},
        "timeouts": {"watchdog": 1, "data": 1, "policy": 10, "stall": 1},  # the learner may share its core
    }
    (folder / "so101.yaml").write_text(json.dumps(profile))
    return folder / "so101.yaml"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
