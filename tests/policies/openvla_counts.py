"""What one decision of OpenVLA costs, counted on a CPU at the 7B model's depth with tiny widths.

python tests/policies/openvla_counts.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import openvla_tiny as tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vla_rl.checkpoint import load_policy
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


def milliseconds_a_frame(work):
    """Return the least processor time, in five runs, of `work` on uint8 frames [8, 256, 256, 3]."""
    images = np.concatenate([*tiny.scenes()[0].values()] * 2)
    seconds = []
    for _ in range(5):
        start = time.process_time()
        work(images)
        seconds.append(time.process_time() - start)
    return 1000 * min(seconds) / len(images)


def print_frame_times():
    from vla_rl.policies._openvla import frames

    cpu = torch.device("cpu")
    codec = milliseconds_a_frame(lambda images: np.array([frames._encode_and_decode(image, True) for image in images]))
    whole = milliseconds_a_frame(lambda images: frames.prepare(images, cpu, mirror=True, through_jpeg=True, crop=True))
    print(f"a frame: {codec:.1f} ms that stay on the host beside a GPU; {whole:.1f} ms for all of it on a CPU")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_frame_times()
    with tempfile.TemporaryDirectory() as scratch:
        for variant in tiny.VARIANTS:
            folder = tiny.write(Path(scratch) / variant, variant, depths=DEPTHS)
            plain = launches(folder)
            adapted = launches(folder, lora=32)
            print(f"{variant}: {plain} launches as published, {adapted} with LoRA: {adapted / plain:.2f} times")
