# @package _global_
# SimpleVLA-RL (arXiv 2509.09674).
defaults:
  - override /algorithm: grpo
  - override /reward: success

env: {protocol: simplevla_rl}
reward: {scale: 5.0}
algorithm:
  groups: 64
  group_size: 8
  mixed_groups_only: true
  learning_rate: 5.0e-6
  epochs: 1
  minibatch_episodes: 128  # 4 optimiser steps an iteration
  clip_low: 0.2
  clip_high: 0.28
  ratio: token
  temperature: 1.6
  length_normalised: true  # the released code averages within each episode
  dual_clip: null
  max_kl: null
