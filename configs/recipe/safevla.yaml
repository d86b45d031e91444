# @package _global_
# SafeVLA (arXiv 2503.03480). Its limit was for its own cost: set one for yours.
defaults:
  - override /algorithm: ppo

algorithm:
  cost_limit: 2.31
  gamma: 0.99
  gae_lambda: 0.95
  learning_rate: 2.0e-5
  epochs: 4
  clip_low: 0.1
  clip_high: 0.1
  dual_clip: null
  max_kl: null
