"""Our side of scripts/bench-ros. It checks, decodes and resizes both frames, and answers through the rclpy guard."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import Image

from vla_rl.real._guard_app import write_guard
from vla_rl.real._link import Link
from vla_rl.real._profile import make_profile


def measure(ros_python: str, seconds: str, encoding: str, folder: Path) -> dict[str, list[float | None]]:
    noise = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
    image, picture = Image.fromarray(noise).resize((640, 480)), folder / f"frame.{encoding}"
    image.save(picture, quality=80) if encoding == "jpeg" else picture.write_bytes(image.tobytes())
    values = {"domain": 77, "joints": ["joint"], "limits": {"joints": {"joint": [-1, 1]}, "step": 0.1, "speed": 1}}
    values |= {"cameras": {eye: f"/bridge/{eye}" + "/compressed" * (encoding == "jpeg") for eye in "ab"}}
    values |= {"command": {"type": "trajectory", "topic": "/bridge/drive"}, "timeouts": {"watchdog": 1, "data": 1}}
    profile = make_profile(values | {"actions": {"space": "joint_position", "rate_hz": 30, "scale": [1]}})
    write_guard(profile, folder / "guard.pyz")
    link, nodes, answered = Link(profile, ("a", "b"), 224), Path(__file__).with_name("nodes.py"), None
    link.open()
    with ExitStack() as stack, open(folder / "delays.json", "w") as delays:
        for words in ([folder / "guard.pyz"], [nodes, "echo", picture], [nodes, "robot", picture, seconds]):
            process = stack.enter_context(subprocess.Popen([ros_python, *words], stdout=delays))
            stack.callback(process.kill)
        while process.poll() is None:
            link.node.poll(0.05)
            numbers = {camera.message and camera.message.header.frame_id for camera in link.cameras.values()}
            if len(numbers) == 1 and (number := numbers.pop()) not in (None, answered) and not link.fault():
                link.frames()
                link.send(np.array([int(answered := number) / 1e8]), None)
    return json.loads((folder / "delays.json").read_text())


def main(ros_python: str, seconds: str = "600", encoding: str = "raw") -> None:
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
