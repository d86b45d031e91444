"""An arm's driver, camera and joystick as one rclpy node. It has no limit or time-out of its own.

Its argument and each line of its input are JSON that updates `settings`. It logs all that it is told and does.
With `physics`, the arguments of a `CompliantArm`, it has dynamics. With `tools`, its pose comes from a broadcaster's
node, and each node has its tool as a parameter. With `pace`, it stamps by a simulated clock, which it publishes.
"""

import json
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import rclpy
from dynamics import CompliantArm
from geometry_msgs.msg import PoseStamped, TwistStamped
from rclpy.action import ActionServer
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState, Joy
from std_msgs.msg import Bool, String
from std_srvs.srv import SetBool, Trigger
from test_msgs.action import Fibonacci
from trajectory_msgs.msg import JointTrajectory

PERIOD = 0.02
KINDS = {"pose": PoseStamped, "twist": TwistStamped, "trajectory": JointTrajectory}
settings = {"skew": 0, "camera": "live", "buttons": [], "axes": [0.0] * 6, "stored": False} | json.loads(sys.argv[1])
prefix, kind = settings["prefix"], settings["command"]
position, velocity, target = np.array([0.3, 0.0, 0.3]), np.zeros(3), None  # metres, or the three joints' radians
compliant = CompliantArm(kind, position, **settings["physics"]) if "physics" in settings else None
simulated = SimpleNamespace(nanoseconds=5 * 10**9, at=time.time_ns())
rng = np.random.default_rng(0)


def log(name, value):
    print(json.dumps([name, time.time(), value]), flush=True)


def on_command(message):
    global target, velocity
    if kind == "twist":
        velocity = np.array([getattr(message.twist.linear, axis) for axis in "xyz"])
    elif kind == "pose":
        target = np.array([getattr(message.pose.position, axis) for axis in "xyz"])
    else:
        target = np.array([message.points[0].positions[message.joint_names.index(name)] for name in "abc"])
    values = velocity if kind == "twist" else target
    log("command", values.tolist())
    log("stamp", message.header.stamp.sec + message.header.stamp.nanosec / 1e9)
    if compliant:
        compliant.command(values)


def on_grip(goal):
    log("grip", goal.request.order)
    if settings.get("gripper_aborts"):
        goal.abort()
    else:
        goal.succeed()
    return Fibonacci.Result()


def on_grip_request(value, response):
    log("grip", value)
    response.success = not settings.get("gripper_aborts")
    return response


def now():
    if "pace" not in settings:
        return time.time_ns() + settings["skew"] * 10**9
    wall = time.time_ns()
    simulated.nanoseconds += round(settings["pace"] * (wall - simulated.at))
    simulated.at = wall
    message = Clock()
    message.clock.sec, message.clock.nanosec = divmod(simulated.nanoseconds, 10**9)
    clock.publish(message)
    log("clock", simulated.nanoseconds / 1e9)
    return simulated.nanoseconds


def tick():
    global position
    if compliant:
        compliant.braked = settings.get("braked", False)
        compliant.advance(PERIOD)
        position = compliant.position
    else:
        position = position + (velocity * PERIOD if target is None else 0.6 * (target - position))
    if "running" in settings:
        running.publish(Bool(data=settings.pop("running")))
    log("position", position.tolist())
    joints, pose, image = JointState(name=list("cab"), position=position[[2, 0, 1]].tolist()), PoseStamped(), Image()
    stamp = divmod(now(), 10**9)
    for message in (joints, pose, image):
        message.header.stamp.sec, message.header.stamp.nanosec = stamp
    pose.header.frame_id, pose.pose.orientation.x, pose.pose.orientation.w = "base", 1.0, 0.0
    pose.pose.position.x, pose.pose.position.y, pose.pose.position.z = position.tolist()
    pixels = np.full((24, 32, 3), [20, 100, 220], np.uint8)
    pixels += rng.integers(3, size=pixels.shape, dtype=np.uint8) * (settings["camera"] == "live")
    image.height, image.width, image.step, image.encoding, image.data = 24, 32, 96, "bgr8", pixels.tobytes()
    joy = Joy(axes=settings["axes"], buttons=[int(number in settings["buttons"]) for number in range(8)])
    for name, message in {"joints": joints, "pose": pose, "camera": image, "joy": joy}.items():
        if name != "camera" or settings["camera"] != "silent":
            publishers[name].publish(message)
    if settings.pop("rival", None):
        node.create_publisher(KINDS[kind], f"{prefix}/drive", 1)
    if settings.get("arm") and arming.service_is_ready():
        settings["arm"] = False
        arming.call_async(Trigger.Request()).add_done_callback(lambda done: log("armed", done.result().success))


def on_state_request(request, response):
    response.message = settings["controller"]
    return response


def listen():
    for line in sys.stdin:
        settings.update(json.loads(line))


rclpy.init()
node = rclpy.create_node("mock_arm", namespace=prefix)
publishers = {
    name: node.create_publisher(message, f"{prefix}/{name}", qos_profile_sensor_data)
    for name, message in {"joints": JointState, "camera": Image, "joy": Joy}.items()
}
broadcaster = node
if "tools" in settings:
    broadcaster = rclpy.create_node("broadcaster", namespace=prefix)
    for owner, tool in zip((node, broadcaster), settings["tools"], strict=True):
        owner.declare_parameter("end_effector_frame", tool)
publishers["pose"] = broadcaster.create_publisher(PoseStamped, f"{prefix}/pose", qos_profile_sensor_data)
if "pace" in settings:
    clock = node.create_publisher(Clock, "/clock", qos_profile_sensor_data)
if settings.get("gripper_services"):
    node.create_service(SetBool, f"{prefix}/grip", lambda request, response: on_grip_request(request.data, response))
    for name in ("open", "close"):
        node.create_service(Trigger, f"{prefix}/{name}", lambda _, response, name=name: on_grip_request(name, response))
durability = DurabilityPolicy.TRANSIENT_LOCAL if settings["stored"] else DurabilityPolicy.VOLATILE
node.create_subscription(KINDS[kind], f"{prefix}/drive", on_command, QoSProfile(depth=10, durability=durability))
for name in ("status", "episode"):
    topic, note = f"{prefix}/guard/{name}", lambda message, name=name: log(name, json.loads(message.data))
    node.create_subscription(String, topic, note, qos_profile_sensor_data)
gripper = ActionServer(node, Fibonacci, f"{prefix}/gripper", on_grip)
arming = node.create_client(Trigger, f"{prefix}/guard/arm")
if "controller" in settings:
    node.create_service(Trigger, f"{prefix}/controller_state", on_state_request)
latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
running = node.create_publisher(Bool, f"{prefix}/running", latched)
node.create_timer(PERIOD, tick)
threading.Thread(target=listen, daemon=True).start()
executor = rclpy.get_global_executor()
executor.add_node(node)
executor.add_node(broadcaster)
executor.spin()
