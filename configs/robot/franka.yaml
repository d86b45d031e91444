# An FR3 under franka_ros2, with a Cartesian impedance controller of crisp_controllers.
# Read from those drivers' sources, and never run on an arm. Add cameras and limits.
frame: fr3_link0
joints: [fr3_joint1, fr3_joint2, fr3_joint3, fr3_joint4, fr3_joint5, fr3_joint6, fr3_joint7]
fingers: [fr3_finger_joint1, fr3_finger_joint2]
pose: /franka_robot_state_broadcaster/current_pose
command: {type: pose, topic: /target_pose}
gripper:
  action: /franka_gripper/gripper_action
  type: control_msgs/action/GripperCommand
  open: {command: {position: 0.039, max_effort: 20}}  # half of the width, in metres
  close: {command: {position: 0.0, max_effort: 20}}
actions: {space: end_effector_delta, rate_hz: 10, scale: [0.01, 0.01, 0.01, 0.06, 0.06, 0.06]}
