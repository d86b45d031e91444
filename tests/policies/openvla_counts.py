"""What one decision of OpenVLA costs, counted on a CPU at the 7B model's depth with tiny widths.

python tests/policies/openvla_counts.py
"""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import openvla_tiny as tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vla_rl.checkpoint import load_policy
from vla_rl.policies._openvla import frames
from vla_rl.types import Observation

DEPTHS = (24, 27, 32)  # DINOv2's, SigLIP's and Llama's
_LAUNCH_NOTHING = ("empty", "_unsafe_view", "_local_scalar_dense")


class Launches(TorchDispatchMode):
    """Counts torch's operations that compute or copy. A GPU launches at least one kernel for each."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and not any(word in op.name() for word in _LAUNCH_NOTHING):
            self.count += 1
        return op(*args, **(kwargs or {}))


def launches(folder, lora=None):
    """Return the operations of one `sample` in bfloat16, on frames that need no resizing.

    Without LoRA, the policy is as published. With it, training has begun, and its adapters are in float32.
    """
    policy = load_policy(folder, dtype="bfloat16", lora=lora, crop=False)
    if lora:
        policy.prepare_training()
    images = {camera: np.zeros((1, 224, 224, 3), np.uint8) for camera in policy.cameras}
    obs = Observation(images, np.zeros((1, 8), np.float32), ["open the drawer"], np.ones((1, 2), int))
    policy.sample(obs, False)  # adapters are packed once, at the first decision
    with Launches() as counter:
        policy.sample(obs, False)
    return counter.count


def milliseconds_a_frame(work, images):
    start = time.process_time()
    work(images)
    return 1000 * (time.process_time() - start) / len(images)


def print_frame_times():
    """Time 32 frames of 256 px, in turns with release 0.1.0's code, which did everything on the host.

    The meta device stands for a GPU: the host decodes, copies and dispatches every operation, and computes none.
    """
    released = {}
    exec(subprocess.check_output(["git", "show", "e587bb2:vla_rl/policies/_openvla/frames.py"]), released)
    prepare = partial(frames.prepare, mirror=True, through_jpeg=True, crop=True)
    works = {
        "release 0.1.0": lambda images: np.stack([released["crop"](released["shrink"](each)) for each in images]),
        "host, beside a device": partial(prepare, device=torch.device("meta")),
        "all on the CPU": partial(prepare, device=torch.device("cpu")),
    }
    images = np.concatenate([*tiny.scenes()[0].values()] * 8)
    rounds = [[milliseconds_a_frame(work, images) for work in works.values()] for _ in range(10)]
    times = np.array(rounds[1:])  # the first fills caches
    for name, own, ratios in zip(works, times.T, (times / times[:, :1]).T, strict=True):
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        print(f"{name}: {np.median(own):.1f} ms a frame, {np.median(ratios):.2f} times ({spread})")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_frame_times()
    with tempfile.TemporaryDirectory() as scratch:
        for variant in tiny.VARIANTS:
            folder = tiny.write(Path(scratch) / variant, variant, depths=DEPTHS)
            plain = launches(folder)
            adapted = launches(folder, lora=32)
            print(f"{variant}: {plain} launches as published, {adapted} with LoRA: {adapted / plain:.2f} times")
