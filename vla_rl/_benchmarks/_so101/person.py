"""A scripted person at the terminal of `vla-rl deploy`. They do what it asks, and judge each episode."""

import time
from collections.abc import Iterator

import numpy as np
import pexpect

from vla_rl._benchmarks._so101 import demonstrator
from vla_rl._benchmarks._so101.bus import CENTRE, STEPS_A_RADIAN, Bus
from vla_rl._benchmarks._so101.table import HOME, Table

_REQUESTS = ["Press ! to arm it|Not armed", "Drive the arm clear", r"Episode (\d+): reset the scene"]


class Person:
    """With `demonstrates`, they do the task by the leader arm. `starts` seeds where they put the cube."""

    def __init__(self, terminal: pexpect.spawn, table: Table, leader: Bus, starts: int, demonstrates: bool) -> None:
        self._terminal = terminal
        self._table = table
        self._leader = leader
        self._starts = starts
        self._demonstrates = demonstrates
        self._has_the_arm = False
        self._hold_leader_at(HOME)

    def work(self) -> None:
        """Return when the deployment ends."""
        doing: Iterator[None] = iter(())
        while True:
            request = self._terminal.expect([*_REQUESTS, pexpect.EOF, pexpect.TIMEOUT], timeout=0)
            if request == 0:
                doing = self._arm()
            elif request == 1:
                doing = self._send_home()
            elif request == 2:
                doing = self._run_episode(int(self._terminal.match.group(1)))
            elif request == 3:
                return
            next(doing, None)
            time.sleep(-time.monotonic() % (1 / demonstrator.RATE_HZ))

    def _arm(self) -> Iterator[None]:
        self._has_the_arm = False
        yield from _wait(0.5)
        self._terminal.send("!")

    def _send_home(self) -> Iterator[None]:
        if self._has_the_arm:
            yield from self._lead([(0.8, HOME)])
        self._terminal.send("\n")

    def _run_episode(self, number: int) -> Iterator[None]:
        rng = np.random.default_rng([self._starts, number])
        if self._demonstrates:
            yield from self._take_the_arm(gripper=rng.uniform(0, 0.7))  # a policy begins with it as it was left
        cube = self._table.place_cube(rng)
        yield from _wait(0.2)
        self._terminal.send("\n")
        motion = self._lead(demonstrator.pick_and_place(cube, self._table.mat, rng))
        while not self._table.is_done():
            if self._demonstrates:
                next(motion, None)
            yield
        self._terminal.send("y")

    def _take_the_arm(self, gripper: float) -> Iterator[None]:
        if not self._has_the_arm:
            self._hold_leader_at(self._table.data.ctrl.copy())
            yield from _wait(0.2)
            self._terminal.send("\t")
            self._has_the_arm = True
        yield from self._lead([(0.3, np.append(HOME[:5], gripper))])

    def _lead(self, waypoints: list[demonstrator.Waypoint]) -> Iterator[None]:
        for angles in demonstrator.path(self._angles, waypoints):
            self._hold_leader_at(angles)
            yield

    def _hold_leader_at(self, angles: np.ndarray) -> None:
        self._angles = angles
        for servo, angle in zip(self._leader.servos.values(), angles, strict=True):
            servo.position = CENTRE + STEPS_A_RADIAN * angle


def _wait(seconds: float) -> Iterator[None]:
    for _ in range(round(seconds * demonstrator.RATE_HZ)):
        yield
