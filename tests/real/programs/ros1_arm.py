"""A ROS 1 master, and an arm that lags behind its target as SERL's controller does, with an operator at a joystick.

Its argument is a fault that begins once the hand has gone 2 cm. It prints the hand's x and the gripper as they change.
"""

import sys
import time

import rospy
from geometry_msgs.msg import PoseStamped
from rosmaster.master import Master
from sensor_msgs.msg import Image, JointState, Joy
from std_msgs.msg import Bool, Float64

fault = sys.argv[1]
Master(11311).start()
rospy.init_node("arm")
state = {"x": 0.0, "target": None, "grip": None}
rospy.Subscriber("/mock/drive", PoseStamped, lambda message: state.update(target=message.pose.position.x))
rospy.Subscriber("/mock/grip", Float64, lambda message: state.update(grip=message.data))
kinds = {"joints": JointState, "pose": PoseStamped, "camera": Image, "joy": Joy}
publishers = {name: rospy.Publisher(f"/mock/{name}", kind, queue_size=1) for name, kind in kinds.items()}
running = rospy.Publisher("/mock/running", Bool, queue_size=1, latch=True)
running.publish(True)
rival = None
print("ready", flush=True)

for tick in range(10**6):
    time.sleep(0.02)
    if state["target"] is not None:
        state["x"] += 0.4 * (state["target"] - state["x"])
        print(state["x"], state["grip"], flush=True)
    faulty = fault if state["x"] > 0.02 else None
    pressed = [0, 2] if state["target"] is None and tick % 10 < 5 else []  # arm, and start
    messages = {
        "joints": JointState(name=list("abc"), position=[0, 0, 0]),
        "pose": PoseStamped(),
        "camera": Image(height=2, width=2, encoding="bgr8", step=6, data=bytes([tick % 64, 0, 200] * 4)),
        "joy": Joy(buttons=[int(number in pressed or (number == 3 and faulty == "none")) for number in range(8)]),
    }
    messages["pose"].pose.position.x = state["x"]
    messages["pose"].pose.orientation.x = 1
    for name, message in messages.items():
        message.header.stamp = rospy.Time.now()
        message.header.frame_id = "base"
        if name != faulty:
            publishers[name].publish(message)
    if faulty == "interlock":
        running.publish(False)
    if faulty == "rival" and not rival:
        rival = rospy.Publisher("/mock/drive", PoseStamped, queue_size=1)
