# @package _global_
# The object stands 7 cm from where the demonstrations had it. GRPO recovers, with no new demonstrations.
defaults:
  - override /algorithm: grpo
  - override /reward: stage

env: {shift: [0.05, -0.05]}
algorithm: {groups: 6, sampling_rounds: 2}
iterations: 16
validate_every: 4
validation_episodes: 24
