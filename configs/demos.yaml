# Record an expert, with pushes and its corrections, as a LeRobot v3.0 data set.
#
#   vla-rl demos env.tasks=libero_object/0 episodes=50 out=runs/demos
#   vla-rl demos policy=runs/cloned rollouts=true episodes=100 out=runs/rollouts
#
# The scripted expert is filmed by both cameras, at 64 px, unless env says otherwise.

defaults:
  - env: libero
  - _self_

policy: scripted
episodes: 50      # successes to keep, for each task
mistakes: 0       # more episodes for each task, with a stall, a drop, a retry or the wrong object
rollouts: false   # true: record the policy's sampled episodes as they come, failures too, with no pushes
temperature: 1.0  # of those rollouts
disturbance: 0.2  # the share of the time during which the arm is pushed
seed: 0
out: null         # null: a new folder under runs/
