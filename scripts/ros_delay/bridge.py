"""Our side of scripts/bench-ros. It checks, decodes and resizes both frames, and answers through the rclpy guard."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from vla_rl._support.framing import Framing
from vla_rl.real import Profile, write_guard
from vla_rl.real._link import Link, open_node
from vla_rl.real._profile_checks import make_profile

NODES = Path(__file__).with_name("nodes.py")


def write_picture(encoding: str, folder: Path) -> Path:
    """Write the 640x480 frame that both cameras send, and return its path."""
    noise = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((640, 480))
    path = folder / f"frame.{encoding}"
    if encoding == "jpeg":
        image.save(path, quality=80)
    else:
        path.write_bytes(image.tobytes())
    return path


def bench_profile(encoding: str) -> Profile:
    """Return an arm of one joint, whose target carries the number of the frame that it answers."""
    suffix = "/compressed" if encoding == "jpeg" else ""
    return make_profile(
        {
            "domain": 77,
            "joints": ["joint"],
            "cameras": {camera: f"/bridge/{camera}{suffix}" for camera in "ab"},
            "command": {"type": "trajectory", "topic": "/bridge/drive"},
            "actions": {"space": "joint_position", "rate_hz": 30, "scale": [1]},
            "limits": {"joints": {"joint": [-1, 1]}, "step": 0.1, "speed": 1},
            "timeouts": {"watchdog": 1, "data": 1},
        }
    )


def frame_number(link: Link) -> str | None:
    """Return the number of the newest pair of frames, or None while the cameras differ."""
    numbers = {camera.message and camera.message.header.frame_id for camera in link.cameras.values()}
    return numbers.pop() if len(numbers) == 1 else None


def measure(ros_python: str, seconds: str, encoding: str, folder: Path) -> dict[str, list[float | None]]:
    """Return the seconds that each frame's answer took, by the bridge and by the echo."""
    picture = write_picture(encoding, folder)
    profile = bench_profile(encoding)
    write_guard(profile, folder / "guard.pyz")
    link = Link(open_node(profile), profile, ("a", "b"), Framing(224))
    link.open()
    answered = None
    with ExitStack() as stack, open(folder / "delays.json", "w") as delays:
        for words in ([folder / "guard.pyz"], [NODES, "echo", picture], [NODES, "robot", picture, seconds]):
            process = stack.enter_context(subprocess.Popen([ros_python, *words], stdout=delays))
            stack.callback(process.kill)
        while process.poll() is None:
            link.node.poll(0.05)
            number = frame_number(link)
            if number not in (None, answered) and not link.fault():
                link.frames()
                link.send(np.array([int(number) / 1e8]), None)
                answered = number
    return json.loads((folder / "delays.json").read_text())


def main(ros_python: str, seconds: str = "600", encoding: str = "raw") -> None:
    """Measure both ways, and print their delays."""
    if not seconds.isdecimal() or not 10 <= int(seconds) <= 7200 or encoding not in ("raw", "jpeg"):
        sys.exit("Usage: scripts/bench-ros [SECONDS, from 10 to 7200] [raw|jpeg]")
    with tempfile.TemporaryDirectory() as folder:
        delays = {
            side: np.array(own, float) * 1e3
            for side, own in measure(ros_python, seconds, encoding, Path(folder)).items()
        }
    for side, own in delays.items():
        median, high = np.nanpercentile(own, [50, 95])
        print(f"{side}: answered {np.isfinite(own).sum()} of {len(own)}; median {median:.2f} ms, 95% {high:.2f}")
        print("  median in each tenth:", " ".join(f"{np.nanmedian(part):.2f}" for part in np.array_split(own, 10)))
    ratios = np.array_split(delays["bridge"] / delays["echo"], 10)
    ratios = [np.nanmedian(part) for part in ratios]
    print(f"Bridge over echo: {np.median(ratios):.2f} (over the tenths, {min(ratios):.2f} to {max(ratios):.2f})")


main(*sys.argv[1:])
