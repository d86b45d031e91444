"""Time the reading of each format at a usual size and at ten times that, and measure the memory that it takes.

    python tests/data/bench_reading.py FOLDER

Every frame, action and state is read once, in a process of its own.
"""

import io
import json
import multiprocessing
import resource
import shutil
import struct
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import yaml
from PIL import Image
from test_bags import HAND, recording

from vla_rl._output.video import VideoWriter
from vla_rl.data import LeRobotWriter, read_episodes
from vla_rl.data._rlds import records
from vla_rl.types import LIBERO_ACTIONS

SIZES = (50, 500)  # episodes
REPEATS = 3  # the quickest counts, since other work only ever adds time
STEPS = 100
SIDE = 64
COARSE = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
FRAMES = np.array([np.roll(Image.fromarray(COARSE).resize((SIDE, SIDE)), step, 1) for step in range(STEPS)])
ACTIONS = np.zeros((STEPS, 7), np.float32)


def lerobot(folder, count):
    writer = LeRobotWriter(folder, LIBERO_ACTIONS, {})
    for _ in range(count):
        writer.add("go", {"action": ACTIONS, "observation.state": ACTIONS}, {"front": FRAMES})
    writer.close()


def rlds(folder, count):
    example = records._example_class()()
    example.features.feature.add(key="steps/action").value.float_list.value.extend(ACTIONS.ravel())
    images = example.features.feature.add(key="steps/observation/image").value.bytes_list.value
    for frame in FRAMES:
        jpeg = io.BytesIO()
        Image.fromarray(frame).save(jpeg, "JPEG")
        images.append(jpeg.getvalue())
    data = example.SerializeToString()
    record = b"".join(
        part + struct.pack("<I", records._checksum(part)) for part in (struct.pack("<Q", len(data)), data)
    )
    (folder / "bench-train.tfrecord-00000-of-00001").write_bytes(record * count)
    step = {
        "action": {"tensor": {"dtype": "float32", "shape": {"dimensions": [7]}}},
        "observation/image": {"image": {"dtype": "uint8", "shape": {"dimensions": [SIDE, SIDE, 3]}}},
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}}}
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": {"steps": steps}}}))


def robomimic(folder, count):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        file.create_group("data").attrs["env_args"] = "{}"
        for number in range(count):
            file.update({f"data/demo_{number}/actions": ACTIONS, f"data/demo_{number}/obs/front_image": FRAMES})


def aloha(folder, count):
    with h5py.File(folder / "0.hdf5", "w") as file:
        file.update({"action": ACTIONS, "observations/qpos": ACTIONS, "observations/images/top": FRAMES})
    repeat(folder / "0.hdf5", count)


def bags(folder, count):
    with recording(folder / "0", "ros1") as bag:
        for tick, frame in enumerate(FRAMES):
            bag.write("/pose", tick, bag.pose(0))
            bag.write("/drive", tick, bag.pose(0))
            bag.write("/front/image_raw", tick, bag.frame(frame))
    repeat(folder / "0.bag", count)
    (folder / "arm.yaml").write_text(yaml.safe_dump(HAND | {"gripper": None}))


def videos(folder, count):
    video = VideoWriter(folder / "0.mp4", 20, SIDE, SIDE, exact=True)
    video.write(FRAMES)
    video.close()
    repeat(folder / "0.mp4", count)


def repeat(path, count):
    for number in range(1, count):
        path.with_stem(str(number)).hardlink_to(path)


def read(folder):
    """Return the CPU seconds and the peak memory in MB. One episode is read first, so that imports are not timed."""
    source = {"path": folder, "robot": next(folder.glob("arm.yaml"), None)}

    def go_through(episodes):
        for episode in episodes:
            episode.frames(episode.cameras[0], range(episode.length))
            episode.column("action")
            episode.column("state")

    go_through(read_episodes(source)[:1])
    began = time.process_time()
    go_through(read_episodes(source))
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for write in (lerobot, rlds, robomimic, aloha, bags, videos):
            measured = []
            for count in SIZES:
                folder = Path(sys.argv[1], f"{write.__name__}-{count}")
                folder.mkdir(parents=True)
                pool.apply(write, (folder, count))
                measured.append(min(pool.apply(read, (folder,)) for _ in range(REPEATS)))
                shutil.rmtree(folder)
            (seconds, memory), (more_seconds, more_memory) = measured
            print(
                f"{write.__name__:10} time x{more_seconds / seconds:.1f}, memory {memory:.0f} to {more_memory:.0f} MB"
            )
