"""Test arms of three axes, in metres or radians. They have no limit or time-out of their own, and need only NumPy."""

from collections import deque

import numpy as np

GRAVITY = 9.81


class IdealArm:
    """It goes at once wherever it is told."""

    def __init__(self, kind, start):
        self.kind = kind
        self.position = np.array(start, float)
        self.velocity = np.zeros(3)

    def command(self, values):
        if self.kind == "twist":
            self.velocity = np.array(values)
        else:
            self.position = np.array(values)

    def advance(self, seconds):
        self.position = self.position + self.velocity * seconds


class CompliantArm:
    """A mass on a spring, with the stiffness, damping and error clip of crisp_controllers' FR3. The mass is assumed.

    As crisp does, it keeps a pose that comes while it is inactive, and obeys it when it is activated. Twists are added
    up into a target, as MoveIt Servo does.
    """

    stiffness = 400.0
    mass = 4.0

    def __init__(self, kind, start, payload=0.0, friction=0.5, delay=0.03, tool=0.0, active=True, mirrored=False):
        self.kind = kind
        self.payload = payload  # kg that the controller does not know of
        self.friction = friction  # N
        self.delay = delay  # seconds until a command arrives
        self.tool = np.array([0, 0, tool])  # from the measured tool to the one that the controller moves
        self.signs = np.array([-1, -1, 1] if mirrored else [1, 1, 1])  # as between a UR's base and base_link
        self.active = active
        self.braked = False  # a protective stop: it goes on reporting, and keeps its target
        self.position = np.array(start, float)
        self.velocity = np.zeros(3)
        self._now = 0.0
        self._in_transit = deque()
        self._buffered = None
        self._twist = np.zeros(3)
        self._target = self.position + self.tool - self._weight() / self.stiffness  # so that it starts in balance

    def command(self, values):
        self._in_transit.append((self._now + self.delay, np.array(values)))

    def activate(self):
        self.active = True
        self._target = self.position + self.tool

    def advance(self, seconds):
        self._now += seconds
        while self._in_transit and self._in_transit[0][0] <= self._now:
            self._receive(self._in_transit.popleft()[1])
        if self.active and self._buffered is not None:
            self._target = self._buffered
            self._buffered = None
        if self.braked or not self.active:
            self.velocity = np.zeros(3)
            return
        self._target = self._target + self._twist * seconds
        steps = max(round(seconds / 0.008), 1)
        for _ in range(steps):
            self._integrate(seconds / steps)

    def _receive(self, values):
        if self.kind == "twist":
            self._twist = self.signs * values * self.active
        elif self.active or self.kind == "pose":
            self._buffered = values

    def _weight(self):
        return np.array([0, 0, -GRAVITY * self.payload])

    def _integrate(self, seconds):
        error = (self._target - self.position - self.tool).clip(-0.1, 0.1)
        force = self.stiffness * error - 2 * self.stiffness**0.5 * self.velocity + self._weight()
        velocity = self.velocity + force / self.mass * seconds
        self.velocity = np.sign(velocity) * np.maximum(np.abs(velocity) - self.friction / self.mass * seconds, 0)
        self.position = self.position + self.velocity * seconds
