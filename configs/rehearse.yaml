# Publish a LIBERO scene as a ROS 2 arm, in real time, to try `deploy` with no hardware.
#
#   vla-rl rehearse env.tasks=libero_object/0
#   vla-rl deploy robot=simulated policy=runs/cloned    # in a second terminal

robot: simulated  # or a profile that extends it
env:
  tasks: libero_object/0
  shift: null
  perturb: null
starts: fresh     # or official, reserved: those of `eval`, in order
operator: person  # or scripted: it arms, starts and judges, through the profile's Joy topic
guidance: 0.0     # the share of episodes in which the scripted operator takes over once the object is held; 1: all of each
guard: true       # false: you run guard.pyz yourself
seed: 0
