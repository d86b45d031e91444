# Time the official simulator and ours, in the same run.
#
#   vla-rl bench
#   vla-rl bench env.tasks=libero_goal/3 repeats=5

env:
  tasks: [libero_spatial/0, libero_object/0, libero_goal/0, libero_10/0, libero_90/0]
  renderer: cpu  # or opengl
repeats: 3       # each on another official start
scaling: true    # also measure threads, batch size, memory and start-up
out: null        # null: a new folder under runs/
