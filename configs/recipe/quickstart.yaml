# @package _global_
# The basket stands 10 cm from where the demonstrations had it. GRPO recovers, with no new demonstrations.
defaults:
  - override /algorithm: grpo
  - override /reward: stage

env: {shift: {basket_1: [0.1, 0.0]}}
algorithm: {groups: 6, sampling_rounds: 2}
iterations: 16
validate_every: 4
validation_episodes: 24
