# @package _global_
# For `vla-rl demos`: a fixed set of 60 videos with true progress, on which `progress bench` ranks any model.
# Each task has two successes, a stall, a drop, a retry and a wrong object.
env:
  tasks:
    [libero_spatial/1, libero_spatial/5, libero_spatial/9, libero_object/3, libero_object/7,
     libero_goal/1, libero_goal/5, libero_goal/9, libero_10/3, libero_10/7]
  cameras: [agentview]
  image_size: 256
episodes: 2
mistakes: 4
seed: 1000
