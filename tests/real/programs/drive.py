"""Deploy a policy that goes along x. Each line of input is JSON that updates its `settings`."""

import json
import sys
import threading
import time

import numpy as np

from vla_rl.deploy import deploy
from vla_rl.types import ActionSpec, Sample

settings = {"action": 1.0, "delay": 0, "stall": 0, "ramp": 0, "options": {}} | json.loads(sys.argv[1])


class Straight:
    cameras, action_spec = ("wrist",), ActionSpec(*settings["spec"][:-1], tuple(settings["spec"][-1]))

    def sample(self, obs, greedy):
        time.sleep(settings["delay"] + settings.pop("stall", 0))
        chunk = np.zeros((1, 8, self.action_spec.size))
        chunk[..., 0], chunk[..., 2], chunk[..., -1] = settings["action"], settings["ramp"] * np.arange(8), 1
        return Sample(chunk)


def listen():
    for line in open(0, closefd=False):  # noqa: SIM115
        settings.update(json.loads(line))


threading.Thread(target=listen, daemon=True).start()
deploy(Straight(), settings["robot"], settings["out"], instruction="go", **settings["options"])
