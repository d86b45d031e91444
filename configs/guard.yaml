# Pack the guard, with an arm's profile, as one file for the robot's computer.
#
#   vla-rl guard robot=arm.yaml out=runs/guard
#
# Copy guard.pyz there, source the ROS 2 workspace, and run `python3 guard.pyz`.

robot: null  # a profile's file, or simulated
out: null    # null: a new folder under runs/
