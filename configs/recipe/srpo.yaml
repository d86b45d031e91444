# @package _global_
# SRPO (arXiv 2511.15605), as released: SimpleVLA-RL with smaller minibatches, and failures scored by V-JEPA 2.
defaults:
  - override /algorithm: grpo
  - override /reward: srpo

env: {protocol: simplevla_rl}
reward: {model: "srpo:facebook/vjepa2-vitg-fpc64-384", weight: 0.6}
algorithm:
  groups: 64
  group_size: 8
  mixed_groups_only: true
  learning_rate: 5.0e-6
  epochs: 1
  minibatch_episodes: 32  # 4 groups, so 16 optimiser steps an iteration
  clip_low: 0.2
  clip_high: 0.28
  ratio: token
  temperature: 1.6
  length_normalised: true  # the released code averages within each episode
  dual_clip: null
  max_kl: null
