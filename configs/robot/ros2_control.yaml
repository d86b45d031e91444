# Any arm under ros2_control's joint trajectory controller.
# Read from that controller's source, and never run on an arm. Add joints, actions.scale, cameras, limits and any gripper.
command: {type: trajectory, topic: /arm_controller/joint_trajectory}
actions: {space: joint_delta, rate_hz: 10}
