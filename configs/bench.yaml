# Time the official simulator against ours, or split an iteration of training into its parts.
#
#   vla-rl bench
#   vla-rl bench env.tasks=libero_goal/3 repeats=5
#   vla-rl bench env.engine=warp env.num_envs=1024
#   vla-rl bench policy=runs/cloned
#
# With no policy, only env.tasks and env.renderer apply, and the tasks default to the first of each suite. With
# env.engine=warp, its num_envs, image_size and max_contacts apply in place of the renderer.

defaults:
  - env: libero
  - _self_

policy: null           # time simulation, rendering, inference and the update for this one; policy.KEY= as for train
microbatch_size: null  # decisions in one pass of its update
device: auto
repeats: 3             # each from other starts
scaling: true          # with no policy: also measure threads, batch size, memory and start-up
out: null              # null: a new folder under runs/
