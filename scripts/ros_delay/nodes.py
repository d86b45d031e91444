"""The rclpy side of scripts/bench-ros: `nodes.py robot|echo PICTURE [SECONDS]`.

The robot sends each side two frames 30 times a second, half a period apart so that they do not compete, and times the
trajectory that comes back. A frame's number travels in its frame_id, and returns as the joint's target.
"""

import array
import json
import sys
import time
from pathlib import Path

import rclpy
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

role = sys.argv[1]
picture = Path(sys.argv[2])
suffix = "/compressed" if picture.suffix == ".jpeg" else ""
kind = CompressedImage if suffix else Image
NEWEST = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
SIDES = ("echo", "bridge")
WARM_UP = 8  # seconds


def robot(node: Node, seconds: float) -> None:
    """Send the frames, and print each side's delays as JSON."""
    frame = kind(format="jpeg") if suffix else kind(width=640, height=480, step=1920, encoding="rgb8")
    frame.data = array.array("B", picture.read_bytes())
    cameras = {side: [node.create_publisher(kind, f"/{side}/{eye}{suffix}", NEWEST) for eye in "ab"] for side in SIDES}
    joints = node.create_publisher(JointState, "/joint_states", NEWEST)
    arming = node.create_client(Trigger, "/vla_rl/arm")
    sent: list[float] = []
    delays: dict[int, float] = {}

    def answered(message: JointTrajectory) -> None:
        number = round(message.points[0].positions[0] * 1e8)
        if number:
            delays.setdefault(number, time.monotonic() - sent[number])

    def tick() -> None:
        number = len(sent)
        frame.header.stamp = node.get_clock().now().to_msg()
        joints.publish(JointState(header=frame.header, name=["joint"], position=[0.0]))
        frame.header.frame_id = str(number)
        sent.append(time.monotonic())
        for camera in cameras[SIDES[number % 2]]:
            camera.publish(frame)
        if number == 30 * WARM_UP:
            arming.call_async(Trigger.Request())

    for side in SIDES:
        node.create_subscription(JointTrajectory, f"/{side}/drive", answered, 4)
    node.create_timer(1 / 60, tick)
    while len(sent) < 60 * (WARM_UP + seconds + 1):
        rclpy.spin_once(node)
    numbers = range(60 * WARM_UP, len(sent) - 60)
    print(json.dumps({side: [delays.get(number) for number in numbers[index::2]] for index, side in enumerate(SIDES)}))


def echo(node: Node) -> None:
    """Answer each pair of frames, without looking at the pixels."""
    drive = node.create_publisher(JointTrajectory, "/echo/drive", 1)
    newest: dict[str, int] = {}

    def received(eye: str, message: Image) -> None:
        newest[eye] = int(message.header.frame_id)
        if newest.get("a") == newest.get("b"):
            point = JointTrajectoryPoint(positions=[newest[eye] / 1e8])
            drive.publish(JointTrajectory(joint_names=["joint"], points=[point]))

    for eye in "ab":
        node.create_subscription(kind, f"/echo/{eye}{suffix}", lambda message, eye=eye: received(eye, message), NEWEST)
    rclpy.spin(node)


rclpy.init()
own = rclpy.create_node(role)
if role == "robot":
    robot(own, float(sys.argv[3]))
else:
    echo(own)
