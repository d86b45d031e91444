"""The rclpy side of scripts/bench-guard: `state.py RATE` sends a pose and seven joints, each at RATE."""

import itertools
import sys
import time

import rclpy
from geometry_msgs.msg import PoseStamped
from sensor_msgs.msg import JointState
from std_srvs.srv import Trigger

rate = int(sys.argv[1])
rclpy.init()
node = rclpy.create_node("driver")
poses = node.create_publisher(PoseStamped, "/pose", 1)
joints = node.create_publisher(JointState, "/joint_states", 1)
arming = node.create_client(Trigger, "/vla_rl/arm")
pose = PoseStamped()
pose.header.frame_id = "base"
seven = [0.0] * 7
state = JointState(name=list("abcdefg"), position=seven, velocity=seven, effort=seven)

began = time.monotonic()
for number in itertools.count(1):
    time.sleep(max(began + number / rate - time.monotonic(), 0))
    pose.header.stamp = state.header.stamp = node.get_clock().now().to_msg()
    poses.publish(pose)
    joints.publish(state)
    if number == 4 * rate:
        arming.call_async(Trigger.Request())
    if number % rate == 0:
        print(2 * number / (time.monotonic() - began), flush=True)  # the messages a second that it really sent
