"""A user's progress model, which one of the stored runs names."""

import numpy as np


class Watcher:
    def __init__(self, scale):
        self.scale = scale

    def progress(self, clip, instruction):
        return np.abs(clip.frames / self.scale - clip.frames[0] / self.scale).mean((1, 2, 3))
