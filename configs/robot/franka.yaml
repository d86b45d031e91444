# An FR3 under franka_ros2, as crisp_controllers_demos launches it, with its Cartesian impedance controller.
# Read from those drivers' sources, and never run on an arm. Add cameras and limits.
frame: base
joints: [fr3_joint1, fr3_joint2, fr3_joint3, fr3_joint4, fr3_joint5, fr3_joint6, fr3_joint7]
fingers: [fr3_finger_joint1, fr3_finger_joint2]
# crisp's own pose. Franka's broadcaster gives the tool that is set in Desk, which may be another than crisp moves.
pose: /current_pose
command:
  type: pose
  topic: /target_pose
  feedback: /current_pose
  tool_parameters: {/cartesian_impedance_controller: end_effector_frame, /pose_broadcaster: end_effector_frame}
interlocks:
  controller:  # crisp's launch file starts it inactive
    service: /controller_manager/list_controllers
    type: controller_manager_msgs/srv/ListControllers
    field: controller.cartesian_impedance_controller.state
    allowed: [active]
gripper:  # gripper_action would let go of anything wider than 5 mm
  action: /franka_gripper/grasp
  type: franka_msgs/action/Grasp
  open: {width: 0.08, speed: 0.1, force: 20, epsilon: {inner: 0.08, outer: 0.08}}
  close: {width: 0.0, speed: 0.1, force: 20, epsilon: {inner: 0.08, outer: 0.08}}
actions: {space: end_effector_delta, rate_hz: 10, scale: [0.01, 0.01, 0.01, 0.06, 0.06, 0.06]}
