# @package _global_
# The basket stands 10 cm from where the demonstrations had it. Off-policy RL recovers, on success alone.
defaults:
  - override /algorithm: off_policy

env: {shift: {basket_1: [0.1, 0.0]}, max_steps: 160}
max_episodes: 96
validate_every: 4
validation_episodes: 12
