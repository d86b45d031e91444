# The arm that `vla-rl rehearse` publishes: LIBERO's Panda, with LIBERO's actions, in the world's frame.
domain: 77
namespace: /simulated/vla_rl
frame: world
joint_states: /simulated/joint_states
joints: [joint1, joint2, joint3, joint4, joint5, joint6, joint7]
fingers: [finger_joint1, finger_joint2]
pose: /simulated/current_pose
cameras: {agentview: /simulated/agentview/image_raw, wrist: /simulated/wrist/image_raw}
image_size: 64
command: {type: pose, topic: /simulated/target_pose, feedback: /simulated/current_pose}
gripper:
  topic: /simulated/gripper/commands
  type: std_msgs/msg/Float64MultiArray
  open: {data: [0.04]}
  close: {data: [0.0]}
actions: {space: end_effector_delta, rate_hz: 20, scale: [0.05, 0.05, 0.05, 0.5, 0.5, 0.5], origin: measured}
limits:  # wide enough for every scene and any action of LIBERO, and far too wide for a real arm
  workspace: {x: [-0.6, 0.5], y: [-0.6, 0.6], z: [-0.1, 1.5]}
  step: 0.09
  speed: 1.2
  turn: 0.9
  turn_speed: 8
  rotation: 3.15
timeouts: {stall: 60}  # a policy may push against the table, as in LIBERO
first_motion: false
joy:
  topic: /simulated/joy
  buttons: {arm: 0, stop: 1, start: 2, success: 3, failure: 4, guide: 5, open: 6, close: 7}
