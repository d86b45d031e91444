# A UR arm under its ROS 2 driver and MoveIt Servo. Servo must take twists, with command_in_type: speed_units.
# Read from those drivers' sources, and never run on an arm. Add cameras, limits and any gripper.
frame: base
joints: [shoulder_pan_joint, shoulder_lift_joint, elbow_joint, wrist_1_joint, wrist_2_joint, wrist_3_joint]
pose: /tcp_pose_broadcaster/pose
command: {type: twist, topic: /servo_node/delta_twist_cmds}
interlocks:  # the driver goes on publishing the arm's state while it is stopped
  program:
    topic: /io_and_status_controller/robot_program_running
    type: std_msgs/msg/Bool
    latched: true
    field: data
    allowed: [true]
  safety:
    topic: /io_and_status_controller/safety_mode
    type: ur_dashboard_msgs/msg/SafetyMode
    latched: true
    field: mode
    allowed: [1, 2]  # normal, and reduced
actions: {space: end_effector_delta, rate_hz: 10, scale: [0.01, 0.01, 0.01, 0.06, 0.06, 0.06]}
