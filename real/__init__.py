"""Real arms, over ROS 2. docs/arm.md is the manual, and the interface is the command line and the profile.

The modules that `_guard_app` lists also run on the robot's computer: on Python 3.10, with only NumPy, PyYAML and rclpy.
"""
