# An SO-101 or SO-100, through lerobot's driver, in lerobot's units: degrees, and 0 to 100 for the gripper.
# Run against simulated motors, and never on an arm. Add lerobot.robot, cameras, limits and any lerobot.leader.
transport: lerobot
joints: [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll, gripper]
gripper: {joints: [gripper]}
actions:
  space: joint_position
  rate_hz: 30
  scale: [0.0174533, 0.0174533, 0.0174533, 0.0174533, 0.0174533, 0.0174533]
  scales_state: true
  gripper_closed: 0
  gripper_open: 100
