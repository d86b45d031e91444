"""Our side of scripts/bench-guard. The guard stops if its state is ever 0.1 s old, and then the answers cease."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

from vla_rl._support.framing import Framing
from vla_rl.real import write_guard
from vla_rl.real._link import Link, open_node
from vla_rl.real._node import POSE
from vla_rl.real._profile_checks import make_profile

COMMANDS = 600
PERIOD = 0.05  # seconds
PROFILE = {
    "domain": 77,
    "frame": "base",
    "joints": list("abcdefg"),
    "pose": "/pose",
    "cameras": {"unread": "/camera"},
    "command": {"type": "pose", "topic": "/drive"},
    "actions": {"space": "end_effector_delta", "rate_hz": 20, "scale": [0.01] * 6},
    "limits": {"workspace": {axis: [-1, 1] for axis in "xyz"}, "step": 0.01, "speed": 1, "turn": 0.1, "turn_speed": 1},
    "timeouts": {"data": 0.1},
}


def time_commands(link: Link) -> np.ndarray:
    """Return each command's milliseconds until it reaches the driver. Its number travels as the target's x."""
    driver = open_node(link.profile)
    heard: dict[int, float] = {}

    def hear(message) -> None:
        heard.setdefault(round(message.pose.position.x * 1e8), time.monotonic())

    driver.subscribe("/drive", POSE, hear, reliable=True, depth=4)
    time.sleep(2)  # for discovery
    sent = {}
    for number in range(1, COMMANDS + 1):
        link.node.poll()
        sent[number] = time.monotonic()
        link.send(np.array([number / 1e8, 0, 0, 0, 0, 0, 1]), None)
        while time.monotonic() < sent[number] + PERIOD:
            driver.poll(PERIOD / 10)
    return np.array([1e3 * (heard.get(number, np.nan) - sent[number]) for number in sent])


def measure(ros_python: str, folder: Path, rate: int) -> float:
    """Print how a new guard fares with each of two topics at `rate`, and return its median delay."""
    profile = make_profile(PROFILE)
    write_guard(profile, folder / "guard.pyz")
    link = Link(open_node(profile), profile, (), Framing(16))
    link.open()
    with ExitStack() as stack:
        processes = []
        for words in ([folder / "guard.pyz"], [Path(__file__).with_name("state.py"), str(rate)]):
            processes.append(stack.enter_context(subprocess.Popen([ros_python, *words], stdout=subprocess.PIPE)))
            stack.callback(processes[-1].kill)
        guard, driver = processes
        for _ in range(8):  # seconds, in which the guard is armed
            driver.stdout.readline()
        usage = psutil.Process(guard.pid)
        usage.cpu_percent()
        delays = time_commands(link)
        busy = usage.cpu_percent()
        driver.kill()
        messages = float(driver.stdout.readlines()[-1])
    median, high = np.nanpercentile(delays, [50, 99])
    print(
        f"{messages:.0f} state messages a second: {np.isfinite(delays).sum()} of {COMMANDS} commands passed; "
        f"median {median:.2f} ms, 99% {high:.2f}; the guard took {busy:.0f}% of a core"
    )
    return median


with tempfile.TemporaryDirectory() as scratch:
    calm, flooded = (measure(sys.argv[1], Path(scratch), rate) for rate in (50, 1000))
print(f"The median delay is {flooded / calm:.2f} times as long under the flood.")
