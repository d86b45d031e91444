# @package _global_
# SRPO (arXiv 2511.15605), as released: SimpleVLA-RL's settings, with failures scored by V-JEPA 2.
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
  minibatch_size: 128
  clip_low: 0.2
  clip_high: 0.28
  ratio: token
  temperature: 1.6
  length_normalised: false
  dual_clip: null
  max_kl: null
